#include "server/generation/urls.h"

#include "base/text.h"

#include <inttypes.h>
#include <net/if.h>
#include <stdio.h>

static bool is_near_client(const struct export_description *export, const struct address *address) {
    for (size_t index = 0; export && index < export->client_count; index++) {
        const struct export_client *client = &export->clients[index];
        if (!client->is_anyone && !client->host && network_contains(&client->from, address))
            return true;
    }
    return false;
}

struct address reachable_address(struct address address, const struct ifaddrs *interfaces,
                                 const struct export_description *export) {
    if (!address_is_wildcard(&address))
        return address;
    uint16_t port = address_port(&address);
    address_parse(&address, address.any.sa_family == AF_INET ? "127.0.0.1" : "::1", port);
    unsigned best_score = 0;
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
        if (!each->ifa_addr || each->ifa_addr->sa_family != address.any.sa_family ||
            !(each->ifa_flags & IFF_UP))
            continue;
        struct address own = address_from(each->ifa_addr);
        if (own.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&own.v6.sin6_addr))
            continue;
        unsigned score = 1U + !address_is_loopback(&own) + 2U * is_near_client(export, &own);
        if (score > best_score) {
            best_score = score;
            address = own;
        }
    }
    address_set_port(&address, port);
    return address;
}

static bool has_client_in_family(const struct export_description *export, int family) {
    for (size_t index = 0; index < export->client_count; index++) {
        const struct export_client *client = &export->clients[index];
        if (client->is_anyone || client->host || client->from.base.any.sa_family == family)
            return true;
    }
    return false;
}

/* An export is served on both wildcards by default, and one of them often leads to no client. */
void export_each_address(const struct config *config, const struct export_description *export,
                         const struct ifaddrs *interfaces, export_address_visitor *visit,
                         void *context) {
    bool has_visited = false;
    for (size_t index = 0; index < export->listen_count; index++) {
        const struct address *listening = &export->listen[index];
        struct address address = reachable_address(*listening, interfaces, export);
        bool is_useless =
            address_is_wildcard(listening) &&
            (!has_client_in_family(export, address.any.sa_family) ||
             (has_visited && address_is_loopback(&address) && !is_near_client(export, &address)));
        if (is_useless && (has_visited || index + 1 < export->listen_count))
            continue;
        visit(context, config, &address, export);
        has_visited = true;
    }
}

struct url_text disk_url(unsigned protocol, const struct address *address,
                         const struct catalog_target *target, unsigned number) {
    static const struct choice schemes[] = {
        {"iscsi", PROTOCOL_ISCSI},         {"iser", PROTOCOL_ISER},         {"srp", PROTOCOL_SRP},
        {"nvme+rdma", PROTOCOL_NVME_RDMA}, {"nvme+tcp", PROTOCOL_NVME_TCP}, {NULL, 0}};
    char name[3 * NAME_BYTES_MAX];
    if (protocol == PROTOCOL_SRP)
        (void)snprintf(name, sizeof name, "%016" PRIx64, target->guid);
    else
        text_percent_encode(name, sizeof name, target->name, ":");
    struct url_text url;
    (void)snprintf(url.text, sizeof url.text, "%s://%s/%s/%u", choice_word(schemes, protocol),
                   address_text(address).text, name, number);
    return url;
}

struct url_text export_url(struct address address, uint16_t port, const char *name,
                           const char *transport) {
    char encoded[3 * EXPORT_PATH_BYTES_MAX];
    text_percent_encode(encoded, sizeof encoded, name, "/");
    address_set_port(&address, port);
    struct url_text url;
    (void)snprintf(url.text, sizeof url.text, "nfs://%s%s?proto=%s", address_text(&address).text,
                   encoded, transport);
    return url;
}
