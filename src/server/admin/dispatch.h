/* Runs the administrator's commands, which come from the control socket or from SIGHUP.
 *
 * `status` and `trace` only read, so they start at once. The others are actions, which are queued
 * and run one at a time. */
#pragma once

#include "server/instance/instance.h"

struct control_request;

/* The control socket's handler. `context` is the server. */
void actions_receive(void *context, struct control_request *request);

/* The main thread's work while the server runs. It returns when the server is told to stop, or has
 * a `successor`. */
void actions_run(struct server *server);
