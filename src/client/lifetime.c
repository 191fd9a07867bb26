/* Creating a handle, opening and closing its back end, and destroying it. Nothing here waits for
 * the event loop. */
#include "base/text.h"
#include "client/handle.h"
#include "client/nfs/file.h"
#include "client/nvme/discovery.h"
#include "client/nvme/driver.h"
#include "client/scsi/discovery.h"
#include "client/scsi/driver.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPIN_NS (50 * MICROSECOND_NS) /* about what going to sleep and waking costs */

/* ---- Paths ---- */

static void release_paths(struct penstock *disk) {
    for (size_t i = 0; i < disk->path_count; i++)
        rdma_choice_release(&disk->choices[i]);
    memset(disk->choices, 0, sizeof disk->choices);
    if (disk->paths)
        explicit_bzero(disk->paths, disk->path_count * sizeof *disk->paths);
    free(disk->paths);
    disk->paths = NULL;
    disk->path_count = 0;
}

static bool choose_provider(struct penstock *disk, size_t index, struct error *error) {
    struct backend_path *path = &disk->paths[index];
    const struct client_options *options = &path->url.options;
    if (!url_is_on_rdma(&path->url))
        return true;
    path->provider = disk->provider;
    if (path->provider)
        return true;
    struct rdma_options rdma = {.without_mpa_crc = !options->mpa_crc,
                                .is_privileged = path->url.scheme == URL_NFS};
    if (*options->rdma && !rdma_parse_mode(&rdma, options->rdma, error))
        return false;
    if (*options->rdma_profile && !rdma_parse_profile(&rdma, options->rdma_profile, error))
        return false;
    if (!rdma_choose_remote(&disk->choices[index], &rdma, &path->address, &options->origin, error))
        return false;
    path->provider = disk->choices[index].provider;
    return true;
}

static bool check_source(const struct backend_path *path, struct error *error) {
    const struct address *source = origin_source(&path->url.options.origin);
    if (!source || source->any.sa_family == path->address.any.sa_family)
        return true;
    return fail(error, EINVAL,
                "the source address %s cannot reach %s: give both as IPv4, or both as IPv6",
                address_host_text(source).text, address_host_text(&path->address).text);
}

/* A URL must name a disk or a file, unless it is for a discovery. */
static bool check_purpose(const struct penstock *disk, const struct url *url, struct error *error) {
    bool is_file = url->scheme == URL_NFS;
    const char *target = url_is_nvme(url) ? "subsystem" : "target";
    const char *lun = url_is_nvme(url) ? "namespace" : "LUN";
    if (disk->found && url->has_lun)
        return fail(error, EINVAL, "discovery takes the URL of a host or a %s, with no %s", target,
                    lun);
    if (!disk->found && !is_file && !url->has_lun)
        return fail(error, EDESTADDRREQ, "%s names no %s: 'penstock info' on it lists the choices",
                    url->text, *url->target ? lun : target);
    if (!disk->found && is_file && !url->path[1])
        return fail(error, EDESTADDRREQ,
                    "%s names no file: 'penstock info' on it lists the exports", url->text);
    if (is_file != (disk->paths[0].url.scheme == URL_NFS))
        return fail(error, EINVAL, "a disk and an NFS file cannot be paths to the same thing");
    if (url_is_nvme(url) != url_is_nvme(&disk->paths[0].url))
        return fail(error, EINVAL, "the paths of one handle must be all NVMe, or all SCSI");
    return true;
}

static bool prepare_paths(struct penstock *disk, const char *const *urls, size_t count,
                          struct error *error) {
    if (count < 1 || count > CLIENT_PATHS_MAX)
        return fail(error, EINVAL, "give 1 to %d URLs", CLIENT_PATHS_MAX);
    disk->paths = calloc(count, sizeof *disk->paths);
    if (!disk->paths)
        return fail_errno(error, "cannot open");
    disk->path_count = count;
    disk->is_read_only = disk->options.read_only;
    for (size_t i = 0; i < count; i++) {
        struct backend_path *path = &disk->paths[i];
        if (!url_parse(&path->url, urls[i], &disk->options, error) ||
            !check_purpose(disk, &path->url, error) ||
            !address_resolve(&path->address, path->url.host, path->url.port, error) ||
            !check_source(path, error) || !choose_provider(disk, i, error))
            return false;
        disk->is_read_only |= path->url.options.read_only;
    }
    for (size_t i = 0; i < count; i++) {
        disk->paths[i].url.options.read_only = disk->is_read_only;
        disk->paths[i].url.options.create &= !disk->is_read_only && !disk->ignores_create;
    }
    return true;
}

/* ---- What the back end reports ---- */

static void close_backend(struct penstock *disk) {
    disk->state = HANDLE_CLOSING;
    disk->backend->operations->close(disk->backend);
}

static void end_open(struct penstock *disk) {
    struct handle_callback open_callback = disk->open_callback;
    disk->open_callback.done = NULL;
    disk->found = NULL;
    disk->path_operation = NULL;
    if (!open_callback.done)
        return;
    disk->unfinished_count--;
    disk->ended_count++;
    open_callback.done(open_callback.context, disk->open_result);
}

/* A server that does not admit this user hangs up before any protocol could say so. */
static int explain_open(struct penstock *disk, const struct error *error) {
    if ((error->code != ECONNRESET && error->code != EPIPE) ||
        !address_is_loopback(&disk->paths[0].address))
        return handle_adopt_error(disk, error);
    return handle_fail(disk, error->code,
                       "%s; another user's server admits you only with --allow 127.0.0.1, and a "
                       "server's log names any other cause",
                       error->message);
}

