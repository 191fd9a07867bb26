/* An nbdkit plugin over libpenstock's public interface.
 *
 * Every NBD connection shares one handle, so a flush on any of them covers them all. nbdkit's
 * threads queue requests under the lock and sleep; a thread of our own collects the answers.
 */
#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL

#include <errno.h>
#include <nbdkit-plugin.h>
#include <penstock.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { SETTINGS_MAX = 64, EXTENTS_PER_CALL = 64, PREFERRED_BYTES = 4096 };

static const char *urls[SETTINGS_MAX];
static struct setting {
    const char *name;
    char *value;
} settings[SETTINGS_MAX];
static size_t url_count, setting_count;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards `disk` */
static struct penstock *disk;
static pthread_t collector;
static int stop_fd = -1; /* while the collector runs */

static uint64_t size_bytes;
static uint32_t block_bytes;
static bool is_writable, can_discard;

/* ---- Life ---- */

static int take_parameter(const char *key, const char *value) {
    if (url_count + setting_count == SETTINGS_MAX) {
        nbdkit_error("there are more than %d parameters", SETTINGS_MAX);
        return -1;
    }
    if (strcmp(key, "url") == 0) {
        urls[url_count++] = value;
        return 0;
    }
    struct setting *setting = &settings[setting_count++];
    setting->name = key;
    if (strcmp(key, "secret") == 0 || strcmp(key, "target_secret") == 0)
        return nbdkit_read_password(value, &setting->value);
    /* nbdkit leaves its directory when it becomes a daemon. */
    setting->value = strstr(key, "_file") ? nbdkit_absolute_path(value) : strdup(value);
    return setting->value ? 0 : -1;
}

static void log_notice(void *context, const char *text) {
    (void)context;
    nbdkit_error("%s", text);
}

static int open_disk(void) {
    disk = penstock_create();
    if (!disk) {
        nbdkit_error("cannot start the client: %m");
        return -1;
    }
    penstock_on_notice(disk, log_notice, NULL);
    int result = 0;
    for (size_t i = 0; i < setting_count && result == 0; i++)
        result = penstock_set_option(disk, settings[i].name, settings[i].value);
    if (result < 0 || penstock_open_paths(disk, urls, url_count) < 0) {
        nbdkit_error("%s", penstock_error(disk));
        return -1;
    }
    size_bytes = penstock_size(disk);
    block_bytes = penstock_block_size(disk);
    is_writable = strcmp(penstock_property(disk, "read_only"), "no") == 0;
    can_discard = strcmp(penstock_property(disk, "discard"), "yes") == 0;
    if (strcmp(penstock_property(disk, "type"), "other") == 0 || block_bytes & (block_bytes - 1)) {
        nbdkit_error("NBD needs a file, or a disk whose block size is a power of two");
        return -1;
    }
    return 0;
}

static void close_disk(void) {
    penstock_destroy(disk);
    disk = NULL;
}

/* A trial, while a failure can still reach the user. RDMA resources do not survive a fork. */
static int get_ready(void) {
    if (!url_count) {
        nbdkit_error("give the URL of a disk or file, as in url=iser://HOST/IQN/LUN");
        return -1;
    }
    int result = open_disk();
    close_disk();
    return result;
}

