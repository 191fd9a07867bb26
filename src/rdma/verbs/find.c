/* Finds this machine's adapters, and the one that has an address. */
#include "base/text.h"
#include "rdma/verbs/pair.h"

#include <endian.h>
#include <ifaddrs.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* ---- Describing ---- */

static const char *link_name(const struct ibv_context *context, const struct ibv_port_attr *port) {
    if (verbs_is_iwarp(context))
        return "iWARP";
    return port->link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

/* Both are flags. The speeds are those of one lane, from SDR to NDR. */
static unsigned rate_megabits(const struct ibv_port_attr *port) {
    static const unsigned lanes[] = {1, 4, 8, 12, 2};
    static const unsigned speeds[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    size_t width = (size_t)ffs(port->active_width) - 1, speed = (size_t)ffs(port->active_speed) - 1;
    return width < array_length(lanes) && speed < array_length(speeds)
               ? lanes[width] * speeds[speed]
               : 0;
}

static void describe_ports(struct ibv_context *context, unsigned port_count,
                           struct verbs_adapter_info *info) {
    for (unsigned number = 1; number <= port_count; number++) {
        struct ibv_port_attr port;
        if (ibv_query_port(context, (uint8_t)number, &port) != 0)
            continue;
        info->has_active_port |= port.state == IBV_PORT_ACTIVE;
        if (info->port_count < VERBS_PORTS_MAX)
            info->ports[info->port_count++] = (struct verbs_port_info){
                .number = number,
                .is_active = port.state == IBV_PORT_ACTIVE,
                .link = link_name(context, &port),
                .mtu_bytes = 128U << port.active_mtu,
                .rate_megabits = rate_megabits(&port),
            };
    }
}

/* A soft device has no hardware beneath it, so it is known by its vendor. */
static void name_driver(const struct ibv_device *device, struct verbs_adapter_info *info) {
    char link[PATH_MAX], target[PATH_MAX] = "";
    const char *name = "unknown";
    (void)snprintf(link, sizeof link, "%s/device/driver", device->ibdev_path);
    if (info->vendor_id == VENDOR_RXE)
        name = "rxe";
    else if (info->vendor_id == VENDOR_SIW)
        name = "siw";
    else if (readlink(link, target, sizeof target - 1) > 0)
        name = basename(target);
    text_copy(info->driver, sizeof info->driver, name);
}

static void describe_adapter(struct ibv_context *context, struct verbs_adapter_info *info) {
    struct ibv_device_attr attributes;
    info->code = ibv_query_device(context, &attributes);
    if (info->code)
        return;
    info->limits = verbs_limits_of(context, &attributes);
    info->vendor_id = attributes.vendor_id;
    info->part_id = attributes.vendor_part_id;
    info->node_guid = be64toh(attributes.node_guid);
    info->numa_node = verbs_numa_place(context->device).node;
    (void)snprintf(info->firmware, sizeof info->firmware, "%.*s", (int)sizeof attributes.fw_ver,
                   attributes.fw_ver);
    name_driver(context->device, info);
    describe_ports(context, attributes.phys_port_cnt, info);
}

void verbs_for_each_adapter(void (*callback)(void *context,
                                             const struct verbs_adapter_info *adapter),
                            void *context) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices)
        return;
    for (struct ibv_device **device = devices; *device; device++) {
        struct ibv_context *opened = ibv_open_device(*device);
        struct verbs_adapter_info info = {.name = ibv_get_device_name(*device), .code = errno};
        if (opened) {
            describe_adapter(opened, &info);
            ibv_close_device(opened);
        }
        callback(context, &info);
    }
    ibv_free_device_list(devices);
}

/* ---- Finding ---- */

static void name_adapter(struct verbs_adapter *adapter, const struct ibv_context *context) {
    text_copy(adapter->name, sizeof adapter->name, ibv_get_device_name(context->device));
    adapter->is_iwarp = verbs_is_iwarp(context);
}

static void add_name(struct verbs_names *names, struct ibv_context *context) {
    const char *name = ibv_get_device_name(context->device);
    size_t used_bytes = strlen(names->text);
    if (used_bytes + sizeof ", " + strlen(name) <= sizeof names->text)
        (void)snprintf(names->text + used_bytes, sizeof names->text - used_bytes, "%s%s",
                       used_bytes ? ", " : "", name);
    else
        names->unnamed_count++;
    names->count++;
}

struct verbs_names_text verbs_names_text(const struct verbs_names *names) {
    struct verbs_names_text result;
    if (names->unnamed_count)
        (void)snprintf(result.text, sizeof result.text, "adapters %s and %u more", names->text,
                       names->unnamed_count);
    else
        (void)snprintf(result.text, sizeof result.text, "adapter%s %s", names->count > 1 ? "s" : "",
                       names->text);
    return result;
}

static void add_to_survey(struct verbs_survey *survey, struct ibv_context *context) {
    struct ibv_device_attr attributes;
    struct verbs_adapter_info info = {0};
    if (ibv_query_device(context, &attributes) != 0)
        return;
    describe_ports(context, attributes.phys_port_cnt, &info);
    struct verbs_surveyed *kind = verbs_is_iwarp(context) ? &survey->iwarp : &survey->other;
    if (!attributes.node_guid)
        kind = &survey->without_guid;
    else
        add_name(&survey->usable, context);
    add_name(&kind->names, context);
    if (!kind->is_present || (info.has_active_port && !kind->has_active_port)) {
        kind->is_present = true;
        kind->has_active_port = info.has_active_port;
        name_adapter(&kind->adapter, context);
    }
}

