/* Listens on a configuration's endpoints, on the main thread. */
#pragma once

#include "server/listeners/acceptor.h"

struct listeners;

struct listeners *listeners_create(const struct runtime *runtime, struct disks *disks,
                                   const struct services *services, struct error *error);
void listeners_destroy(struct listeners *listeners); /* once the shards have no peers */

/* Closes the endpoints that the configuration lacks and opens the rest; connections stay. An
 * address or adapter that is missing is retried, if the runtime says so. After any other failure,
 * set the earlier configuration again. */
bool listeners_set(struct listeners *listeners, const struct config *config, struct error *error);
/* Says that the services have the catalog of the configuration that was last set. */
void listeners_note_catalog(struct listeners *listeners);
void listeners_close(struct listeners *listeners);

struct listener_report {
    const struct config_endpoint *endpoint;
    const char *problem;           /* why it is not open, or NULL */
    const char *adapter, *builtin; /* the descriptions of its RDMA providers, or empty */
};

void listeners_each(const struct listeners *listeners,
                    void (*callback)(void *context, const struct listener_report *report),
                    void *context);
