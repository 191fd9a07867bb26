/* For LD_PRELOAD. Files in the working directory change what fdatasync and msync do:
 *   hold    they wait until it has gone
 *   fail    they fail
 *   taken   they succeed whatever happens, as when another caller has been given their error
 * "hold_fsync" and "fail_fsync" do the same for fsync, which NFS uses.
 * With "slow_share", a long reflink first waits a little, as on a fragmented file. */
#include <errno.h>
#include <linux/fs.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_as_told(long call, long first, long second, long third) {
    while (access(call == SYS_fsync ? "hold_fsync" : "hold", F_OK) == 0)
        usleep(10000);
    if (access(call == SYS_fsync ? "fail_fsync" : "fail", F_OK) == 0) {
        errno = EIO;
        return -1;
    }
    int is_taken = call != SYS_fsync && access("taken", F_OK) == 0;
    int result = (int)syscall(call, first, second, third);
    return is_taken ? 0 : result;
}

__attribute__((visibility("default"))) int fdatasync(int __fildes) {
    return sync_as_told(SYS_fdatasync, __fildes, 0, 0);
}

__attribute__((visibility("default"))) int fsync(int __fd) {
    return sync_as_told(SYS_fsync, __fd, 0, 0);
}

__attribute__((visibility("default"))) int msync(void *__addr, size_t __len, int __flags) {
    return sync_as_told(SYS_msync, (long)__addr, (long)__len, __flags);
}

__attribute__((visibility("default"))) int ioctl(int __fd, unsigned long __request, ...) {
    va_list arguments;
    va_start(arguments, __request);
    const struct file_clone_range *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (__request == FICLONERANGE && argument->src_length >= 8 << 20 &&
        access("slow_share", F_OK) == 0)
        usleep(50000);
    return (int)syscall(SYS_ioctl, __fd, __request, argument);
}
