/* Runs the commands of a SCSI generic device on a thread of its own.
 *
 * The SG_IO ioctl is not used, because Linux restarts it after a stop signal, which would run the
 * command twice. Instead the thread starts each command with write(), and gets its result with
 * read(). Linux allows those calls only with the very credentials that opened the device. Workers
 * lose those when they act for NFS users, so they cannot do this job.
 */
#include "store/sg_device.h"

#include "base/thread.h"
#include "store/sysfs.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/fs.h>
#include <linux/major.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define SG_TRANSFER_BYTES_MAX (8 * MIB)

enum {
    DISK_TIMEOUT_MS = 2 * 60 * 1000,
    OTHER_TIMEOUT_MS = 4 * 60 * 60 * 1000, /* a tape may wind or erase for hours */
};

struct sg_queue {
    struct store_queue base;
    struct sg_device *device;
    struct loop *loop;
};

struct sg_device {
    struct store store;
    int fd, block_fd;
    unsigned timeout_ms;
    struct sg_limits limits;
    char id[STORE_DEVICE_ID_BYTES];

    pthread_t thread;
    int wake_fd;
    bool has_thread, is_removed;
    atomic_bool must_stop;
    struct list in_flight; /* only the thread uses this list and its count */
    unsigned in_flight_count;
    pthread_mutex_t lock; /* guards `waiting`, to which every shard adds */
    struct list waiting;
    struct sg_queue queues[SHARDS_MAX];
};

static void deliver_completion(struct message *message) {
    struct sg_command *command = container_of(message, struct sg_command, message);
    command->request->done(command->request, command->code);
}

static void finish_command(struct sg_command *command, int code) {
    list_remove(&command->node);
    command->code = code;
    command->message.deliver = deliver_completion;
    loop_post(command->loop, &command->message);
}

static void start_commands(struct sg_device *device) {
    while (device->in_flight_count < STORE_PASSTHROUGH_COMMANDS_MAX) {
        pthread_mutex_lock(&device->lock);
        struct list_node *node = list_pop(&device->waiting);
        pthread_mutex_unlock(&device->lock);
        if (!node)
            return;
        struct sg_command *command = container_of(node, struct sg_command, node);
        command->header.usr_ptr = command;
        if (device->is_removed || write(device->fd, &command->header, sizeof command->header) < 0) {
            finish_command(command, device->is_removed ? ENODEV : errno);
            continue;
        }
        list_append(&device->in_flight, node);
        device->in_flight_count++;
    }
}

static void read_completion(struct sg_device *device) {
    struct sg_io_hdr header = {.interface_id = 'S'};
    if (read(device->fd, &header, sizeof header) >= 0) {
        struct sg_command *command = header.usr_ptr;
        command->header = header;
        device->in_flight_count--;
        finish_command(command, header.host_status && !header.status ? ECOMM : 0);
    } else if (errno != EAGAIN && errno != EINTR) {
        /* The device has been removed. Linux copies data to a command's buffer only during
         * read(), so the commands in flight can be failed and their buffers freed at once. */
        int code = errno;
        device->is_removed = true;
        for (struct list_node *node; (node = list_first(&device->in_flight));)
            finish_command(container_of(node, struct sg_command, node), code);
        device->in_flight_count = 0;
    }
}

static void *run_device(void *context) {
    struct sg_device *device = context;
    while (!device->must_stop) {
        struct pollfd sources[] = {{.fd = device->wake_fd, .events = POLLIN},
                                   {.fd = device->fd, .events = POLLIN}};
        eventfd_t count;
        (void)poll(sources, device->in_flight_count ? 2 : 1, -1);
        if (sources[0].revents)
            (void)eventfd_read(device->wake_fd, &count);
        if (sources[1].revents)
            read_completion(device);
        start_commands(device);
    }
    return NULL;
}

static void submit(struct store_queue *base, struct store_request *request) {
    struct sg_queue *queue = container_of(base, struct sg_queue, base);
    struct sg_device *device = queue->device;
    struct sg_command *command = (void *)request->buffer;
    command->request = request;
    command->loop = queue->loop;
    command->header.timeout = device->timeout_ms;
    pthread_mutex_lock(&device->lock);
    list_append(&device->waiting, &command->node);
    pthread_mutex_unlock(&device->lock);
    (void)eventfd_write(device->wake_fd, 1);
}

struct sg_limits *sg_device_limits(struct store_queue *queue) {
    return &container_of(queue, struct sg_queue, base)->device->limits;
}

