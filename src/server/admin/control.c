#include "server/admin/control.h"

#include "base/log.h"
#include "base/net/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { CLIENTS_MAX = 1024 };
#define REQUEST_NS (10 * SECOND_NS)
#define ACCEPT_PAUSE_NS SECOND_NS
#define SOCKET_NAME "control"

struct control_socket {
    struct loop *loop;
    struct watch watch;
    struct timer pause;
    struct state_path path;
    void (*handle)(void *context, struct control_request *request);
    void *context;
    struct list clients;
    unsigned client_count;
};

/* It is freed once its stream has closed and the handler is done with it. */
struct control_client {
    struct control_request request;
    struct control_socket *control;
    struct stream *stream;
    int fd; /* the stream's */
    struct timer deadline;
    struct list_node node;
    bool is_handled;
    size_t length_bytes;
    char text[CONTROL_REQUEST_BYTES_MAX];
};

/* Binds or connects to the socket in `directory`. A socket's address holds far less than a path
 * may, so a long path is reached through /proc/self/fd. */
static int open_socket(const char *directory, int flags,
                       int (*attach)(int, const struct sockaddr *, socklen_t)) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int directory_fd = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory_fd < 0)
        return -1;
    if ((size_t)snprintf(address.sun_path, sizeof address.sun_path, "%s/" SOCKET_NAME, directory) >=
        sizeof address.sun_path)
        (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" SOCKET_NAME,
                       directory_fd);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    bool is_attached = fd >= 0 && fchmod(fd, 0600) == 0 &&
                       attach(fd, (struct sockaddr *)&address, sizeof address) == 0;
    int code = errno;
    close(directory_fd);
    if (fd >= 0 && !is_attached)
        close(fd);
    errno = code;
    return is_attached ? fd : -1;
}

int control_connect(const char *directory, struct error *error) {
    struct state state;
    if (!state_locate(&state, directory, error))
        return -1;
    int fd = open_socket(state.directory, 0, connect);
    if (fd < 0 && errno == EACCES)
        fail(error, EACCES, "the server in %s belongs to another user; run this as that user",
             state.directory);
    else if (fd < 0)
        fail(error, errno,
             "no server is running with the state directory %s (%s); start one, or give its "
             "--state DIR",
             state.directory, errno_text(errno));
    return fd;
}

static void free_client(struct control_client *client) {
    timer_cancel(client->control->loop, &client->deadline);
    if (client->stream)
        stream_destroy(client->stream);
    json_decref(client->request.body);
    list_remove(&client->node);
    client->control->client_count--;
    free(client);
}

void control_request_send_text(struct control_request *request, const char *line,
                               size_t length_bytes) {
    struct control_client *client = container_of(request, struct control_client, request);
    if (!client->stream)
        return;
    stream_copy(client->stream, line, length_bytes);
    stream_copy(client->stream, "\n", 1);
}

void control_request_send(struct control_request *request, json_t *line) {
    char *text = request->is_abandoned ? NULL : json_dumps(line, JSON_COMPACT);
    if (text)
        control_request_send_text(request, text, strlen(text));
    free(text);
    json_decref(line);
}

void control_request_finish(struct control_request *request, json_t *last_line) {
    struct control_client *client = container_of(request, struct control_client, request);
    control_request_send(request, last_line);
    client->is_handled = false;
    if (client->stream)
        stream_finish(client->stream);
    else
        free_client(client);
}

size_t control_request_backlog_bytes(const struct control_request *request) {
    const struct control_client *client = container_of(request, struct control_client, request);
    return client->stream ? stream_unwritten_bytes(client->stream) : 0;
}

static size_t received(void *owner, const uint8_t *bytes, size_t length_bytes) {
    struct control_client *client = owner;
    if (client->request.body || length_bytes > sizeof client->text - client->length_bytes) {
        stream_close(client->stream, EPROTO);
        return length_bytes;
    }
    memcpy(client->text + client->length_bytes, bytes, length_bytes);
    client->length_bytes += length_bytes;
    if (bytes[length_bytes - 1] != '\n')
        return length_bytes;
    timer_cancel(client->control->loop, &client->deadline);
    client->request.body = json_loadb(client->text, client->length_bytes, 0, NULL);
    client->is_handled = client->request.body != NULL;
    if (client->is_handled)
        client->control->handle(client->control->context, &client->request);
    else
        stream_close(client->stream, EPROTO);
    return length_bytes;
}

