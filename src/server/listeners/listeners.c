#include "server/listeners/listeners.h"

#include "base/log.h"
#include "base/net/socket.h"
#include "base/text.h"
#include "rdma/channel.h"
#include "rdma/iwarp/port_mapper.h"
#include "rdma/verbs/changes.h"
#include "rdma/verbs/verbs.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum {
    SERVED_ADDRESSES_MAX = 16,
};

/* One endpoint. Its connections may still use its acceptor and its providers after it has closed,
 * so it is kept until the server stops, and used again if the endpoint comes back. */
struct listener {
    struct config_endpoint endpoint;
    struct acceptor acceptor;
    struct tcp_listener tcp_listener; /* for TCP, the built-in iWARP or both */
    struct rdma_choice adapter, builtin;
    struct rdma_choice former_adapter; /* from before an iWARP adapter came and took the port */
    /* The local addresses at which the socket has been reached. Once full, it stands for all. */
    struct address served[SERVED_ADDRESSES_MAX];
    size_t served_count;
    struct provider_listener *adapter_listener;
    struct port_mapper *port_mapper;
    struct mapped_port mapped_port;
    bool is_wanted, has_socket, is_open;
    struct error problem;
    struct list_node node;
};

struct listeners {
    const struct runtime *runtime;
    struct disks *disks;
    const struct services *services;
    struct timer retry;
    struct adapter_changes changes;
    struct port_mapper port_mapper;
    struct list all;
};

static void note_served_address(struct listener *listener, int fd) {
    struct address local, remote;
    if (listener->served_count == SERVED_ADDRESSES_MAX || !socket_addresses(fd, &local, &remote))
        return;
    for (size_t index = 0; index < listener->served_count; index++)
        if (address_same_host(&listener->served[index], &local))
            return;
    listener->served[listener->served_count++] = local;
}

