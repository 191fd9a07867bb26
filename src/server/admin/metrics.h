/* Prometheus metrics over HTTP, served from the control loop. */
#pragma once

#include "server/instance/instance.h"

struct metrics *metrics_open(struct server *server, struct error *error);
void metrics_close(struct metrics *metrics); /* with no survey in progress */

/* metrics_text.c: a status in Prometheus's text format. */
void metrics_write(FILE *out, const json_t *status);
