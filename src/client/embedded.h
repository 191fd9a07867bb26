/* A handle on its caller's event loop and provider, so that a simulator can run the real client.
 *
 * Of the public functions, use the options, facts, errors and penstock_queue_*. The caller turns
 * the loop: nothing that blocks or polls is allowed. `done` never runs from inside these calls.
 */
#pragma once

#include "rdma/provider/provider.h"

#include <penstock.h>

/* Every RDMA path uses `provider` as it is, whatever the options say. Both outlive the handle. */
struct penstock *client_create_embedded(struct loop *loop, struct provider *provider);

/* In any state. Unfinished requests end with -ECANCELED, then the handle is freed, and then `done`
 * runs. */
void client_start_destroy(struct penstock *disk, penstock_done *done, void *context);