static void accepted(struct tcp_listener *tcp_listener, int fd) {
    struct listener *listener = container_of(tcp_listener, struct listener, tcp_listener);
    if (!(listener->endpoint.uses & TCP_USES))
        note_served_address(listener, fd);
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
                "%s or more; raise it (ulimit -l, LimitMEMLOCK), or " BUILTIN_CURE,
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

static bool check_adapter_is_usable(const struct listener *listener, struct error *error) {
    return check_adapter_is_allowed(listener, error) && check_locked_memory(error);
}

static struct rdma_options options_of(const struct listener *listener,
                                      const struct runtime *runtime) {
    struct rdma_options options = runtime->rdma;
    if (listener->endpoint.has_rdma_mode)
        options.mode = listener->endpoint.rdma_mode;
    return options;
}

static bool choose_providers(struct listener *listener, struct rdma_options options,
                             struct error *error) {
    const struct config_endpoint *endpoint = &listener->endpoint;
    struct rdma_choice choice = {0};
    if ((options.mode == RDMA_VERBS && !check_locked_memory(error)) ||
        !rdma_choose_local(&choice, &options, &endpoint->address, endpoint->uses & TCP_USES, error))
        return false;
    if (choice.builtin) {
        listener->builtin = choice;
        return true;
    }
    listener->adapter = choice;
    bool is_usable = check_adapter_is_usable(listener, error);
    if (!choice.wants_builtin_too)
        return is_usable;
    /* take_up_adapters tries the adapter again, and logs why it cannot be used. */
    if (!is_usable) {
        rdma_choice_release(&listener->adapter);
        listener->adapter = (struct rdma_choice){0};
    }
    options.mode = RDMA_BUILTIN;
    return rdma_choose_local(&listener->builtin, &options, &endpoint->address, true, error);
}

static void release_providers(struct listener *listener) {
    rdma_choice_release(&listener->adapter);
    rdma_choice_release(&listener->builtin);
    rdma_choice_release(&listener->former_adapter);
    listener->adapter = listener->builtin = (struct rdma_choice){0};
}

static const char *rdma_protocol_name(unsigned uses) {
    if (uses & USE_ISER)
        return "iSER";
    if (uses & USE_NVME_RDMA)
        return "NVMe/RDMA";
    return uses & USE_SRP ? "SRP" : "NFS/RDMA";
}

static bool serves_builtin(const struct listener *listener) {
    return listener->builtin.provider && !listener->adapter.takes_tcp_port;
}

static const char *builtin_description(const struct listener *listener) {
    return serves_builtin(listener) ? listener->builtin.description : "";
}

static void log_providers(const struct listener *listener) {
    const char *protocol = rdma_protocol_name(listener->endpoint.uses);
    bool has_both = listener->adapter.provider && serves_builtin(listener);
    log_info("%s on %s uses %s%s%s", protocol, address_text(&listener->endpoint.address).text,
             listener->adapter.description, has_both ? " and " : "", builtin_description(listener));
}

static void answer_port_queries(struct listener *listener, const struct address *address) {
    if (listener->port_mapper && !port_mapper_is_installed())
        port_mapper_add(listener->port_mapper, &listener->mapped_port, address);
}

static bool listen_on_providers(struct listener *listener, struct loop *loop, struct error *error) {
    if (serves_builtin(listener) && !open_socket(listener, loop, error))
        return false;
    if (serves_builtin(listener))
        answer_port_queries(listener, &listener->tcp_listener.address);
    struct provider *adapter = listener->adapter.provider;
    if (!adapter)
        return true;
    if (!listener->adapter_listener)
        listener->adapter_listener =
            adapter->listen(adapter, loop, &listener->endpoint.address, acceptor_admit_pair,
                            &listener->acceptor, error);
    if (listener->adapter_listener && listener->adapter.takes_tcp_port)
        answer_port_queries(listener, &listener->adapter_listener->address);
    return listener->adapter_listener != NULL;
}

/* Providers that have served before are kept even after a failure, for their connections' sake. */
static bool open_rdma(struct listener *listener, const struct runtime *runtime,
                      struct error *error) {
    bool had_providers = listener->adapter.provider || listener->builtin.provider;
    bool opened = had_providers || choose_providers(listener, options_of(listener, runtime), error);
    if (opened)
        opened = listen_on_providers(listener, runtime->control, error);
    if (opened) {
        log_providers(listener);
    } else if (!had_providers) {
        port_mapper_remove(&listener->mapped_port);
        release_providers(listener);
    }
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
    port_mapper_remove(&listener->mapped_port);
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

/* ---- Adapters that come late ---- */

/* Whether `auto` might choose better, were an adapter to come. Loopback belongs to none. */
static bool awaits_adapter(const struct listener *listener, const struct runtime *runtime) {
    const struct address *address = &listener->endpoint.address;
    if (!listener->is_wanted || !(listener->endpoint.uses & RDMA_USES) ||
        options_of(listener, runtime).mode != RDMA_AUTO || address_is_loopback(address))
        return false;
    return !listener->adapter.provider ||
           (address_is_wildcard(address) && serves_builtin(listener) &&
            !(listener->endpoint.uses & TCP_USES));
}

/* An iWARP adapter would take the port from the built-in iWARP, whose hosts could then come back
 * only through the adapter's addresses. An adapter that is listed may have none that works. */
static bool must_keep_socket(const struct listener *listener) {
    const struct address *address = &listener->endpoint.address;
    if (listener->endpoint.uses & TCP_USES || listener->served_count == SERVED_ADDRESSES_MAX)
        return true;
    if (address_is_wildcard(address) && !verbs_iwarp_has_address(address->any.sa_family))
        return true;
    for (size_t index = 0; index < listener->served_count; index++) {
        struct verbs_adapter adapter;
        if (address_is_loopback(&listener->served[index]) ||
            !verbs_find_local(&listener->served[index], &adapter, &(struct error){0}) ||
            !adapter.is_iwarp)
            return address_is_wildcard(address);
    }
    return false;
}

/* Takes over `choice`. After a failure the listener is as it was, or is waiting for a retry. */
static void take_up_adapter(struct listeners *listeners, struct listener *listener,
                            struct rdma_choice choice) {
    struct loop *loop = listeners->runtime->control;
    struct rdma_choice former = listener->adapter;
    struct error error;
    bool is_usable = check_adapter_is_usable(listener, &error);
    if (is_usable && choice.takes_tcp_port)
        close_listener(listener);
    listener->adapter = choice;
    listener->is_open = is_usable && listen_on_providers(listener, loop, &error);
    if (listener->is_open) {
        listener->former_adapter = former;
        /* Its reason for doing without an adapter no longer holds. */
        listener->builtin.description[listener->builtin.name_bytes] = '\0';
        log_providers(listener);
        return;
    }
    log_warning("%s cannot take up %s: %s", address_text(&listener->endpoint.address).text,
                choice.description, error.message);
    rdma_choice_release(&choice);
    listener->adapter = former;
    listener->is_open = listen_on_providers(listener, loop, &error);
    if (!listener->is_open)
        retry_later(listeners, listener, &error);
}

static void choose_again(struct listeners *listeners, struct listener *listener) {
    struct rdma_options options = options_of(listener, listeners->runtime);
    struct rdma_choice choice = {0};
    if (rdma_choose_local(&choice, &options, &listener->endpoint.address,
                          must_keep_socket(listener), &(struct error){0}) &&
        !choice.builtin && (!listener->adapter.provider || choice.takes_tcp_port))
        take_up_adapter(listeners, listener, choice);
    else
        rdma_choice_release(&choice);
}

/* The watch starts before the choice is made again, so that no change falls between them. */
static void take_up_adapters(struct adapter_changes *changes) {
    struct listeners *listeners = container_of(changes, struct listeners, changes);
    bool is_any_waiting = false;
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        if (!listener->is_open || !awaits_adapter(listener, listeners->runtime))
            continue;
        adapter_changes_start(changes, listeners->runtime->control);
        choose_again(listeners, listener);
        is_any_waiting |= awaits_adapter(listener, listeners->runtime);
    }
    if (!is_any_waiting)
        adapter_changes_stop(changes);
}

/* ---- Following the configuration ---- */

static void retry(struct timer *timer) {
    struct listeners *listeners = container_of(timer, struct listeners, retry);
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        struct error error;
        if (listener->is_open || !listener->is_wanted)
            continue;
        if (!open_listener(listener, listeners->runtime, &error)) {
            retry_later(listeners, listener, &error);
            continue;
        }
        log_info("now listening on %s", address_text(&listener->endpoint.address).text);
        take_up_adapters(&listeners->changes);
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
        listener->port_mapper = listeners->runtime->is_embedded ? NULL : &listeners->port_mapper;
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
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        if (listener->is_wanted)
            continue;
        close_listener(listener);
        listener->acceptor.has_catalog = false;
    }
    bool succeeded = open_wanted(listeners, error);
    take_up_adapters(&listeners->changes);
    return succeeded;
}

