/* Loads librbd, and finds the functions that the store uses. */
#include "store/ceph/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>

struct ceph_library ceph;

static bool find_functions(void *library) {
    bool found = true;
#define CEPH_FIND(name) found = found && (ceph.name = dlsym(library, #name)) != NULL;
    CEPH_FUNCTIONS(CEPH_FIND)
    /* This call came with the release that lifted the limit of 512 bytes. */
    ceph.compares_beyond_a_sector = dlsym(library, "rbd_aio_compare_and_writev") != NULL;
    return found;
}

bool ceph_load(struct error *error) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    if (!is_loaded) {
        void *library = dlopen("librbd.so.1", RTLD_NOW); /* it brings librados with it */
        is_loaded = (library && find_functions(library)) ||
                    fail(error, ENOTSUP,
                         "cannot load Ceph's library: %s; install librbd1, version "
                         "16 or later",
                         dlerror());
    }
    bool result = is_loaded;
    pthread_mutex_unlock(&lock);
    return result;
}
