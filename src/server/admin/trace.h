/* Sends a client the commands that match its filter, until it hangs up. */
#pragma once

#include "server/instance/instance.h"

void trace_start(struct server *server, struct control_request *request);
void trace_stop(struct trace *trace); /* it counts as a survey until it has stopped */
