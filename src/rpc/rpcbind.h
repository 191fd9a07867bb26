/* rpcbind (RFC 1833), which tells version 3 clients where a program listens. */
#pragma once

#include "rpc/server.h"

enum { RPCBIND_PROGRAM = 100000, RPCBIND_PORT = 111 };

/* Version 2 knows only IPv4's ports, and the oldest servers know only version 2. */
enum { PORTMAP_VERSION = 2, RPCBIND_VERSION = 3, RPCBIND_GETADDR = 3 };

static inline uint32_t rpcbind_version_for(const struct address *server) {
    return server->any.sa_family == AF_INET ? PORTMAP_VERSION : RPCBIND_VERSION;
}

/* The arguments and the results of GETADDR, or in version 2 of GETPORT, which has the same number.
 * The port is 0 if the program has none on TCP. */
void rpcbind_put_getaddr(struct xdr_writer *call, const struct address *server, uint32_t program,
                         uint32_t version);
uint16_t rpcbind_get_port(struct xdr_reader *results, const struct address *server);

/* Lists a TCP listener's programs with this machine's rpcbind, all or none, and blocks for at most
 * a second a call. Fails with ENOENT if none is running, and with EEXIST if another server has one
 * of the programs and `replaces` is false. */
bool rpcbind_register(const struct rpc_service *service, const struct address *listening,
                      bool replaces, struct error *error);
void rpcbind_unregister(const struct rpc_service *service, const struct address *listening);
