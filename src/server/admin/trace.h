/* Sends a client the commands that match its filter, until it hangs up. */
#pragma once

#include "server/admin/control.h"
#include "server/instance/instance.h"

void trace_start(struct server *server, struct control_request *request);
/* The trace is in the server's `report_count` until it has stopped. */
void trace_stop(struct trace *trace);
