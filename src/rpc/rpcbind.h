/* rpcbind (RFC 1833), which tells version 3 clients where a program listens. */
#pragma once

#include "base/net/address.h"
#include "rpc/message.h"

/* A server that was started without a configuration file has none to apply. */
#define RPCBIND_REGISTER_CURE \
    "register again with 'penstock apply FILE', or by restarting the server"

enum { RPCBIND_PROGRAM = 100000, RPCBIND_PORT = 111 };

/* Version 2 knows only IPv4's ports, and the oldest servers know only version 2. */
enum { PORTMAP_VERSION = 2, RPCBIND_VERSION = 3, RPCBIND_GETADDR = 3 };

static inline uint32_t rpcbind_version_for(const struct address *server) {
    return server->any.sa_family == AF_INET ? PORTMAP_VERSION : RPCBIND_VERSION;
}

/* The arguments and the results of GETADDR, or in version 2 of GETPORT, which has the same number.
 * The port is 0 if the program has none on that transport. */
void rpcbind_put_getaddr(struct xdr_writer *call, const struct address *server, uint32_t program,
                         uint32_t version, bool is_udp);
uint16_t rpcbind_get_port(struct xdr_reader *results, const struct address *server);

struct rpcbind_entry {
    uint32_t program, version;
    struct address address;
    bool is_udp;
};

/* The rest is for this machine's rpcbind, and blocks for at most a second if that is silent. */

int rpcbind_connect(void); /* a descriptor, or -1 with errno */

/* These return 0, ETIMEDOUT if rpcbind did not answer, or EEXIST if another address has the entry.
 * Even with `replaces`, only root can displace another user's. Adding twice is harmless. */
int rpcbind_add(int fd, const struct rpcbind_entry *entry, bool replaces);
int rpcbind_remove(int fd, const struct rpcbind_entry *entry);
