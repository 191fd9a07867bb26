#include "server/listeners/listeners.h"

#include "base/log.h"
#include "base/net/socket.h"
#include "base/text.h"
#include "rdma/channel.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum {
    TCP_USES = USE_ISCSI | USE_NFS_TCP,
    RDMA_USES = USE_ISER | USE_SRP | USE_NFS_RDMA,
};

/* One endpoint. Its connections may still use its acceptor and its providers after it has closed,
 * so it is kept until the server stops, and used again if the endpoint comes back. */
struct listener {
    struct config_endpoint endpoint;
    struct acceptor acceptor;
    struct tcp_listener tcp_listener; /* for TCP, the built-in iWARP or both */
    struct rdma_choice adapter, builtin;
    struct provider_listener *adapter_listener;
    bool is_wanted, has_socket, is_open;
    struct error problem;
    struct list_node node;
};

struct listeners {
    const struct runtime *runtime;
    struct disks *disks;
    const struct services *services;
    struct timer retry;
    struct list all;
};

static void accepted(struct tcp_listener *tcp_listener, int fd) {
    struct listener *listener = container_of(tcp_listener, struct listener, tcp_listener);
    acceptor_admit_socket(&listener->acceptor,
                          listener->builtin.provider ? &listener->builtin : NULL, fd);
}

static bool open_socket(struct listener *listener, struct loop *loop, struct error *error) {
    listener->tcp_listener.accepted = accepted;
    if (!listener->has_socket)
        listener->has_socket =
            tcp_listener_open(&listener->tcp_listener, loop, &listener->endpoint.address, error);
    return listener->has_socket;
}

/* Trying is the only way to know, because a privileged process may pass the limit. */
static bool check_locked_memory(struct error *error) {
    void *trial = mmap(NULL, CHANNEL_LOCKED_BYTES_MIN, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (trial != MAP_FAILED) {
        munmap(trial, CHANNEL_LOCKED_BYTES_MIN);
        return true;
    }
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    return fail(error, ENOMEM,
                "the locked-memory limit is %s, and each connection through an RDMA adapter needs "
                "%s or more; raise it (ulimit -l, LimitMEMLOCK), or use --rdma builtin",
                size_text(limit.rlim_cur).text, size_text(CHANNEL_LOCKED_BYTES_MIN).text);
}

/* A private endpoint finds a connection's user from the peer's socket, and a connection through an
 * adapter has none. */
static bool check_adapter_is_allowed(const struct listener *listener, struct error *error) {
    if (!listener->acceptor.is_private)
        return true;
    return fail(error, EACCES,
                "an RDMA adapter cannot tell the server's own user from others; add --allow "
                "127.0.0.1 to admit every local user, or use --rdma builtin");
}

static bool choose_providers(struct listener *listener, struct rdma_options options,
                             struct error *error) {
    const struct config_endpoint *endpoint = &listener->endpoint;
    if (endpoint->has_rdma_mode)
        options.mode = endpoint->rdma_mode;
    struct rdma_choice choice = {0};
    if ((options.mode == RDMA_VERBS && !check_locked_memory(error)) ||
        !rdma_choose_local(&choice, &options, &endpoint->address, endpoint->uses & TCP_USES, error))
        return false;
    if (choice.builtin) {
        listener->builtin = choice;
        return true;
    }
    listener->adapter = choice;
    options.mode = RDMA_BUILTIN;
    if (!check_adapter_is_allowed(listener, error) || !check_locked_memory(error))
        return false;
    if (!choice.wants_builtin_too)
        return true;
    return rdma_choose_local(&listener->builtin, &options, &endpoint->address, true, error);
}

static void release_providers(struct listener *listener) {
    rdma_choice_release(&listener->adapter);
    rdma_choice_release(&listener->builtin);
    listener->adapter = listener->builtin = (struct rdma_choice){0};
}

static const char *rdma_protocol_name(unsigned uses) {
    if (uses & USE_ISER)
        return "iSER";
    return uses & USE_SRP ? "SRP" : "NFS/RDMA";
}

static void log_providers(const struct listener *listener) {
    const char *protocol = rdma_protocol_name(listener->endpoint.uses);
    bool has_both = listener->adapter.provider && listener->builtin.provider;
    log_info("%s on %s uses %s%s%s", protocol, address_text(&listener->endpoint.address).text,
             listener->adapter.description, has_both ? " and " : "", listener->builtin.description);
}

static bool listen_on_providers(struct listener *listener, struct loop *loop, struct error *error) {
    if (listener->builtin.provider && !open_socket(listener, loop, error))
        return false;
    struct provider *adapter = listener->adapter.provider;
    if (!adapter)
        return true;
    listener->adapter_listener = adapter->listen(adapter, loop, &listener->endpoint.address,
                                                 acceptor_admit_pair, &listener->acceptor, error);
    return listener->adapter_listener != NULL;
}

/* Providers that have served before are kept even after a failure, for their connections' sake. */
static bool open_rdma(struct listener *listener, const struct runtime *runtime,
                      struct error *error) {
    bool had_providers = listener->adapter.provider || listener->builtin.provider;
    bool opened = had_providers || choose_providers(listener, runtime->rdma, error);
    if (opened)
        opened = listen_on_providers(listener, runtime->control, error);
    if (opened)
        log_providers(listener);
    else if (!had_providers)
        release_providers(listener);
    return opened;
}

/* TCP comes first, and stays open while an adapter is awaited. */
static bool open_listener(struct listener *listener, const struct runtime *runtime,
                          struct error *error) {
    unsigned uses = listener->endpoint.uses;
    if (uses & TCP_USES && !open_socket(listener, runtime->control, error))
        return false;
    if (uses & RDMA_USES && !open_rdma(listener, runtime, error))
        return false;
    listener->is_open = true;
    return true;
}

static void close_listener(struct listener *listener) {
    if (listener->has_socket)
        tcp_listener_close(&listener->tcp_listener);
    if (listener->adapter_listener)
        listener->adapter_listener->close(listener->adapter_listener);
    listener->has_socket = listener->is_open = false;
    listener->adapter_listener = NULL;
}

static void retry_later(struct listeners *listeners, struct listener *listener,
                        const struct error *error) {
    if (listener->problem.code != error->code)
        log_warning("%s will be retried: %s", address_text(&listener->endpoint.address).text,
                    error->message);
    listener->problem = *error;
    timer_start(listeners->runtime->control, &listeners->retry, RETRY_NS);
}

static void retry(struct timer *timer) {
    struct listeners *listeners = container_of(timer, struct listeners, retry);
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        struct error error;
        if (listener->is_open || !listener->is_wanted)
            continue;
        if (open_listener(listener, listeners->runtime, &error))
            log_info("now listening on %s", address_text(&listener->endpoint.address).text);
        else
            retry_later(listeners, listener, &error);
    }
}