static void closed(void *owner, int code UNUSED) {
    struct control_client *client = owner;
    stream_destroy(client->stream);
    client->stream = NULL;
    client->request.is_abandoned = true;
    if (!client->is_handled)
        free_client(client);
}

static void time_out(struct timer *deadline) {
    free_client(container_of(deadline, struct control_client, deadline));
}

static bool is_owner(int fd) {
    struct ucred peer;
    socklen_t size_bytes = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size_bytes) == 0 &&
           (peer.uid == 0 || peer.uid == geteuid());
}

static struct control_client *admit(struct control_socket *control, int fd) {
    static const struct stream_handler handler = {.received = received, .closed = closed};
    struct control_client *client =
        is_owner(fd) && control->client_count < CLIENTS_MAX ? calloc(1, sizeof *client) : NULL;
    if (!client) {
        log_warning("refused a control connection: it is another user's, or one too many");
        close(fd);
        return NULL;
    }
    client->control = control;
    client->fd = fd;
    client->deadline.expired = time_out;
    list_append(&control->clients, &client->node);
    control->client_count++;
    timer_start(control->loop, &client->deadline, REQUEST_NS);
    client->stream = stream_create(control->loop, fd, &handler, client);
    if (client->stream)
        return client;
    free_client(client);
    return NULL;
}

struct control_request *control_adopt(struct control_socket *control, int fd, json_t *body) {
    struct control_client *client = fd >= 0 ? admit(control, fd) : NULL;
    if (!client)
        return NULL;
    timer_cancel(control->loop, &client->deadline);
    client->request.body = json_incref(body);
    client->is_handled = true;
    return &client->request;
}

int control_request_descriptor(const struct control_request *request) {
    const struct control_client *client = container_of(request, struct control_client, request);
    return client->stream ? client->fd : -1;
}

static void resume_accepting(struct timer *pause) {
    struct control_socket *control = container_of(pause, struct control_socket, pause);
    loop_watch(control->loop, &control->watch, EPOLLIN);
}

static void accept_client(struct watch *watch, uint32_t events UNUSED) {
    struct control_socket *control = container_of(watch, struct control_socket, watch);
    int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        admit(control, fd);
    } else if (errno != EAGAIN) { /* out of descriptors or memory */
        loop_watch(control->loop, watch, 0);
        timer_start(control->loop, &control->pause, ACCEPT_PAUSE_NS);
    }
}

struct control_socket *control_open(const struct state *state, struct loop *loop, int listening_fd,
                                    void (*handle)(void *context, struct control_request *request),
                                    void *context, struct error *error) {
    struct control_socket *control = malloc(sizeof *control);
    if (!control) {
        fail_errno(error, "cannot open the control socket");
        return NULL;
    }
    *control = (struct control_socket){.loop = loop,
                                       .watch.ready = accept_client,
                                       .pause.expired = resume_accepting,
                                       .path = state_path(state, SOCKET_NAME),
                                       .handle = handle,
                                       .context = context};
    list_init(&control->clients);
    control->watch.fd = listening_fd;
    if (listening_fd < 0) {
        unlink(control->path.text); /* we hold the lock, so it is a dead server's */
        control->watch.fd = open_socket(state->directory, SOCK_NONBLOCK, bind);
    }
    if (control->watch.fd >= 0 && listen(control->watch.fd, CLIENTS_MAX) == 0 &&
        loop_watch(loop, &control->watch, EPOLLIN))
        return control;
    fail_errno(error, "cannot open the control socket %s", control->path.text);
    control_close(control);
    return NULL;
}

void control_stop_accepting(struct control_socket *control) {
    timer_cancel(control->loop, &control->pause);
    loop_unwatch(control->loop, &control->watch);
}

unsigned control_client_count(const struct control_socket *control) {
    return control->client_count;
}

int control_descriptor(const struct control_socket *control) {
    return control->watch.fd;
}

void control_close(struct control_socket *control) {
    for (struct list_node *node; (node = list_pop(&control->clients));)
        free_client(container_of(node, struct control_client, node));
    control_stop_accepting(control);
    if (control->watch.fd >= 0)
        close(control->watch.fd);
    unlink(control->path.text);
    free(control);
}
