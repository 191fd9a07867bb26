/* Listens on the RoCE and InfiniBand adapters of a wildcard address whose TCP port is in use.
 *
 * RDMA/CM gives a wildcard listener to every adapter, and an iWARP adapter needs the TCP port for
 * it. If one comes while the port is taken, Linux drops that adapter from RDMA/CM for the whole
 * machine. So each address gets its own listener, even while there is no iWARP adapter. */
#include "base/log.h"
#include "rdma/verbs/changes.h"
#include "rdma/verbs/pair.h"

#include <ifaddrs.h>
#include <stdlib.h>
#include <string.h>

#define UPDATE_RETRY_NS SECOND_NS

struct group_member {
    struct provider_listener *listener;
    struct verbs_adapter adapter;
    bool is_wanted;
    struct list_node node;
};

struct listener_group {
    struct provider_listener listener;
    struct loop *loop;
    incoming_function *incoming;
    void *context;
    struct list members;
    struct adapter_changes changes;
    struct timer retry;
    int failure_code; /* of the last update, so that a lasting failure is logged once */
    bool has_named_iwarp;
    bool has_started; /* its owner names the adapters that are there at the start */
};

static void close_member(struct group_member *member) {
    member->listener->close(member->listener);
    list_remove(&member->node);
    free(member);
}

/* Two links may have the same link-local address. */
static bool is_same_address(const struct address *a, const struct address *b) {
    return address_same_host(a, b) &&
           (a->any.sa_family != AF_INET6 || a->v6.sin6_scope_id == b->v6.sin6_scope_id);
}

static struct group_member *find_member(struct listener_group *group,
                                        const struct address *address) {
    list_each (node, &group->members) {
        struct group_member *member = container_of(node, struct group_member, node);
        if (is_same_address(&member->listener->address, address))
            return member;
    }
    return NULL;
}

static bool uses_adapter(struct listener_group *group, const struct verbs_adapter *adapter) {
    list_each (node, &group->members)
        if (strcmp(container_of(node, struct group_member, node)->adapter.name, adapter->name) == 0)
            return true;
    return false;
}

static bool add_member(struct listener_group *group, struct address address,
                       const struct verbs_adapter *adapter, struct error *error) {
    struct provider *verbs = verbs_provider();
    struct group_member *member = calloc(1, sizeof *member);
    if (!member)
        return fail(error, ENOMEM, "no memory for a listener");
    address_set_port(&address, address_port(&group->listener.address));
    member->listener =
        verbs->listen(verbs, group->loop, &address, group->incoming, group->context, error);
    if (!member->listener) {
        free(member);
        return false;
    }
    address_set_port(&group->listener.address, address_port(&member->listener->address));
    if (group->has_started && !uses_adapter(group, adapter))
        log_info("%s now listens on adapter %s", address_text(&group->listener.address).text,
                 adapter->name);
    member->adapter = *adapter;
    member->is_wanted = true;
    list_append(&group->members, &member->node);
    return true;
}

/* A listener stays unless its address is known to be on another adapter now. One whose adapter has
 * gone waits for it by itself. */
static bool follow_address(struct listener_group *group, const struct address *address,
                           struct error *error) {
    struct group_member *member = find_member(group, address);
    struct verbs_adapter adapter;
    struct error why;
    bool has_owner = verbs_find_owner(address, &adapter, &why);
    bool stays = member && (!has_owner || strcmp(member->adapter.name, adapter.name) == 0);
    if (stays)
        member->is_wanted = true;
    else if (member)
        close_member(member);
    if (!has_owner)
        return why.code == ENODEV || fail(error, why.code, "%s", why.message);
    return stays || adapter.is_iwarp || add_member(group, *address, &adapter, error);
}

