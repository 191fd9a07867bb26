/* Prometheus metrics over HTTP, served from the control loop. */
#pragma once

#include "base/json.h"
#include "server/instance/instance.h"

struct metrics *metrics_open(struct server *server, struct error *error);
void metrics_close(struct metrics *metrics); /* once the server's `report_count` is 0 */

/* metrics_text.c: a status in Prometheus's text format. */
void metrics_write(FILE *out, const json_t *status);
