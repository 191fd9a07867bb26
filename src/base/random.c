#include "base/random.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

/* The kernel's generator works whatever OpenSSL's configuration allows. */
void random_secret(void *bytes, size_t length_bytes) {
    for (size_t done_bytes = 0; done_bytes < length_bytes;) {
        ssize_t count = getrandom((uint8_t *)bytes + done_bytes, length_bytes - done_bytes, 0);
        if (count > 0)
            done_bytes += (size_t)count;
        else if (errno != EINTR)
            abort(); /* going on with guessable challenges and keys would be worse */
    }
}