/* It goes on past a failure, so that one address cannot keep the others from being served. */
static bool listen_on_each_address(struct listener_group *group, struct error *error) {
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return fail_errno(error, "cannot list this machine's addresses");
    list_each (node, &group->members)
        container_of(node, struct group_member, node)->is_wanted = false;
    bool succeeded = true;
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
        if (!each->ifa_addr || each->ifa_addr->sa_family != group->listener.address.any.sa_family)
            continue;
        struct address address = address_from(each->ifa_addr);
        if (!address_is_loopback(&address) && !follow_address(group, &address, error))
            succeeded = false;
    }
    freeifaddrs(interfaces);
    list_each (node, &group->members)
        if (!container_of(node, struct group_member, node)->is_wanted)
            close_member(container_of(node, struct group_member, node));
    return succeeded;
}

static void name_iwarp_adapter(struct listener_group *group, const struct verbs_surveyed *iwarp) {
    struct address_text text = address_text(&group->listener.address);
    if (iwarp->has_active_port)
        log_warning(
            "%s leaves out the iWARP %s, which cannot share a port with TCP; " OWN_PORT_CURE,
            text.text, verbs_names_text(&iwarp->names).text);
    else
        log_info("%s leaves out the iWARP %s, which %s no active port", text.text,
                 verbs_names_text(&iwarp->names).text, iwarp->names.count > 1 ? "have" : "has");
    group->has_named_iwarp = true;
}

/* The survey also lets librdmacm close the adapters that have gone. */
static bool update(struct listener_group *group, struct error *error) {
    struct verbs_survey survey;
    if (verbs_survey(&survey, error) && survey.iwarp.is_present && !group->has_named_iwarp)
        name_iwarp_adapter(group, &survey.iwarp);
    return listen_on_each_address(group, error);
}

static void update_or_retry(struct listener_group *group) {
    struct error error;
    timer_cancel(group->loop, &group->retry);
    if (update(group, &error)) {
        if (group->failure_code)
            log_info("%s now listens on each address of its adapters",
                     address_text(&group->listener.address).text);
        group->failure_code = 0;
        return;
    }
    if (error.code != group->failure_code)
        log_warning("the adapters of %s will be retried: %s",
                    address_text(&group->listener.address).text, error.message);
    group->failure_code = error.code;
    timer_start(group->loop, &group->retry, UPDATE_RETRY_NS);
}

static void follow_change(struct adapter_changes *changes) {
    update_or_retry(container_of(changes, struct listener_group, changes));
}

static void retry(struct timer *timer) {
    update_or_retry(container_of(timer, struct listener_group, retry));
}

static void close_group(struct provider_listener *base) {
    struct listener_group *group = container_of(base, struct listener_group, listener);
    adapter_changes_stop(&group->changes);
    timer_cancel(group->loop, &group->retry);
    list_each (node, &group->members)
        close_member(container_of(node, struct group_member, node));
    free(group);
}

struct group_provider {
    struct provider provider;
    bool is_optional;
};

static struct provider_listener *listen_on(struct provider *provider, struct loop *loop,
                                           const struct address *address,
                                           incoming_function *incoming, void *context,
                                           struct error *error) {
    struct listener_group *group = malloc(sizeof *group);
    if (!group) {
        fail(error, ENOMEM, "no memory for a listener");
        return NULL;
    }
    *group = (struct listener_group){.listener = {.close = close_group, .address = *address},
                                     .loop = loop,
                                     .incoming = incoming,
                                     .context = context,
                                     .changes.changed = follow_change,
                                     .retry.expired = retry};
    list_init(&group->members);
    adapter_changes_start(&group->changes, loop);
    bool is_optional = container_of(provider, struct group_provider, provider)->is_optional;
    if (is_optional)
        update_or_retry(group);
    group->has_started = is_optional || update(group, error);
    if (group->has_started)
        return &group->listener;
    close_group(&group->listener);
    return NULL;
}

static void destroy_nothing(UNUSED struct provider *provider) {
}

struct provider *verbs_provider_beside_tcp(bool is_optional) {
    static struct group_provider providers[] = {
        {{.name = "verbs", .listen = listen_on, .destroy = destroy_nothing}, false},
        {{.name = "verbs", .listen = listen_on, .destroy = destroy_nothing}, true},
    };
    return &providers[is_optional].provider;
}
