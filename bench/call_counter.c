/* Preloaded into a server, counts its allocations, its copies of data and its I/O system calls, and
 * prints the totals when it exits. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum { DATA_BYTES_MIN = 512 }; /* a shorter copy is a header's */

static atomic_ulong allocations, copied_bytes, system_calls;

#define EXPORTED __attribute__((visibility("default")))

/* Defines a function that adds to a counter, and then calls the one that it hides. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define COUNTED(counter, amount, type, name, parameters, arguments) \
    EXPORTED type name parameters {                                 \
        static type(*real) parameters;                              \
        if (!real)                                                  \
            real = (type(*) parameters)dlsym(RTLD_NEXT, #name);     \
        counter += amount;                                          \
        return real arguments;                                      \
    }
// NOLINTEND(bugprone-macro-parentheses)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
COUNTED(allocations, 1, void *, malloc, (size_t a), (a))
COUNTED(allocations, 1, void *, calloc, (size_t a, size_t b), (a, b))
COUNTED(allocations, 1, void *, realloc, (void *a, size_t b), (a, b))
COUNTED(allocations, 1, void *, aligned_alloc, (size_t a, size_t b), (a, b))
COUNTED(copied_bytes, c >= DATA_BYTES_MIN ? c : 0, void *, memcpy,
        (void *a, const void *b, size_t c), (a, b, c))
COUNTED(system_calls, 1, int, epoll_wait, (int a, struct epoll_event *b, int c, int d),
        (a, b, c, d))
COUNTED(system_calls, 1, int, epoll_ctl, (int a, int b, int c, struct epoll_event *d), (a, b, c, d))
COUNTED(system_calls, 1, ssize_t, recv, (int a, void *b, size_t c, int d), (a, b, c, d))
COUNTED(system_calls, 1, ssize_t, recvmsg, (int a, struct msghdr *b, int c), (a, b, c))
COUNTED(system_calls, 1, ssize_t, sendmsg, (int a, const struct msghdr *b, int c), (a, b, c))
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

__attribute__((destructor)) static void print_totals(void) {
    (void)fprintf(stderr, "calls: allocations=%lu copied_bytes=%lu system_calls=%lu\n",
                  (unsigned long)allocations, (unsigned long)copied_bytes,
                  (unsigned long)system_calls);
}
