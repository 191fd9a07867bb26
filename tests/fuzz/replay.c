/* Runs the inputs on standard input, a line of hexadecimal each, without libFuzzer. */
#include "fuzz/harness.h"

#include <openssl/crypto.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length_bytes);

int main(void) {
    char *line = NULL;
    size_t capacity_bytes = 0, count = 0;
    for (; getline(&line, &capacity_bytes, stdin) > 0; count++) {
        long length_bytes;
        line[strcspn(line, "\n")] = '\0';
        uint8_t *bytes = OPENSSL_hexstr2buf(line, &length_bytes);
        require(bytes);
        LLVMFuzzerTestOneInput(bytes, length_bytes);
        OPENSSL_free(bytes);
    }
    free(line);
    return count == 0;
}
