/* An nbdkit plugin over libpenstock's public interface.
 *
 * All NBD connections use one handle, so a flush on any of them covers them all. nbdkit's
 * threads queue requests under the lock and sleep; a thread of our own collects the answers.
 */
#define NBDKIT_API_VERSION 2
#define THREAD_MODEL NBDKIT_THREAD_MODEL_PARALLEL

#include <endian.h>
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

#define UNUSED __attribute__((unused))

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

static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static bool is_trial, is_open;
static char first_identity[1024]; /* of what the URL led to when nbdkit started */
static char first_url[1024], first_origin[64];

static uint64_t offered_bytes; /* the parameter `size` */

/* What NBD fixes for the life of a connection. */
struct connection {
    uint64_t size_bytes;
    uint32_t block_bytes;
    bool is_writable, can_discard;
};

/* ---- Calling the library ---- */

struct request {
    sem_t ended;
    int result;
    char message[512];
};

static void request_done(void *context, int result) {
    struct request *request = context;
    request->result = result;
    if (result < 0)
        (void)snprintf(request->message, sizeof request->message, "%s", penstock_error(disk));
    sem_post(&request->ended);
}

/* Takes the lock, which `await` or `finish` releases. */
static void begin(struct request *request) {
    sem_init(&request->ended, 0, 0);
    pthread_mutex_lock(&lock);
}

static int await(struct request *request, int queued_result) {
    if (queued_result < 0)
        request_done(request, queued_result);
    pthread_mutex_unlock(&lock);
    while (sem_wait(&request->ended) != 0)
        continue;
    sem_destroy(&request->ended);
    return request->result;
}

/* nbdkit turns a code that NBD lacks into EINVAL. QEMU pauses a guest on those that mean "full". */
static int report(const struct request *request) {
    static const int known[] = {EINVAL, ENOSPC, EDQUOT, EFBIG, EROFS, EPERM, ENOMEM};
    if (request->result >= 0)
        return 0;
    int code = request->result == -EACCES ? EPERM : EIO;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (request->result == -known[i])
            code = known[i];
    nbdkit_error("%s", request->message);
    nbdkit_set_error(code);
    return -1;
}

static int finish(struct request *request, int queued_result) {
    await(request, queued_result);
    return report(request);
}