void listeners_note_catalog(struct listeners *listeners) {
    list_each (node, &listeners->all) {
        struct listener *listener = container_of(node, struct listener, node);
        listener->acceptor.has_catalog = listener->is_wanted;
    }
}

static const char *problem_of(const struct listener *listener) {
    if (!listener->is_open)
        return listener->problem.message;
    return provider_listener_lacks_adapter(listener->adapter_listener)
               ? "its RDMA adapter has gone, and is awaited"
               : NULL;
}

void listeners_each(const struct listeners *listeners,
                    void (*callback)(void *context, const struct listener_report *report),
                    void *context) {
    list_each (node, &listeners->all) {
        const struct listener *listener = container_of(node, struct listener, node);
        if (listener->is_wanted)
            callback(context, &(struct listener_report){&listener->endpoint, problem_of(listener),
                                                        listener->adapter.description,
                                                        builtin_description(listener)});
    }
}

struct listeners *listeners_create(const struct runtime *runtime, struct disks *disks,
                                   const struct services *services, struct error *error) {
    struct listeners *listeners = malloc(sizeof *listeners);
    if (!listeners) {
        fail_for_memory(error);
        return NULL;
    }
    *listeners = (struct listeners){.runtime = runtime,
                                    .disks = disks,
                                    .services = services,
                                    .retry.expired = retry,
                                    .changes.changed = take_up_adapters};
    list_init(&listeners->all);
    port_mapper_init(&listeners->port_mapper, runtime->control);
    return listeners;
}

void listeners_close(struct listeners *listeners) {
    timer_cancel(listeners->runtime->control, &listeners->retry);
    adapter_changes_stop(&listeners->changes);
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