static void list_adapters(struct verbs_survey *survey) {
    int count = 0;
    struct ibv_context **contexts = rdma_get_devices(&count);
    *survey = (struct verbs_survey){0};
    for (int i = 0; i < count; i++)
        add_to_survey(survey, contexts[i]);
    if (contexts)
        rdma_free_devices(contexts);
}

bool verbs_fail_for_zero_guid(struct error *error) {
    struct verbs_survey survey;
    list_adapters(&survey);
    if (!survey.without_guid.is_present)
        return fail(error, ENODEV, "the adapter was removed");
    return fail(error, ENODEV, "adapter %s " VERBS_ZERO_GUID_TEXT,
                survey.without_guid.adapter.name);
}

/* Whether a call's failure leaves it open which adapter has an address. */
static bool is_transient(int code) {
    return code == EMFILE || code == ENFILE || code == ENOMEM || code == ENOBUFS || code == EIO;
}

static bool create_id(struct rdma_cm_id **id, struct error *error) {
    if (rdma_create_id(NULL, id, NULL, RDMA_PS_TCP) == 0)
        return true;
    return is_transient(errno)
               ? fail_errno(error, "cannot open RDMA/CM")
               : fail(error, ENODEV, "RDMA/CM is not available (is rdma_ucm loaded?)");
}

bool verbs_survey(struct verbs_survey *survey, struct error *error) {
    struct rdma_cm_id *id;
    list_adapters(survey);
    if (!survey->iwarp.is_present && !survey->other.is_present)
        return survey->without_guid.is_present ? verbs_fail_for_zero_guid(error)
                                               : fail(error, ENODEV, "there is no RDMA adapter");
    if (!create_id(&id, error))
        return false;
    rdma_destroy_id(id);
    return true;
}

/* For an adapter whose node GUID is 0, librdmacm binds the id but gives it no context. The name is
 * then empty. */
static bool try_binding(const struct address *local, struct verbs_adapter *adapter,
                        struct error *error) {
    struct address host = *local;
    struct rdma_cm_id *id;
    address_set_port(&host, 0);
    *adapter = (struct verbs_adapter){0};
    if (!create_id(&id, error))
        return false;
    bool is_bound = rdma_bind_addr(id, &host.any) == 0;
    if (is_bound && id->verbs)
        name_adapter(adapter, id->verbs);
    else if (!is_bound && is_transient(errno))
        fail_errno(error, "cannot find the adapter of %s", address_host_text(local).text);
    else if (!is_bound)
        fail(error, ENODEV, "no adapter has %s", address_host_text(local).text);
    rdma_destroy_id(id);
    return is_bound;
}

bool verbs_find_owner(const struct address *local, struct verbs_adapter *adapter,
                      struct error *error) {
    return try_binding(local, adapter, error) &&
           (adapter->name[0] || verbs_fail_for_zero_guid(error));
}

bool verbs_iwarp_has_address(sa_family_t family) {
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return false;
    bool found = false;
    for (const struct ifaddrs *each = interfaces; each && !found; each = each->ifa_next) {
        if (!each->ifa_addr || each->ifa_addr->sa_family != family)
            continue;
        struct address address = address_from(each->ifa_addr);
        struct verbs_adapter adapter;
        found = !address_is_loopback(&address) &&
                try_binding(&address, &adapter, &(struct error){0}) && adapter.is_iwarp;
    }
    freeifaddrs(interfaces);
    return found;
}

bool verbs_find_local(const struct address *local, struct verbs_adapter *adapter,
                      struct error *error) {
    struct verbs_survey survey;
    if (!verbs_survey(&survey, error))
        return false;
    if (!address_is_wildcard(local) && !address_is_loopback(local))
        return verbs_find_owner(local, adapter, error);
    *adapter = survey.iwarp.is_present ? survey.iwarp.adapter : survey.other.adapter;
    return true;
}

/* Connecting a datagram socket sends nothing, and tells which source the route has. */
static bool find_source(const struct address *remote, struct address *source, struct error *error) {
    *source = (struct address){.v6 = {0}};
    int fd = socket(remote->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool has_route = fd >= 0 && connect(fd, &remote->any, address_bytes(remote)) == 0 &&
                     getsockname(fd, &source->any, &(socklen_t){sizeof *source}) == 0;
    if (!has_route)
        fail_errno(error, "cannot reach %s", address_host_text(remote).text);
    if (fd >= 0)
        close(fd);
    return has_route;
}

bool verbs_find_remote(const struct address *remote, struct verbs_adapter *adapter,
                       struct error *error) {
    struct address source;
    return find_source(remote, &source, error) && verbs_find_local(&source, adapter, error);
}

/* ---- Dialling beside an adapter whose node GUID is 0 ---- */

/* With no route or no adapter, resolving fails by itself. Linux picks any adapter for loopback. */
static bool avoids_zero_guid(const struct address *remote, const struct address *wanted_source,
                             struct error *error) {
    struct address source;
    struct verbs_adapter adapter;
    if (wanted_source && !address_is_wildcard(wanted_source))
        source = *wanted_source;
    else if (!find_source(remote, &source, error))
        return !is_transient(error->code);
    if (address_is_loopback(&source))
        return verbs_fail_for_zero_guid(error);
    if (!try_binding(&source, &adapter, error))
        return !is_transient(error->code);
    return adapter.name[0] || verbs_fail_for_zero_guid(error);
}

bool verbs_check_route(const struct address *remote, const struct address *source,
                       struct error *error) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices)
        return fail_errno(error, "cannot list the RDMA adapters");
    bool has_zero_guid = false;
    for (struct ibv_device **device = devices; *device; device++)
        has_zero_guid |= ibv_get_device_guid(*device) == 0;
    ibv_free_device_list(devices);
    return !has_zero_guid || avoids_zero_guid(remote, source, error);
}