static bool same_endpoint(const struct config_endpoint *a, const struct config_endpoint *b) {
    return address_same_host(&a->address, &b->address) &&
           address_port(&a->address) == address_port(&b->address) && a->uses == b->uses &&
           a->has_rdma_mode == b->has_rdma_mode && a->rdma_mode == b->rdma_mode;
}

static struct listener *find_or_add_listener(struct listeners *listeners,
                                             const struct config_endpoint *endpoint) {
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        if (same_endpoint(&listener->endpoint, endpoint))
            return listener;
    }
    struct listener *listener = calloc(1, sizeof *listener);
    if (listener) {
        listener->endpoint = *endpoint;
        listener->acceptor = (struct acceptor){.reactors = listeners->runtime->reactors,
                                               .disks = listeners->disks,
                                               .services = listeners->services,
                                               .uses = endpoint->uses};
        list_append(&listeners->all, &listener->node);
    }
    return listener;
}

/* Whether the failure is a missing address or adapter, which may yet appear. */
static bool is_retried(const struct listeners *listeners, const struct error *error) {
    return listeners->runtime->retries &&
           (error->code == EADDRNOTAVAIL || error->code == ENODEV || error->code == EAFNOSUPPORT);
}

/* It goes on past a failure, so that setting the earlier configuration again restores all it can.
 */
static bool open_wanted(struct listeners *listeners, struct error *error) {
    bool succeeded = true;
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        struct error problem;
        if (!listener->is_wanted || listener->is_open ||
            open_listener(listener, listeners->runtime, &problem))
            continue;
        if (is_retried(listeners, &problem)) {
            retry_later(listeners, listener, &problem);
            continue;
        }
        listener->problem = problem;
        if (succeeded) {
            fail_at(error, &listener->endpoint.place, "%s", problem.message);
            error->code = problem.code == EINVAL ? EIO : problem.code;
        }
        succeeded = false;
        timer_start(listeners->runtime->control, &listeners->retry, RETRY_NS);
    }
    return succeeded;
}

bool listeners_set(struct listeners *listeners, const struct config *config, struct error *error) {
    list_each (node, &listeners->all)
        container_of(node, struct listener, node)->is_wanted = false;
    for (size_t index = 0; index < config->endpoint_count; index++) {
        struct listener *listener = find_or_add_listener(listeners, &config->endpoints[index]);
        if (!listener)
            return fail_for_memory(error);
        listener->is_wanted = true;
        listener->acceptor.is_private = config->private_uses & listener->endpoint.uses;
        listener->endpoint.place = config->endpoints[index].place;
    }
    /* Closing comes first, because a new endpoint may overlap an old one. */
    list_each (node, &listeners->all)
        if (!container_of(node, struct listener, node)->is_wanted)
            close_listener(container_of(node, struct listener, node));
    return open_wanted(listeners, error);
}

void listeners_each(const struct listeners *listeners,
                    void (*callback)(void *context, const struct listener_report *report),
                    void *context) {
    list_each (node, &listeners->all) {
        const struct listener *listener = container_of(node, struct listener, node);
        if (listener->is_wanted)
            callback(context,
                     &(struct listener_report){
                         &listener->endpoint, listener->is_open ? NULL : listener->problem.message,
                         listener->adapter.description, listener->builtin.description});
    }
}

struct listeners *listeners_create(const struct runtime *runtime, struct disks *disks,
                                   const struct services *services, struct error *error) {
    struct listeners *listeners = malloc(sizeof *listeners);
    if (!listeners) {
        fail_for_memory(error);
        return NULL;
    }
    *listeners = (struct listeners){
        .runtime = runtime, .disks = disks, .services = services, .retry.expired = retry};
    list_init(&listeners->all);
    return listeners;
}

void listeners_close(struct listeners *listeners) {
    timer_cancel(listeners->runtime->control, &listeners->retry);
    list_each (node, &listeners->all)
        close_listener(container_of(node, struct listener, node));
}

void listeners_destroy(struct listeners *listeners) {
    listeners_close(listeners);
    for (struct list_node *node; (node = list_pop(&listeners->all));) {
        struct listener *listener = container_of(node, struct listener, node);
        release_providers(listener);
        free(listener);
    }
    free(listeners);
}