static struct store_queue *queue_of(struct store *store, struct shard *shard) {
    struct sg_device *device = container_of(store, struct sg_device, store);
    device->queues[shard->index] = (struct sg_queue){{submit}, device, shard->loop};
    return &device->queues[shard->index].base;
}

static void close_device(struct store *store) {
    struct sg_device *device = container_of(store, struct sg_device, store);
    if (device->has_thread) {
        device->must_stop = true;
        (void)eventfd_write(device->wake_fd, 1);
        pthread_join(device->thread, NULL);
    }
    pthread_mutex_destroy(&device->lock);
    if (device->wake_fd >= 0)
        close(device->wake_fd);
    if (device->fd >= 0)
        close(device->fd);
    if (device->block_fd >= 0)
        close(device->block_fd);
    free(device);
}

/* Opens a disk's block device exclusively, so that nobody can mount it while it is served. Only
 * EBUSY is a failure: a device that cannot be opened for another reason, such as an empty drive,
 * is not mounted either. */
static bool claim_block_device(struct sg_device *device, const char *path, dev_t number,
                               struct error *error) {
    char name[PATH_MAX];
    glob_t found = {0};
    bool is_busy = false;
    (void)snprintf(name, sizeof name, "/sys/dev/char/%u:%u/device/block/*", major(number),
                   minor(number));
    if (glob(name, 0, NULL, &found) == 0) {
        (void)snprintf(name, sizeof name, "/dev/%s", basename(found.gl_pathv[0]));
        device->block_fd = open(name, O_RDONLY | O_EXCL | O_NONBLOCK | O_CLOEXEC);
        is_busy = device->block_fd < 0 && errno == EBUSY;
    }
    globfree(&found);
    return !is_busy ||
           fail(error, EBUSY, "%s is in use as %s; unmount it, or stop what holds it", path, name);
}

static bool open_device(struct sg_device *device, const char *path, struct error *error) {
    struct stat found;
    if (stat(path, &found) != 0)
        return fail(error, errno, "cannot open %s: %s; check the path, and load the sg module",
                    path, errno_text(errno));
    if (!S_ISCHR(found.st_mode) || major(found.st_rdev) != SCSI_GENERIC_MAJOR)
        return fail(error, ENOTTY,
                    "%s is not a SCSI generic device; give a /dev/sgN from "
                    "'lsscsi -g'",
                    path);
    device->fd = open(path, O_RDWR | O_EXCL | O_NONBLOCK | O_CLOEXEC);
    if (device->fd < 0)
        return fail(error, errno, "cannot open %s: %s; %s", path, errno_text(errno),
                    errno == EBUSY ? "stop what holds it"
                                   : "give this user permission to read and write it");
    struct sg_scsi_id id;
    int transfer_bytes = 0, segments = 0;
    if (ioctl(device->fd, SG_GET_SCSI_ID, &id) != 0 ||
        ioctl(device->fd, BLKSECTGET, &transfer_bytes) != 0 ||
        ioctl(device->fd, SG_GET_SG_TABLESIZE, &segments) != 0)
        return fail_errno(error, "cannot query %s", path);
    device->timeout_ms = id.scsi_type == 0 ? DISK_TIMEOUT_MS : OTHER_TIMEOUT_MS;
    device->limits.transfer_bytes_max = (uint32_t)min_size(
        min_size((size_t)transfer_bytes, (size_t)segments * SG_SCATTER_SZ), SG_TRANSFER_BYTES_MAX);
    sysfs_identify_generic(found.st_rdev, device->id);
    return claim_block_device(device, path, found.st_rdev, error);
}

static bool start_thread(struct sg_device *device, const char *path, struct error *error) {
    device->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int code = device->wake_fd < 0 ? errno : thread_start(&device->thread, 0, run_device, device);
    device->has_thread = code == 0;
    return !code || fail(error, code, "cannot start a thread for %s: %s", path, errno_text(code));
}

struct store *sg_device_open(const char *path, struct error *error) {
    static const struct store_operations operations = {.queue = queue_of, .close = close_device};
    struct sg_device *device = calloc(1, sizeof *device);
    if (!device) {
        fail(error, ENOMEM, "no memory for the device %s", path);
        return NULL;
    }
    device->store.operations = &operations;
    device->store.device_id = device->id;
    device->fd = device->block_fd = device->wake_fd = -1;
    pthread_mutex_init(&device->lock, NULL);
    list_init(&device->waiting);
    list_init(&device->in_flight);
    if (open_device(device, path, error) && start_thread(device, path, error))
        return &device->store;
    close_device(&device->store);
    return NULL;
}
