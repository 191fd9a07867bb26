#include "base/net/address.h"

#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

static bool is_v6(const struct address *address) {
    return address->any.sa_family == AF_INET6;
}

static const uint8_t *host_bytes(const struct address *address) {
    return is_v6(address) ? address->v6.sin6_addr.s6_addr : (const uint8_t *)&address->v4.sin_addr;
}

static unsigned host_bits(const struct address *address) {
    return is_v6(address) ? 128 : 32;
}

struct address address_from(const struct sockaddr *socket_address) {
    struct address address;
    memset(&address, 0, sizeof address);
    if (socket_address->sa_family != AF_INET6) {
        memcpy(&address.v4, socket_address, sizeof address.v4);
        return address;
    }
    struct sockaddr_in6 v6;
    memcpy(&v6, socket_address, sizeof v6);
    if (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
        address.v4.sin_family = AF_INET;
        address.v4.sin_port = v6.sin6_port;
        memcpy(&address.v4.sin_addr, v6.sin6_addr.s6_addr + 12, sizeof address.v4.sin_addr);
    } else {
        address.v6 = v6;
    }
    return address;
}

socklen_t address_bytes(const struct address *address) {
    return is_v6(address) ? sizeof address->v6 : sizeof address->v4;
}

uint16_t address_port(const struct address *address) {
    return ntohs(is_v6(address) ? address->v6.sin6_port : address->v4.sin_port);
}

void address_set_port(struct address *address, uint16_t port) {
    *(is_v6(address) ? &address->v6.sin6_port : &address->v4.sin_port) = htons(port);
}

/* Stricter than getaddrinfo, which reads "10.1" as 10.0.0.1 and "010.0.0.1" as octal. */
static bool parse_host(struct address *address, const char *text, size_t length) {
    char host[INET6_ADDRSTRLEN];
    if (length >= sizeof host)
        return false;
    memcpy(host, text, length);
    host[length] = '\0';
    struct address parsed;
    memset(&parsed, 0, sizeof parsed);
    parsed.any.sa_family = strchr(host, ':') ? AF_INET6 : AF_INET;
    void *field = is_v6(&parsed) ? (void *)&parsed.v6.sin6_addr : (void *)&parsed.v4.sin_addr;
    if (inet_pton(parsed.any.sa_family, host, field) != 1)
        return false;
    *address = address_from(&parsed.any);
    return true;
}

bool host_port_split(struct host_port *parts, const char *text) {
    *parts = (struct host_port){.host = text, .is_bracketed = *text == '['};
    if (parts->is_bracketed) {
        const char *bracket = strchr(++parts->host, ']');
        if (!bracket || (bracket[1] && bracket[1] != ':'))
            return false;
        parts->host_bytes = (size_t)(bracket - parts->host);
        parts->port = bracket[1] ? bracket + 2 : NULL;
        return true;
    }
    const char *colon = strchr(text, ':');
    bool has_port = colon && colon == strrchr(text, ':');
    parts->host_bytes = has_port ? (size_t)(colon - text) : strlen(text);
    parts->port = has_port ? colon + 1 : NULL;
    return true;
}

bool address_parse(struct address *address, const char *text, uint16_t default_port) {
    struct host_port parts;
    uint64_t port = default_port;
    if (!host_port_split(&parts, text) ||
        (parts.port && !parse_number(parts.port, UINT16_MAX, &port)) ||
        !parse_host(address, parts.host, parts.host_bytes))
        return false;
    address_set_port(address, (uint16_t)port);
    return true;
}

bool address_resolve(struct address *address, const char *host, uint16_t port,
                     struct error *error) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *results;
    int code = getaddrinfo(host, NULL, &hints, &results);
    if (code)
        return fail(error, EHOSTUNREACH, "cannot find the host %s: %s; check its name", host,
                    gai_strerror(code));
    /* IPv4 first: "localhost" often lists ::1 ahead of the 127.0.0.1 that servers listen on. */
    const struct addrinfo *chosen = results;
    for (const struct addrinfo *reply = results; reply; reply = reply->ai_next)
        if (reply->ai_family == AF_INET && chosen->ai_family != AF_INET)
            chosen = reply;
    if (chosen) {
        *address = address_from(chosen->ai_addr);
        address_set_port(address, port);
    }
    freeaddrinfo(results);
    return true;
}

bool address_is_wildcard(const struct address *address) {
    static const uint8_t zeros[16];
    return memcmp(host_bytes(address), zeros, host_bits(address) / 8) == 0;
}

bool address_is_loopback(const struct address *address) {
    return is_v6(address) ? IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr)
                          : host_bytes(address)[0] == IN_LOOPBACKNET;
}

bool address_same_host(const struct address *a, const struct address *b) {
    return is_v6(a) == is_v6(b) && memcmp(host_bytes(a), host_bytes(b), host_bits(a) / 8) == 0;
}

bool address_covers(const struct address *listening, const struct address *local) {
    return address_port(listening) == address_port(local) && is_v6(listening) == is_v6(local) &&
           (address_is_wildcard(listening) || address_same_host(listening, local));
}

struct address_text address_host_text(const struct address *address) {
    struct address_text result = {""};
    inet_ntop(is_v6(address) ? AF_INET6 : AF_INET, host_bytes(address), result.text,
              sizeof result.text);
    return result;
}

struct address_text address_text(const struct address *address) {
    struct address_text result;
    (void)snprintf(result.text, sizeof result.text, is_v6(address) ? "[%.45s]:%hu" : "%.45s:%hu",
                   address_host_text(address).text, address_port(address));
    return result;
}

bool network_parse(struct network *network, const char *text) {
    size_t host_length = strcspn(text, "/");
    if (!parse_host(&network->base, text, host_length))
        return false;
    uint64_t bits = host_bits(&network->base);
    if (text[host_length] && !parse_number(text + host_length + 1, bits, &bits))
        return false;
    network->prefix_bits = (unsigned)bits;
    return true;
}

bool network_contains(const struct network *network, const struct address *address) {
    const uint8_t *base = host_bytes(&network->base), *host = host_bytes(address);
    unsigned whole_bytes = network->prefix_bits / 8, more_bits = network->prefix_bits % 8;
    if (is_v6(&network->base) != is_v6(address) || memcmp(base, host, whole_bytes) != 0)
        return false;
    return !more_bits || (base[whole_bytes] ^ host[whole_bytes]) >> (8 - more_bits) == 0;
}
