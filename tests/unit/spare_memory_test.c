/* When the server tries a mapping before it takes a connection. The limits, the overcommit mode and
 * mmap are stand-ins, and that mmap always fails. load_test.sh runs under a real limit. */
#include "server/listeners/spare_memory.h"
#include "support/test.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { NO_RESOURCE = -1 };

static int limited_resource;
static const char *overcommit_mode; /* NULL if it cannot be read */

int __wrap_getrlimit64(int resource, struct rlimit *limit) {
    limit->rlim_cur = resource == limited_resource ? GIB : RLIM_INFINITY;
    return 0;
}

int __wrap_open64(const char *path, int flags, ...) {
    int ends[2];
    assert_string_equal(path, "/proc/sys/vm/overcommit_memory");
    if (!overcommit_mode)
        return -1;
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], overcommit_mode, 2), 2);
    close(ends[1]);
    return ends[0];
}

void *__wrap_mmap64(void *address, size_t length_bytes, int protection, int flags, int fd,
                    off_t offset_bytes) {
    return MAP_FAILED;
}

static bool admits(int resource, const char *mode) {
    limited_resource = resource;
    overcommit_mode = mode;
    return has_spare_memory();
}

static void nothing_is_mapped_without_a_limit(void **state) {
    assert_true(admits(NO_RESOURCE, "0\n"));
    assert_true(admits(NO_RESOURCE, "1\n"));
}

static void a_limit_on_the_process_is_tried(void **state) {
    assert_false(admits(RLIMIT_AS, "0\n"));
    assert_false(admits(RLIMIT_DATA, "0\n"));
}

static void strict_or_unknown_overcommit_is_tried(void **state) {
    assert_false(admits(NO_RESOURCE, "2\n"));
    assert_false(admits(NO_RESOURCE, NULL));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_is_mapped_without_a_limit),
        cmocka_unit_test(a_limit_on_the_process_is_tried),
        cmocka_unit_test(strict_or_unknown_overcommit_is_tried),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
