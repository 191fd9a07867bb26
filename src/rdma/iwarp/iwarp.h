/* The built-in iWARP: MPA, DDP and RDMAP (RFC 5044, 6581, 5041, 5040) on a TCP socket. */
#pragma once

#include "base/event/shard.h"
#include "rdma/provider/provider.h"

/* How long a peer has to send its MPA request, or its reply to ours. */
#define IWARP_HANDSHAKE_NS (10 * SECOND_NS)

/* The CRC is used when either end asks for it. Never NULL. */
struct provider *iwarp_provider(bool asks_for_crc);

/* The same, but it dials from a port below 1024 when it may. */
struct provider *iwarp_privileged_provider(bool asks_for_crc);

/* Whether a connection that starts with these bytes speaks MPA. One byte tells it from iSCSI. */
bool iwarp_is_mpa(const uint8_t *first_bytes, size_t length_bytes);

/* Takes an accepted socket, from which nothing has been read, and waits for its MPA request as one
 * of the shard's peers. `incoming` follows on this shard, never from inside this call, unless the
 * request is bad or late or the shard closes its peers first. With `wrapper`, a strict provider,
 * the pair is wrapped in it. */
void iwarp_adopt_socket(struct provider *provider, struct provider *wrapper, struct shard *shard,
                        int fd, incoming_function *incoming, void *context);
