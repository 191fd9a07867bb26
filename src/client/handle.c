/* A handle's life: creation, opening, its facts, and its end. */
#include "client/handle.h"

#include "base/text.h"
#include "client/nfs/file.h"
#include "client/scsi/discovery.h"
#include "client/scsi/driver.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPIN_NS (50 * MICROSECOND_NS) /* about what going to sleep and waking costs */

const char *penstock_version(void) {
    return PENSTOCK_VERSION;
}

int handle_fail(struct penstock *disk, int code, const char *format, ...) {
    char text[sizeof disk->error.message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(disk->error.message, sizeof disk->error.message, text);
    disk->error.code = code ? code : EIO;
    return -disk->error.code;
}

static int adopt_error(struct penstock *disk, const struct error *error) {
    return handle_fail(disk, error->code, "%s", error->message);
}

const char *penstock_error(const struct penstock *disk) {
    return disk->error.message;
}

int penstock_set_option(struct penstock *disk, const char *name, const char *value) {
    if (disk->state != HANDLE_CLOSED)
        return handle_fail(disk, EISCONN, "set options before opening");
    struct error error;
    return client_options_set(&disk->options, name, value, &error) ? 0 : adopt_error(disk, &error);
}

void client_ignore_create(struct penstock *disk) {
    disk->ignores_create = true;
}

void penstock_on_notice(struct penstock *disk, penstock_listener *notice, void *context) {
    disk->notice = notice;
    disk->notice_context = context;
}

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
    if (path->url.scheme == URL_ISCSI || (path->url.scheme == URL_NFS && !options->nfs_rdma))
        return true;
    path->provider = disk->provider;
    if (path->provider)
        return true;
    struct rdma_options rdma = {.without_mpa_crc = !options->mpa_crc,
                                .is_privileged = path->url.scheme == URL_NFS};
    if ((*options->rdma && !rdma_parse_mode(&rdma, options->rdma, error)) ||
        (*options->rdma_profile && !rdma_parse_profile(&rdma, options->rdma_profile, error)) ||
        !rdma_choose_remote(&disk->choices[index], &rdma, &path->address, error))
        return false;
    path->provider = disk->choices[index].provider;
    return true;
}

static bool check_purpose(const struct penstock *disk, const struct url *url, struct error *error) {
    bool is_file = url->scheme == URL_NFS;
    if (disk->found && url->has_lun)
        return fail(error, EINVAL, "discovery takes the URL of a host or a target, with no LUN");
    if (!disk->found && !is_file && !url->has_lun)
        return fail(error, EDESTADDRREQ, "%s names no %s: 'penstock info' on it lists the choices",
                    url->text, *url->target ? "LUN" : "target");
    if (!disk->found && is_file && !url->path[1])
        return fail(error, EDESTADDRREQ,
                    "%s names no file: 'penstock info' on it lists the exports", url->text);
    if (is_file != (disk->paths[0].url.scheme == URL_NFS))
        return fail(error, EINVAL, "a disk and an NFS file cannot be paths to the same thing");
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
            !choose_provider(disk, i, error))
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

static void tell_opener(struct penstock *disk) {
    struct waiter opener = disk->opener;
    disk->opener.done = NULL;
    disk->found = NULL;
    disk->path_operation = NULL;
    if (!opener.done)
        return;
    disk->unfinished_count--;
    disk->ended_count++;
    opener.done(opener.context, disk->open_result);
}

/* A server that does not admit this user hangs up before any protocol could say so. */
static int explain_open(struct penstock *disk, const struct error *error) {
    if ((error->code != ECONNRESET && error->code != EPIPE) ||
        !address_is_loopback(&disk->paths[0].address))
        return adopt_error(disk, error);
    return handle_fail(disk, error->code,
                       "%s; another user's server admits you only with --allow 127.0.0.1",
                       error->message);
}

static void opened(void *owner, const struct error *error) {
    struct penstock *disk = owner;
    disk->open_result = error ? explain_open(disk, error) : 0;
    if (error || disk->found ||
        (disk->path_operation && !nfs_intent_opens(disk->path_operation->intent))) {
        close_backend(disk);
        return;
    }
    disk->state = HANDLE_OPEN;
    (void)snprintf(disk->transfer_text, sizeof disk->transfer_text, "%u",
                   disk->backend->facts.transfer_bytes_max);
    tell_opener(disk);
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
    loop_defer(disk->loop, &disk->settle);
}

static const struct backend_handler handler = {opened, notice, pass_on_url, closed};

/* Runs outside every callback of the back end, so that providers and the handle can go. */
static void settle(struct deferred *deferred) {
    struct penstock *disk = container_of(deferred, struct penstock, settle);
    handle_end_empty_requests(disk);
    if (disk->state != HANDLE_CLOSING || disk->backend)
        return;
    release_paths(disk);
    bool ends = disk->destroying;
    disk->state = ends ? HANDLE_CLOSING : HANDLE_CLOSED;
    tell_opener(disk);
    if (ends)
        disk->destroyer.done(disk->destroyer.context, 0);
}

/* ---- Opening ---- */

static struct backend *open_backend(struct penstock *disk, struct error *error) {
    struct backend_setup request = {disk->loop, disk->paths, disk->path_count,
                                    &handler,   disk,        disk->path_operation};
    if (disk->paths[0].url.scheme == URL_NFS)
        return nfs_file_open(&request, error);
    return disk->found ? discovery_open(&request, error) : scsi_driver_open(&request, error);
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
        return adopt_error(disk, &error);
    }
    disk->state = HANDLE_OPENING;
    disk->opener = (struct waiter){done, context};
    disk->unfinished_count++;
    disk->latest_request = NULL;
    handle_ask_for_turn(disk);
    return 0;
}

