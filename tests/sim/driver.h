/* Between a host and the client code that carries out its requests. */
#pragma once

#include "sim/buffer.h"

enum request_type { READ, WRITE, ZERO, DISCARD, FLUSH, REQUEST_TYPES };

struct sim_request {
    struct sim_host *host;
    unsigned number;
    enum request_type type;
    bool durable;
    uint64_t offset_bytes;
    uint32_t length_bytes;
    struct buffer buffer; /* of a read or a write */

    /* The host's own. */
    uint32_t first_sector, sector_count, change, store_failures;
    struct view *view;
};

/* A driver connects when it is made, and again whenever it must. It takes requests at any time, and
 * ends none from inside one of these calls. */
struct sim_driver {
    void (*submit)(struct sim_driver *driver, struct sim_request *request);
    /* Ends every request, frees the driver and calls host_has_left. */
    void (*leave)(struct sim_driver *driver);
    unsigned types; /* a bit for each type of request that it can carry */
};

struct sim_driver *library_driver_create(struct sim_world *world, struct sim_host *host,
                                         unsigned number);
struct sim_driver *initiator_driver_create(struct sim_world *world, struct sim_host *host,
                                           unsigned number);
struct sim_driver *nvme_driver_create(struct sim_world *world, struct sim_host *host,
                                      unsigned number);
struct sim_driver *rpc_driver_create(struct sim_world *world, struct sim_host *host,
                                     unsigned number);

/* `code` is 0 or an errno value. ECANCELED is for what the host gave up or aborted itself. */
void host_end_request(struct sim_request *request, int code, enum ending ending,
                      const char *reason);
void host_has_left(struct sim_host *host);
