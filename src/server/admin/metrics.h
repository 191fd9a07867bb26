/* Prometheus metrics over HTTP, served from the control loop. */
#pragma once

#include "base/json.h"
#include "server/instance/instance.h"

/* Listens, if the options or the configuration say so. server_set_endpoints follows later changes.
 */
bool metrics_start(struct server *server, struct error *error);
void metrics_stop(struct server *server); /* once no status is being collected or written */

/* metrics_text.c: a status in Prometheus's text format. */
void metrics_write(FILE *out, const json_t *status);
