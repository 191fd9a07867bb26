#include "client/nvme/discovery.h"

#include "base/text.h"
#include "client/nvme/path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ENTRIES_MAX = 16384,
    NAMESPACES_MAX = 65536,
    ATTEMPTS_MAX = 10,
    PIECE_BYTES = 4096, /* every controller moves this much */
    SUBTYPE_REFERRAL = 1,
};

struct nvme_discovery {
    struct backend backend;
    struct backend_setup setup;
    struct nvme_association *association;
    struct timer timer;
    bool is_reported, is_closing;
    struct nvme_request request;
    uint8_t data[NVME_IDENTIFY_BYTES];

    size_t namespace_count;

    unsigned attempts;
    uint64_t generation;
    uint8_t *entries;
    size_t entries_bytes, read_bytes;
};

static const struct url *url_of(const struct nvme_discovery *discovery) {
    return &discovery->setup.paths[0].url;
}

static struct nvme_discovery *discovery_of(struct nvme_request *request) {
    return container_of(request, struct nvme_discovery, request);
}

static void report(struct nvme_discovery *discovery, const struct error *error) {
    if (discovery->is_reported || discovery->is_closing)
        return;
    discovery->is_reported = true;
    discovery->setup.handler->opened(discovery->setup.owner, error);
}

static void report_url(struct nvme_discovery *discovery, struct url *url) {
    discovery->setup.handler->found(discovery->setup.owner, url_whole(url).text);
    explicit_bzero(url, sizeof *url);
}

static uint64_t silence_limit_ns(const struct nvme_discovery *discovery) {
    return url_of(discovery)->options.timeout_ns / 2;
}

static void ask(struct nvme_discovery *discovery, void (*answered)(struct nvme_request *request)) {
    discovery->request.answered = answered;
    nvme_host_queue_submit(discovery->association->admin, &discovery->request);
}

static bool check_answer(struct nvme_discovery *discovery) {
    const struct nvme_request *request = &discovery->request;
    if (nvme_request_status(request) == NVME_SUCCESS && !request->is_short)
        return true;
    nvme_host_queue_fail(discovery->association->admin, EPROTO,
                         "the target did not give the whole list (status %#x)",
                         nvme_request_status(request));
    return false;
}

/* ---- Namespaces ---- */

static void namespaces_listed(struct nvme_request *request) {
    struct nvme_discovery *discovery = discovery_of(request);
    uint32_t last_nsid = get_le32(request->entry + NVME_NSID);
    if (!check_answer(discovery))
        return;
    for (size_t at = 0; at < sizeof discovery->data; at += sizeof last_nsid) {
        uint32_t nsid = get_le32(discovery->data + at);
        if (!nsid) {
            report(discovery, NULL);
            return;
        }
        if (nsid <= last_nsid || nsid == NVME_ALL_NAMESPACES ||
            ++discovery->namespace_count > NAMESPACES_MAX) {
            nvme_host_queue_fail(discovery->association->admin, EPROTO,
                                 "the target lists its namespaces out of order, or has over %d",
                                 NAMESPACES_MAX);
            return;
        }
        struct url url = *url_of(discovery);
        url.has_lun = true;
        url.lun = last_nsid = nsid;
        report_url(discovery, &url);
    }
    nvme_request_identify(request, NVME_IDENTIFY_NAMESPACE_LIST, last_nsid, discovery->data);
    ask(discovery, namespaces_listed);
}

/* ---- Subsystems ---- */

/* An address that means "this machine", or that is none, is replaced by the one that was contacted.
 * A referral becomes a URL with no subsystem. */
static void report_entry(struct nvme_discovery *discovery, const uint8_t *entry) {
    uint8_t transport = discovery->setup.paths[0].provider ? NVME_TRTYPE_RDMA : NVME_TRTYPE_TCP;
    uint8_t subtype = entry[NVME_DISCOVERY_SUBTYPE];
    if (entry[NVME_DISCOVERY_TRTYPE] != transport ||
        (subtype != NVME_SUBTYPE_NVM && subtype != SUBTYPE_REFERRAL))
        return;
    char host[NVME_DISCOVERY_TRADDR_BYTES], service[NVME_DISCOVERY_TRSVCID_BYTES];
    backend_copy_field(host, sizeof host, entry + NVME_DISCOVERY_TRADDR, sizeof host);
    backend_copy_field(service, sizeof service, entry + NVME_DISCOVERY_TRSVCID, sizeof service);
    struct url url = *url_of(discovery);
    struct address address;
    uint64_t port;
    if (address_parse(&address, host, 0) && !address_is_wildcard(&address))
        text_copy(url.host, sizeof url.host, address_host_text(&address).text);
    if (parse_number(service, UINT16_MAX, &port) && port)
        url.port = (uint16_t)port;
    if (subtype == NVME_SUBTYPE_NVM)
        (void)snprintf(url.target, sizeof url.target, "%.*s", URL_NAME_BYTES_MAX,
                       (const char *)entry + NVME_DISCOVERY_SUBNQN);
    report_url(discovery, &url);
}

static void header_read(struct nvme_request *request);

static void read_header(struct nvme_discovery *discovery) {
    nvme_request_log(&discovery->request, NVME_LOG_DISCOVERY, 0, discovery->data,
                     NVME_DISCOVERY_RECORD_BYTES);
    ask(discovery, header_read);
}

