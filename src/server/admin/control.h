/* The control socket, in the state directory and for its owner alone. A client sends one line of
 * JSON, and reads lines of JSON until the server hangs up. Only this program speaks it. */
#pragma once

#include "base/event/loop.h"
#include "base/json.h"
#include "server/runtime/state.h"

enum { CONTROL_REQUEST_BYTES_MAX = 16384 };

enum { FREEZE_SECONDS_MAX = 20 }; /* that a request may ask for */

struct control_socket;

struct control_request {
    json_t *body;
    bool is_abandoned;     /* the client has gone */
    bool is_kept;          /* its action goes on, and will finish it or queue it again */
    struct list_node node; /* for the handler's own use */
};

/* The handler owns each request until it calls control_request_finish. `listening_fd` is -1, or the
 * previous program's socket, which is taken over. */
struct control_socket *control_open(const struct state *state, struct loop *loop, int listening_fd,
                                    void (*handle)(void *context, struct control_request *request),
                                    void *context, struct error *error);
void control_close(struct control_socket *control); /* frees every request, finished or not */

/* Both take the line over. A NULL line, as from a failed json_pack, sends nothing. */
void control_request_send(struct control_request *request, json_t *line);
void control_request_finish(struct control_request *request, json_t *last_line);
/* For a line that is JSON already, and lacks its newline. */
void control_request_send_text(struct control_request *request, const char *line,
                               size_t length_bytes);
size_t control_request_backlog_bytes(const struct control_request *request);

/* For a restart. New clients wait in the socket's backlog, and the next program adopts those whose
 * requests have not been started. A request's descriptor is -1 once its client has gone. */
void control_stop_accepting(struct control_socket *control);
unsigned control_client_count(const struct control_socket *control);
int control_descriptor(const struct control_socket *control);
int control_request_descriptor(const struct control_request *request);
/* The caller owns the request, as a handler does. NULL if `fd` is -1, or without memory. */
struct control_request *control_adopt(struct control_socket *control, int fd, json_t *body);

/* The client's end: a blocking socket, or -1. A NULL `directory` is this user's default. */
int control_connect(const char *directory, struct error *error);