void handle_cancel_open(struct penstock *disk, const struct error *why) {
    if (disk->state != HANDLE_OPENING)
        return;
    disk->open_result = adopt_error(disk, why);
    close_backend(disk);
}

int penstock_open_paths(struct penstock *disk, const char *const *urls, size_t url_count) {
    struct outcome outcome;
    if (!outcome_begin(&outcome, disk))
        return outcome.result;
    return outcome_await(&outcome,
                         penstock_queue_open(disk, urls, url_count, outcome_done, &outcome));
}

int penstock_open(struct penstock *disk, const char *url) {
    return penstock_open_paths(disk, &url, 1);
}

int penstock_discover(struct penstock *disk, const char *url, penstock_listener *found,
                      void *context) {
    if (disk->state != HANDLE_CLOSED || !found)
        return handle_fail(disk, EINVAL,
                           "discovery needs a listener, and a handle that is not open");
    disk->found = found;
    disk->found_context = context;
    int result =
        client_run_path_operation(disk, &url, 1, &(struct nfs_path_operation){.intent = NFS_LIST});
    disk->found = NULL;
    return result;
}

int client_run_path_operation(struct penstock *disk, const char *const *urls, size_t url_count,
                              struct nfs_path_operation *path_operation) {
    disk->path_operation = path_operation;
    int result = penstock_open_paths(disk, urls, url_count);
    disk->path_operation = NULL;
    return result;
}

/* ---- Facts ---- */

const struct backend_facts *client_facts(const struct penstock *disk) {
    return &disk->backend->facts;
}

bool client_file_is_longer(struct penstock *disk) {
    struct backend_facts *facts = &disk->backend->facts;
    uint64_t size_bytes = facts->size_bytes++;
    bool is_longer = penstock_read(disk, &(uint8_t){0}, 1, size_bytes) == 0;
    facts->size_bytes = size_bytes;
    return is_longer;
}

uint64_t penstock_size(const struct penstock *disk) {
    return disk->state == HANDLE_OPEN ? disk->backend->facts.size_bytes : 0;
}

uint32_t penstock_block_size(const struct penstock *disk) {
    return disk->state == HANDLE_OPEN ? disk->backend->facts.block_bytes : 0;
}

static const char *type_name(const struct backend_facts *facts) {
    if (facts->holds_no_blocks)
        return "other";
    return facts->is_file ? "file" : "disk";
}

const char *penstock_property(const struct penstock *disk, const char *name) {
    if (disk->state != HANDLE_OPEN)
        return NULL;
    const struct backend_facts *facts = &disk->backend->facts;
    const char *const properties[][2] = {
        {"url", facts->url->text},
        {"transport", facts->transport},
        {"type", type_name(facts)},
        {"vendor", facts->vendor},
        {"product", facts->product},
        {"revision", facts->revision},
        {"serial", facts->serial},
        {"identity", facts->identity},
        {"origin", facts->origin},
        {"read_only", facts->read_only || disk->is_read_only ? "yes" : "no"},
        {"discard", facts->can_discard ? "yes" : "no"},
        {"max_transfer", disk->transfer_text},
    };
    for (size_t i = 0; i < array_length(properties); i++)
        if (strcmp(name, properties[i][0]) == 0)
            return properties[i][1] && *properties[i][1] ? properties[i][1] : NULL;
    return NULL;
}

/* ---- Lifetime ---- */

struct penstock *client_create_embedded(struct loop *loop, struct provider *provider) {
    struct penstock *disk = calloc(1, sizeof *disk);
    if (!disk)
        return NULL;
    disk->loop = loop;
    disk->provider = provider;
    disk->settle.run = settle;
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

static void begin_destroying(struct penstock *disk, penstock_done *done, void *context) {
    disk->destroying = true;
    disk->destroyer = (struct waiter){done, context};
    handle_cancel_open(disk, &(struct error){ECANCELED, "the handle was destroyed"});
    if (disk->state == HANDLE_OPEN)
        close_backend(disk);
    disk->state = HANDLE_CLOSING;
    loop_defer(disk->loop, &disk->settle);
}

static void free_handle(struct penstock *disk) {
    deferred_cancel(&disk->settle);
    for (struct list_node *node; (node = list_pop(&disk->spare_requests));)
        free(container_of(node, struct client_request, node));
    explicit_bzero(&disk->options, sizeof disk->options);
    free(disk);
}

static void finish_embedded(void *context, int result) {
    struct penstock *disk = context;
    struct waiter embedder = disk->embedder;
    free_handle(disk);
    embedder.done(embedder.context, result);
}

void client_start_destroy(struct penstock *disk, penstock_done *done, void *context) {
    disk->embedder = (struct waiter){done, context};
    begin_destroying(disk, finish_embedded, disk);
}

void penstock_destroy(struct penstock *disk) {
    struct outcome outcome;
    if (!disk || !outcome_begin(&outcome, disk))
        return;
    begin_destroying(disk, outcome_done, &outcome);
    disk->turning = true;
    while (!outcome.ended)
        loop_turn(disk->loop, LOOP_FOREVER);
    struct loop *loop = disk->loop;
    free_handle(disk);
    loop_destroy(loop);
}
