#include "server/listeners/spare_memory.h"

#include "base/common.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* Enough for one more connection, and for the threads and buffers that the others may yet need. */
#define SPARE_MEMORY_BYTES (128 * MIB)

static bool is_unlimited(__rlimit_resource_t resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
}

/* Modes 0 and 1 grant any mapping with MAP_NORESERVE. False if the mode cannot be read. */
static bool kernel_overcommits(void) {
    int fd = open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    char mode = '\0';
    bool is_read = read(fd, &mode, 1) == 1;
    close(fd);
    return is_read && (mode == '0' || mode == '1');
}

/* A trial mapping locks the address space that every thread uses, so it is made only where it can
 * fail. The settings are read each time, because they can be changed while the server runs. */
bool has_spare_memory(void) {
    if (is_unlimited(RLIMIT_AS) && is_unlimited(RLIMIT_DATA) && kernel_overcommits())
        return true;
    void *trial = mmap(NULL, SPARE_MEMORY_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return trial != MAP_FAILED && munmap(trial, SPARE_MEMORY_BYTES) == 0;
}
