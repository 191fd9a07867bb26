#include "client/nvme/path.h"

#include <errno.h>

#define KEEP_ALIVE_MIN_NS SECOND_NS
#define KEEP_ALIVE_USUAL_NS (5 * SECOND_NS)
#define KEEP_ALIVE_READ_ONLY_NS (120 * SECOND_NS)

/* A lost write may have to wait for three keep-alive timeouts, and that must leave half of the
 * request's own. A read-only handle loses no writes, so its program may stay away for longer. */
static uint64_t keep_alive_ns(const struct backend_setup *setup,
                              const struct client_options *options) {
    if (options->keep_alive_ns)
        return options->keep_alive_ns;
    if (options->read_only)
        return KEEP_ALIVE_READ_ONLY_NS;
    return max64(min64(backend_timeout_ns(setup) / 6, KEEP_ALIVE_USUAL_NS), KEEP_ALIVE_MIN_NS);
}

struct nvme_association *nvme_path_connect(const struct backend_setup *setup, size_t path_index,
                                           const struct nvme_association_handler *handler,
                                           void *owner, struct error *error) {
    const struct backend_path *path = &setup->paths[path_index];
    const struct url *url = &path->url;
    const struct client_options *options = &url->options;
    struct nvme_association_setup wanted = {
        .route = {setup->loop, path->provider, path->address, options->origin,
                  options->header_digest, options->data_digest},
        .credentials = {.subsystem_nqn = *url->target ? url->target : NVME_DISCOVERY_NQN,
                        .host_nqn = options->host_nqn,
                        .secret = *options->secret ? options->secret : NULL,
                        .controller_secret =
                            *options->target_secret ? options->target_secret : NULL},
        .has_io_queue = url->has_lun,
        .handler = handler,
        .owner = owner,
    };
    memcpy(wanted.credentials.host_id, options->host_id, NVME_HOST_ID_BYTES);
    if (url->has_lun)
        wanted.credentials.keep_alive_ms =
            (uint32_t)(keep_alive_ns(setup, options) / MILLISECOND_NS);
    return nvme_associate(&wanted, error);
}

void nvme_path_release(const struct backend_path *path, struct nvme_association *association,
                       struct error *error) {
    /* On RDMA a queue is refused while connecting, so that refusal is not counted as a message. */
    if (!association || !(nvme_association_messages(association) || error->code == EBUSY))
        backend_advise_on_silence(error, path, "an NVMe/TCP target");
    backend_blame_path(error, path, error);
    if (association)
        nvme_association_destroy(association);
}