/* A discovery, and most operations on an NFS path, are over when the back end reports success. */
static bool stays_open(const struct penstock *disk) {
    if (disk->found)
        return false;
    return !disk->path_operation || nfs_intent_opens(disk->path_operation->intent);
}

static void opened(void *owner, const struct error *error) {
    struct penstock *disk = owner;
    disk->open_result = error ? explain_open(disk, error) : 0;
    if (error || !stays_open(disk)) {
        close_backend(disk);
        return;
    }
    disk->state = HANDLE_OPEN;
    (void)snprintf(disk->transfer_text, sizeof disk->transfer_text, "%u",
                   disk->backend->facts.transfer_bytes_max);
    end_open(disk);
}

static void notice(void *owner, const char *text) {
    struct penstock *disk = owner;
    char escaped[1024];
    text_escape(escaped, sizeof escaped, text);
    if (disk->notice)
        disk->notice(disk->notice_context, escaped);
}

static void pass_on_url(void *owner, const char *url) {
    struct penstock *disk = owner;
    if (disk->state == HANDLE_OPENING)
        disk->found(disk->found_context, url);
}

static void closed(void *owner) {
    struct penstock *disk = owner;
    disk->backend = NULL;
    loop_defer(disk->loop, &disk->deferred_work);
}

static const struct backend_handler handler = {opened, notice, pass_on_url, closed};

/* This runs outside every callback of the back end, so it may free the providers and the handle. */
static void run_deferred_work(struct deferred *deferred) {
    struct penstock *disk = container_of(deferred, struct penstock, deferred_work);
    handle_end_empty_requests(disk);
    if (disk->state != HANDLE_CLOSING || disk->backend)
        return;
    release_paths(disk);
    /* If the open's callback starts to destroy the handle, that ends on a later turn. */
    bool was_destroying = disk->is_destroying;
    disk->state = was_destroying ? HANDLE_CLOSING : HANDLE_CLOSED;
    end_open(disk);
    if (was_destroying)
        disk->destroy_callback.done(disk->destroy_callback.context, 0);
}

/* ---- Opening ---- */

static struct backend *open_backend(struct penstock *disk, struct error *error) {
    struct backend_setup setup = {disk->loop, disk->paths, disk->path_count,
                                  &handler,   disk,        disk->path_operation};
    if (disk->paths[0].url.scheme == URL_NFS)
        return nfs_file_open(&setup, error);
    if (url_is_nvme(&disk->paths[0].url))
        return disk->found ? nvme_discovery_open(&setup, error) : nvme_driver_open(&setup, error);
    return disk->found ? discovery_open(&setup, error) : scsi_driver_open(&setup, error);
}

int penstock_queue_open(struct penstock *disk, const char *const *urls, size_t url_count,
                        penstock_done *done, void *context) {
    if (disk->state != HANDLE_CLOSED)
        return handle_fail(disk, EISCONN, "this handle is already open: create another");
    if (!done)
        return handle_fail(disk, EINVAL, "a queued request needs a function to call");
    struct error error;
    if (prepare_paths(disk, urls, url_count, &error)) {
        loop_update_clock(disk->loop);
        disk->backend = open_backend(disk, &error);
    }
    if (!disk->backend) {
        release_paths(disk);
        return handle_adopt_error(disk, &error);
    }
    disk->state = HANDLE_OPENING;
    disk->open_callback = (struct handle_callback){done, context};
    disk->unfinished_count++;
    disk->latest_request = NULL;
    handle_request_turn(disk);
    return 0;
}

void handle_cancel_open(struct penstock *disk, const struct error *why) {
    if (disk->state != HANDLE_OPENING)
        return;
    disk->open_result = handle_adopt_error(disk, why);
    close_backend(disk);
}

/* ---- Creating and destroying ---- */

struct penstock *client_create_embedded(struct loop *loop, struct provider *provider) {
    struct penstock *disk = calloc(1, sizeof *disk);
    if (!disk)
        return NULL;
    disk->loop = loop;
    disk->provider = provider;
    disk->deferred_work.run = run_deferred_work;
    list_init(&disk->spare_requests);
    list_init(&disk->empty_requests);
    client_options_init(&disk->options);
    return disk;
}

struct penstock *penstock_create(void) {
    struct error error = {.code = ENOMEM};
    struct loop *loop = loop_create(&error);
    struct penstock *disk = loop ? client_create_embedded(loop, NULL) : NULL;
    if (!disk) {
        loop_destroy(loop);
        errno = error.code;
        return NULL;
    }
    loop_set_spin(loop, SPIN_NS);
    return disk;
}

void handle_begin_destroy(struct penstock *disk, penstock_done *done, void *context) {
    disk->is_destroying = true;
    disk->destroy_callback = (struct handle_callback){done, context};
    handle_cancel_open(disk, &(struct error){ECANCELED, "the handle was destroyed"});
    if (disk->state == HANDLE_OPEN)
        close_backend(disk);
    disk->state = HANDLE_CLOSING;
    loop_defer(disk->loop, &disk->deferred_work);
}

void handle_free(struct penstock *disk) {
    deferred_cancel(&disk->deferred_work);
    for (struct list_node *node; (node = list_pop(&disk->spare_requests));)
        free(container_of(node, struct client_request, node));
    explicit_bzero(&disk->options, sizeof disk->options);
    free(disk);
}

static void finish_embedded(void *context, int result) {
    struct penstock *disk = context;
    struct handle_callback embedded_callback = disk->embedded_callback;
    handle_free(disk);
    embedded_callback.done(embedded_callback.context, result);
}

void client_start_destroy(struct penstock *disk, penstock_done *done, void *context) {
    disk->embedded_callback = (struct handle_callback){done, context};
    handle_begin_destroy(disk, finish_embedded, disk);
}