static void piece_read(struct nvme_request *request);

static void read_next_piece(struct nvme_discovery *discovery) {
    size_t piece_bytes = min_size(discovery->entries_bytes - discovery->read_bytes, PIECE_BYTES);
    if (!piece_bytes) {
        read_header(discovery);
        return;
    }
    nvme_request_log(&discovery->request, NVME_LOG_DISCOVERY,
                     NVME_DISCOVERY_RECORD_BYTES + discovery->read_bytes,
                     discovery->entries + discovery->read_bytes, (uint32_t)piece_bytes);
    discovery->read_bytes += piece_bytes;
    ask(discovery, piece_read);
}

/* A log that has shrunk may refuse the offset. The header then shows whether it has changed. */
static void piece_read(struct nvme_request *request) {
    struct nvme_discovery *discovery = discovery_of(request);
    if (nvme_request_status(request) == NVME_SUCCESS && !request->is_short) {
        read_next_piece(discovery);
        return;
    }
    discovery->read_bytes = 0;
    read_header(discovery);
}

static void start_entries(struct nvme_discovery *discovery, uint64_t count) {
    struct nvme_host_queue *admin = discovery->association->admin;
    if (count > ENTRIES_MAX || ++discovery->attempts > ATTEMPTS_MAX) {
        nvme_host_queue_fail(admin, EPROTO,
                             "the discovery log has over %d entries, keeps changing or cannot be "
                             "read",
                             ENTRIES_MAX);
        return;
    }
    free(discovery->entries);
    discovery->read_bytes = 0;
    discovery->entries_bytes = count * NVME_DISCOVERY_RECORD_BYTES;
    discovery->entries = malloc(discovery->entries_bytes);
    if (discovery->entries)
        read_next_piece(discovery);
    else
        nvme_host_queue_fail(admin, ENOMEM, "no memory for the discovery log");
}

/* The header is read before the entries and after them, to show that they belong together. */
static void header_read(struct nvme_request *request) {
    struct nvme_discovery *discovery = discovery_of(request);
    if (!check_answer(discovery))
        return;
    uint64_t generation = get_le64(discovery->data + NVME_DISCOVERY_GENERATION);
    uint64_t count = get_le64(discovery->data + NVME_DISCOVERY_ENTRY_COUNT);
    if (count && (generation != discovery->generation ||
                  count != discovery->read_bytes / NVME_DISCOVERY_RECORD_BYTES)) {
        discovery->generation = generation;
        start_entries(discovery, count);
        return;
    }
    for (size_t index = 0; index < count; index++)
        report_entry(discovery, discovery->entries + index * NVME_DISCOVERY_RECORD_BYTES);
    report(discovery, NULL);
}

/* ---- Lifetime ---- */

static void ready(void *owner) {
    struct nvme_discovery *discovery = owner;
    if (!*url_of(discovery)->target) {
        read_header(discovery);
        return;
    }
    nvme_request_identify(&discovery->request, NVME_IDENTIFY_NAMESPACE_LIST, 0, discovery->data);
    ask(discovery, namespaces_listed);
}

static void closed(void *owner, const struct error *cause) {
    struct nvme_discovery *discovery = owner;
    struct error error = *cause;
    nvme_path_release(discovery->setup.paths, discovery->association, &error);
    discovery->association = NULL;
    report(discovery, &error);
    timer_start(discovery->setup.loop, &discovery->timer, 0);
}

static void timer_expired(struct timer *timer) {
    static const struct nvme_association_handler handler = {.ready = ready, .closed = closed};
    struct nvme_discovery *discovery = container_of(timer, struct nvme_discovery, timer);
    struct backend_setup setup = discovery->setup;
    struct error error;
    if (discovery->association) {
        backend_describe_silence(&error, silence_limit_ns(discovery));
        nvme_association_close(discovery->association, &error);
    } else if (discovery->is_closing) {
        free(discovery->entries);
        free(discovery);
        setup.handler->closed(setup.owner);
    } else {
        discovery->association = nvme_path_connect(&setup, 0, &handler, discovery, &error);
        timer_start(setup.loop, timer, silence_limit_ns(discovery));
        if (!discovery->association)
            closed(discovery, &error);
    }
}

static void close_discovery(struct backend *backend) {
    struct nvme_discovery *discovery = container_of(backend, struct nvme_discovery, backend);
    discovery->is_closing = true;
    if (discovery->association)
        nvme_association_close(discovery->association, &(struct error){0, "logged out"});
    else
        timer_start(discovery->setup.loop, &discovery->timer, 0);
}

struct backend *nvme_discovery_open(const struct backend_setup *setup, struct error *error) {
    static const struct backend_operations operations = {.close = close_discovery};
    struct nvme_discovery *discovery = malloc(sizeof *discovery);
    if (!discovery) {
        fail(error, ENOMEM, "no memory to list what the target offers");
        return NULL;
    }
    *discovery = (struct nvme_discovery){
        .backend.operations = &operations, .setup = *setup, .timer.expired = timer_expired};
    timer_start(setup->loop, &discovery->timer, 0);
    return &discovery->backend;
}