static const char *property(const char *name) {
    const char *value = penstock_property(disk, name);
    return value ? value : "";
}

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
    if (strcmp(key, "size") == 0) {
        int64_t size_bytes = nbdkit_parse_size(value);
        offered_bytes = (uint64_t)size_bytes;
        return size_bytes < 0 ? -1 : 0;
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

static int create_handle(void) {
    disk = penstock_create();
    if (!disk) {
        nbdkit_error("cannot start the client: %m");
        return -1;
    }
    penstock_on_notice(disk, log_notice, NULL);
    for (size_t i = 0; i < setting_count; i++) {
        if (penstock_set_option(disk, settings[i].name, settings[i].value) < 0) {
            nbdkit_error("%s", penstock_error(disk));
            return -1;
        }
    }
    return 0;
}

static bool may_create(void) {
    bool may = false;
    for (size_t i = 0; i < setting_count; i++)
        may |= strcasecmp(settings[i].name, "create") == 0;
    for (size_t i = 0; i < url_count; i++)
        may |= strcasestr(urls[i], "?create=") || strcasestr(urls[i], "&create=");
    return may;
}

/* A LUN may pass to another disk between two opens. Origins compare only on one path. */
static int check_disk(void) {
    char identity[sizeof first_identity];
    uint32_t block_bytes = penstock_block_size(disk);
    /* NVMe's serial number names the subsystem, and Linux's target makes a new one at each start.
     */
    bool is_nvme = strncmp(property("url"), "nvme+", strlen("nvme+")) == 0;
    (void)snprintf(identity, sizeof identity, "%s %s", property("identity"),
                   is_nvme ? "" : property("serial"));
    if (!*first_identity) {
        (void)snprintf(first_identity, sizeof first_identity, "%s", identity);
        (void)snprintf(first_url, sizeof first_url, "%s", property("url"));
        (void)snprintf(first_origin, sizeof first_origin, "%s", property("origin"));
    }
    if (strcmp(identity, first_identity) != 0 ||
        (strcmp(property("url"), first_url) == 0 && strcmp(property("origin"), first_origin) != 0))
        nbdkit_error("%s is a different disk from the one that nbdkit started with",
                     property("url"));
    else if (strcmp(property("type"), "other") == 0 || block_bytes & (block_bytes - 1))
        nbdkit_error("NBD needs a file, or a disk whose block size is a power of two");
    else if (offered_bytes && strcmp(property("type"), "file") != 0)
        nbdkit_error("size is for an NFS file: a disk has its own");
    else
        return 0;
    return -1;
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

static int start_collector(void) {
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

static void close_disk(void) {
    if (stop_fd >= 0) {
        eventfd_write(stop_fd, 1);
        pthread_join(collector, NULL);
        close(stop_fd);
    }
    stop_fd = -1;
    penstock_destroy(disk);
    disk = NULL;
}

/* Returns 0 or a negative errno value. It reports each failure, except that the trial open does not
 * report a missing file that the real one will create. */
static int open_disk(bool read_only) {
    if (create_handle() < 0)
        return -EINVAL;
    if (read_only)
        penstock_set_option(disk, "read_only", "on");
    int result = penstock_open_paths(disk, urls, url_count);
    if (result < 0 && !(result == -ENOENT && is_trial && may_create()))
        nbdkit_error("%s", penstock_error(disk));
    if (result < 0)
        return result;
    return check_disk() < 0 ? -EINVAL : 0;
}

/* Opens the disk as a trial, while a failure can still reach the user's terminal. It is closed
 * again, because RDMA resources do not survive nbdkit's fork. */
static int get_ready(void) {
    if (!url_count) {
        nbdkit_error("give the URL of a disk or file, as in url=iser://HOST/IQN/LUN");
        return -1;
    }
    is_trial = true;
    int result = open_disk(true);
    is_trial = false;
    close_disk();
    return result == 0 || (result == -ENOENT && may_create()) ? 0 : -1;
}

static bool open_for_service(bool read_only) {
    is_open = open_disk(read_only) == 0;
    /* A target may keep its write cache from a session that has never flushed. */
    if (is_open && strcmp(property("read_only"), "no") == 0 && penstock_flush(disk) < 0)
        nbdkit_debug("the first flush failed: %s", penstock_error(disk));
    is_open = is_open && start_collector() == 0;
    if (!is_open)
        close_disk();
    return is_open;
}

/* After a failure, each new connection tries again. A file waits for the first in any case, since
 * only that shows whether nbdkit has -r, and so whether to create it and open it for writing. */
static int after_fork(void) {
    if (strncasecmp(urls[0], "nfs:", 4) != 0)
        open_for_service(false);
    return 0;
}

static void unload(void) {
    close_disk();
    for (size_t i = 0; i < setting_count; i++)
        free(settings[i].value);
}

/* ---- Connections ---- */

/* NBD cannot grow a file, so a qcow2 image is offered room for all that it can hold: its disk, and
 * a generous allowance for its tables. Its name must agree, since a guest can write any header. */
static uint64_t size_for_image(void) {
    static const char suffix[] = ".qcow2", magic[] = "QFI\xfb";
    enum { VIRTUAL_SIZE_AT = 24, TABLES_BYTES_MIN = 64 << 20 };
    uint8_t header[VIRTUAL_SIZE_AT + sizeof(uint64_t)];
    size_t url_bytes = strlen(first_url);
    if (url_bytes < strlen(suffix) ||
        strcasecmp(first_url + url_bytes - strlen(suffix), suffix) != 0)
        return 0;
    struct request request;
    begin(&request);
    if (await(&request,
              penstock_queue_read(disk, header, sizeof header, 0, request_done, &request)) < 0 ||
        memcmp(header, magic, strlen(magic)) != 0)
        return 0;
    uint64_t size_bytes;
    memcpy(&size_bytes, header + VIRTUAL_SIZE_AT, sizeof size_bytes);
    size_bytes = be64toh(size_bytes);
    return size_bytes < INT64_MAX / 2
               ? (size_bytes + size_bytes / 8 + TABLES_BYTES_MIN) & ~UINT64_C(0xffff)
               : 0;
}

/* If the server is away, the connection still starts, and its requests report that. */
static void *open_connection(int read_only) {
    pthread_mutex_lock(&opening_lock);
    bool was_open = is_open, is_usable = is_open || open_for_service(read_only);
    pthread_mutex_unlock(&opening_lock);
    struct connection *connection = is_usable ? malloc(sizeof *connection) : NULL;
    if (!connection)
        return NULL;
    struct request request;
    if (was_open) {
        begin(&request);
        finish(&request, penstock_queue_refresh(disk, request_done, &request));
    }
    pthread_mutex_lock(&lock);
    *connection = (struct connection){
        .size_bytes = penstock_size(disk),
        .block_bytes = penstock_block_size(disk),
        .is_writable = !read_only && strcmp(property("read_only"), "no") == 0,
        .can_discard = strcmp(property("discard"), "yes") == 0,
    };
    pthread_mutex_unlock(&lock);
    uint64_t wanted_bytes =
        offered_bytes || !connection->is_writable ? offered_bytes : size_for_image();
    if (wanted_bytes > connection->size_bytes)
        connection->size_bytes = wanted_bytes;
    return connection;
}

#define FACT(type, name, field)                            \
    static type name(void *handle) {                       \
        return (type)((struct connection *)handle)->field; \
    }
FACT(int64_t, get_size, size_bytes)
FACT(int, can_write, is_writable)
FACT(int, can_trim, can_discard)

static int can_fua(UNUSED void *handle) {
    return NBDKIT_FUA_NATIVE;
}

static int can_multi_conn(UNUSED void *handle) {
    return 1;
}

static int block_size(void *handle, uint32_t *minimum, uint32_t *preferred, uint32_t *maximum) {
    *minimum = ((struct connection *)handle)->block_bytes;
    *preferred = *minimum > PREFERRED_BYTES ? *minimum : PREFERRED_BYTES;
    *maximum = UINT32_MAX;
    return 0;
}

/* ---- Requests ---- */

/* How much of a range the file has as yet, under the lock. The rest reads as zeros. */
static uint32_t present_bytes(uint32_t count, uint64_t offset) {
    uint64_t size_bytes = penstock_size(disk);
    if (offset >= size_bytes)
        return 0;
    return size_bytes - offset < count ? (uint32_t)(size_bytes - offset) : count;
}

static unsigned durability(uint32_t flags) {
    return flags & NBDKIT_FLAG_FUA ? PENSTOCK_DURABLE : 0;
}

static int read_bytes(UNUSED void *handle, void *buffer, uint32_t count, uint64_t offset,
                      uint32_t flags) {
    (void)flags;
    struct request request;
    begin(&request);
    uint32_t read_count = present_bytes(count, offset);
    memset((char *)buffer + read_count, 0, count - read_count);
    return finish(&request, penstock_queue_read(disk, buffer, read_count, read_count ? offset : 0,
                                                request_done, &request));
}

static int write_bytes(UNUSED void *handle, const void *buffer, uint32_t count, uint64_t offset,
                       uint32_t flags) {
    struct request request;
    begin(&request);
    return finish(&request, penstock_queue_write(disk, buffer, count, offset, durability(flags),
                                                 request_done, &request));
}

static int zero(UNUSED void *handle, uint32_t count, uint64_t offset, uint32_t flags) {
    unsigned own_flags = durability(flags) | (flags & NBDKIT_FLAG_MAY_TRIM ? 0U : PENSTOCK_NO_HOLE);
    struct request request;
    begin(&request);
    return finish(&request,
                  penstock_queue_zero(disk, count, offset, own_flags, request_done, &request));
}

static int flush(UNUSED void *handle, uint32_t flags) {
    (void)flags;
    struct request request;
    begin(&request);
    return finish(&request, penstock_queue_flush(disk, request_done, &request));
}

static int trim(void *handle, uint32_t count, uint64_t offset, uint32_t flags) {
    struct request request;
    begin(&request);
    count = present_bytes(count, offset);
    /* It is only advice, so it is no failure if the server has turned out to lack it. */
    int result = await(
        &request, penstock_queue_discard(disk, count, count ? offset : 0, request_done, &request));
    if (result != -EOPNOTSUPP && report(&request) < 0)
        return -1;
    return flags & NBDKIT_FLAG_FUA ? flush(handle, 0) : 0;
}

static int list_extents(void *handle, uint32_t count, uint64_t offset, uint32_t flags,
                        struct nbdkit_extents *extents) {
    uint64_t end = offset + count, length = 0;
    int rounds = flags & NBDKIT_FLAG_REQ_ONE ? 1 : EXTENTS_PER_CALL;
    for (offset -= offset % ((struct connection *)handle)->block_bytes; offset < end && rounds--;
         offset += length) {
        struct request request;
        begin(&request);
        bool is_present = present_bytes(1, offset);
        length = end - offset;
        int queued_result = 0;
        if (is_present)
            queued_result = penstock_queue_extent(disk, offset, &length, request_done, &request);
        else
            request_done(&request, 1); /* past the end of the file, all is a hole */
        if (finish(&request, queued_result) < 0)
            return -1;
        uint32_t type = request.result ? NBDKIT_EXTENT_HOLE | NBDKIT_EXTENT_ZERO : 0;
        if (nbdkit_add_extent(extents, offset, length, type) < 0)
            return -1;
    }
    return 0;
}

static struct nbdkit_plugin plugin = {
    .name = "penstock",
    .longname = "Penstock: iSCSI, iSER, SRP, NVMe and NFS",
    .version = PENSTOCK_VERSION,
    .config = take_parameter,
    .magic_config_key = "url",
    .config_help = "url=URL       (required) the disk or file; repeat it for more paths\n"
                   "secret=+FILE  the CHAP secret, with user=NAME, or the DH-HMAC-CHAP secret\n"
                   "size=SIZE     offer this much, and let an NFS file grow into it\n"
                   "NAME=VALUE    any option of libpenstock, such as timeout=60",
    .get_ready = get_ready,
    .after_fork = after_fork,
    .unload = unload,
    .open = open_connection,
    .close = free,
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