static void *collect(void *unused) {
    pthread_mutex_lock(&lock);
    struct pollfd descriptors[] = {{stop_fd, POLLIN, 0}, {penstock_descriptor(disk), POLLIN, 0}};
    while (!descriptors[0].revents) {
        penstock_poll(disk, 0);
        pthread_mutex_unlock(&lock);
        poll(descriptors, 2, -1);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return unused;
}

static int after_fork(void) {
    if (open_disk() < 0)
        return -1;
    /* A target may keep its write cache from a session that has never flushed. */
    if (is_writable && penstock_flush(disk) < 0)
        nbdkit_debug("the first flush failed: %s", penstock_error(disk));
    stop_fd = eventfd(0, EFD_CLOEXEC);
    int code = stop_fd < 0 ? errno : pthread_create(&collector, NULL, collect, NULL);
    if (!code)
        return 0;
    if (stop_fd >= 0)
        close(stop_fd);
    stop_fd = -1;
    errno = code;
    nbdkit_error("cannot start a thread: %m");
    return -1;
}

static void unload(void) {
    if (stop_fd >= 0) {
        eventfd_write(stop_fd, 1);
        pthread_join(collector, NULL);
        close(stop_fd);
    }
    close_disk();
    for (size_t i = 0; i < setting_count; i++)
        free(settings[i].value);
}

/* ---- Facts ---- */

static void *open_connection(int read_only) {
    (void)read_only;
    return NBDKIT_HANDLE_NOT_NEEDED;
}

#define FACT(type, name, value)      \
    static type name(void *handle) { \
        (void)handle;                \
        return value;                \
    }
FACT(int64_t, get_size, (int64_t)size_bytes)
FACT(int, can_write, is_writable)
FACT(int, can_trim, can_discard)
FACT(int, can_fua, NBDKIT_FUA_NATIVE)
FACT(int, can_multi_conn, 1)

static int block_size(void *handle, uint32_t *minimum, uint32_t *preferred, uint32_t *maximum) {
    (void)handle;
    *minimum = block_bytes;
    *preferred = block_bytes > PREFERRED_BYTES ? block_bytes : PREFERRED_BYTES;
    *maximum = UINT32_MAX;
    return 0;
}

/* ---- Requests ---- */

struct request {
    sem_t ended;
    int result;
    char message[512];
};

static void keep_result(struct request *request, int result) {
    request->result = result;
    if (result < 0)
        (void)snprintf(request->message, sizeof request->message, "%s", penstock_error(disk));
}

static void request_done(void *context, int result) {
    struct request *request = context;
    keep_result(request, result);
    sem_post(&request->ended);
}

/* Takes the lock, which `finish` releases. */
static void begin(struct request *request, void *handle) {
    (void)handle;
    sem_init(&request->ended, 0, 0);
    pthread_mutex_lock(&lock);
}

static int finish(struct request *request, int queued_result) {
    if (queued_result < 0)
        request_done(request, queued_result);
    pthread_mutex_unlock(&lock);
    while (sem_wait(&request->ended) != 0)
        continue;
    sem_destroy(&request->ended);
    if (request->result >= 0)
        return 0;
    nbdkit_error("%s", request->message);
    /* nbdkit turns a code that NBD lacks into EINVAL. */
    int code = -request->result;
    nbdkit_set_error(code == EINVAL || code == ENOSPC || code == EROFS || code == ENOMEM ? code
                                                                                         : EIO);
    return -1;
}

static unsigned durability(uint32_t flags) {
    return flags & NBDKIT_FLAG_FUA ? PENSTOCK_DURABLE : 0;
}

static int read_bytes(void *handle, void *buffer, uint32_t count, uint64_t offset, uint32_t flags) {
    (void)flags;
    struct request request;
    begin(&request, handle);
    return finish(&request,
                  penstock_queue_read(disk, buffer, count, offset, request_done, &request));
}

static int write_bytes(void *handle, const void *buffer, uint32_t count, uint64_t offset,
                       uint32_t flags) {
    struct request request;
    begin(&request, handle);
    return finish(&request, penstock_queue_write(disk, buffer, count, offset, durability(flags),
                                                 request_done, &request));
}

static int zero(void *handle, uint32_t count, uint64_t offset, uint32_t flags) {
    unsigned own_flags = durability(flags) | (flags & NBDKIT_FLAG_MAY_TRIM ? 0U : PENSTOCK_NO_HOLE);
    struct request request;
    begin(&request, handle);
    return finish(&request,
                  penstock_queue_zero(disk, count, offset, own_flags, request_done, &request));
}

static int flush(void *handle, uint32_t flags) {
    (void)flags;
    struct request request;
    begin(&request, handle);
    return finish(&request, penstock_queue_flush(disk, request_done, &request));
}

static int trim(void *handle, uint32_t count, uint64_t offset, uint32_t flags) {
    struct request request;
    begin(&request, handle);
    if (finish(&request, penstock_queue_discard(disk, count, offset, request_done, &request)) < 0)
        return -1;
    return flags & NBDKIT_FLAG_FUA ? flush(handle, 0) : 0;
}

static int list_extents(void *handle, uint32_t count, uint64_t offset, uint32_t flags,
                        struct nbdkit_extents *extents) {
    uint64_t end = offset + count, length = 0;
    int rounds = flags & NBDKIT_FLAG_REQ_ONE ? 1 : EXTENTS_PER_CALL;
    for (offset -= offset % block_bytes; offset < end && rounds--; offset += length) {
        struct request request;
        begin(&request, handle);
        request_done(&request, penstock_extent(disk, offset, &length));
        if (finish(&request, 0) < 0 ||
            nbdkit_add_extent(extents, offset, length,
                              request.result ? NBDKIT_EXTENT_HOLE | NBDKIT_EXTENT_ZERO : 0) < 0)
            return -1;
    }
    return 0;
}

static struct nbdkit_plugin plugin = {
    .name = "penstock",
    .longname = "Penstock: iSCSI, iSER, SRP and NFS",
    .version = PENSTOCK_VERSION,
    .config = take_parameter,
    .magic_config_key = "url",
    .config_help = "url=URL       (required) the disk or file; repeat it for more paths\n"
                   "secret=+FILE  the CHAP secret, with user=NAME\n"
                   "NAME=VALUE    any option of libpenstock, such as timeout=60",
    .get_ready = get_ready,
    .after_fork = after_fork,
    .unload = unload,
    .open = open_connection,
    .get_size = get_size,
    .block_size = block_size,
    .can_write = can_write,
    .can_trim = can_trim,
    .can_fua = can_fua,
    .can_multi_conn = can_multi_conn,
    .pread = read_bytes,
    .pwrite = write_bytes,
    .zero = zero,
    .flush = flush,
    .trim = trim,
    .extents = list_extents,
};

/* nbdkit's macro defines this without declaring it. */
__attribute__((visibility("default"))) struct nbdkit_plugin *plugin_init(void);
NBDKIT_REGISTER_PLUGIN(plugin)
