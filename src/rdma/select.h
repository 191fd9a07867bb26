/* Turns --rdma, --rdma-profile and --mpa-crc, and an address, into a provider. */
#pragma once

#include "base/event/shard.h"
#include "rdma/provider/provider.h"

enum rdma_mode { RDMA_AUTO, RDMA_VERBS, RDMA_BUILTIN };

/* Zeroed, these are the defaults. */
struct rdma_options {
    enum rdma_mode mode;
    const struct strict_profile *profile;
    bool without_mpa_crc;
    bool is_privileged; /* the built-in iWARP dials from a port below 1024 when it may */
};

/* Each takes any letter case, and fails with EINVAL and a message that lists the choices. */
bool rdma_parse_mode(struct rdma_options *options, const char *text, struct error *error);
bool rdma_parse_profile(struct rdma_options *options, const char *text, struct error *error);
bool rdma_parse_mpa_crc(struct rdma_options *options, const char *text, struct error *error);

struct rdma_choice {
    struct provider *provider; /* inside the profile, if there is one */
    struct provider *builtin;  /* not NULL if that is what was chosen */
    /* `auto` chose RoCE or InfiniBand for a wildcard address. Those leave the TCP port free, so a
     * second choice, of RDMA_BUILTIN, can serve the networks that have no adapter. */
    bool wants_builtin_too;
    bool takes_tcp_port;   /* the adapter is iWARP */
    char description[208]; /* "adapter rxe0", "built-in iWARP (no adapter has 192.0.2.1)" */
    size_t name_bytes;     /* of the description, without the reason in brackets */
};

/* For a listener. An iWARP adapter takes the TCP port for itself, so it cannot be used if
 * `port_serves_tcp`: `auto` then chooses the built-in iWARP, and `verbs` fails with EADDRINUSE.
 * On a wildcard address, both use the other adapters if there are any. With no adapter, `verbs`
 * fails with ENODEV. This and rdma_choose_remote may block briefly. */
bool rdma_choose_local(struct rdma_choice *choice, const struct rdma_options *options,
                       const struct address *local, bool port_serves_tcp, struct error *error);

/* The adapter is the one that has the origin's source, or else the one on the route. */
bool rdma_choose_remote(struct rdma_choice *choice, const struct rdma_options *options,
                        const struct address *remote, const struct origin *origin,
                        struct error *error);

/* Once its pairs and listeners are gone. Harmless on a zeroed choice. */
void rdma_choice_release(struct rdma_choice *choice);

/* For the built-in iWARP on a shared port, in place of `listen`: see iwarp_adopt_socket. */
void rdma_adopt_socket(const struct rdma_choice *choice, struct shard *shard, int fd,
                       incoming_function *incoming, void *context);
