/* For LD_PRELOAD: fdatasync waits while the working directory has a file named "hold", and fails
 * while it has one named "fail". */
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) int fdatasync(int __fildes) {
    while (access("hold", F_OK) == 0)
        usleep(10000);
    if (access("fail", F_OK) != 0)
        return (int)syscall(SYS_fdatasync, __fildes);
    errno = EIO;
    return -1;
}
