/* Sends raw RPC records to a service, and reads its replies. */
#include "support/rpc_rig.h"

#include <errno.h>
#include <unistd.h>

struct rpc_rig rpc_rig;

void rpc_rig_start(struct loop *loop, const struct rpc_service *service) {
    rpc_rig = (struct rpc_rig){.loop = loop, .service = service};
    shard_init(&rpc_rig.shard, 0, loop);
}

static void emptied(struct shard *shard) {
}

void rpc_rig_stop(void) {
    shard_close_peers(&rpc_rig.shard, "the test is over", emptied);
    turn_until(rpc_rig.loop, !rpc_rig.shard.peer_count);
}

int rpc_rig_connect(const char *client_address) {
    struct address local, remote;
    int fds[2];
    assert_true(address_parse(&local, "127.0.0.1", 2049));
    assert_true(address_parse(&remote, client_address, 700));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    rpc_serve_socket(rpc_rig.service, &rpc_rig.shard, fds[1], &local, &remote);
    return fds[0];
}

struct xdr_writer rpc_rig_begin(uint32_t program, uint32_t version, uint32_t procedure) {
    static uint8_t message[RPC_MESSAGE_BYTES_MAX];
    struct xdr_writer call = xdr_writer(message, sizeof message);
    put_words(&call, ++rpc_rig.xid, RPC_CALL, 2, program, version, procedure);
    put_words(&call, RPC_AUTH_SYS, 20, 0, 0, 0, 0, 0, RPC_AUTH_NONE, 0);
    return call;
}

void rpc_rig_write(int fd, const void *bytes, size_t length_bytes) {
    for (size_t done_bytes = 0; done_bytes < length_bytes; loop_turn(rpc_rig.loop, 0)) {
        ssize_t result =
            send(fd, (const uint8_t *)bytes + done_bytes, length_bytes - done_bytes, MSG_NOSIGNAL);
        assert_true(result > 0 || errno == EAGAIN);
        done_bytes += result > 0 ? result : 0;
    }
}

void rpc_rig_send(int fd, const struct xdr_writer *call) {
    uint8_t mark[4];
    put_be32(mark, RPC_LAST_FRAGMENT | xdr_written_bytes(call));
    rpc_rig_write(fd, mark, sizeof mark);
    rpc_rig_write(fd, call->start, xdr_written_bytes(call));
}

static void read_fully(int fd, uint8_t *bytes, size_t length_bytes) {
    for (ssize_t result; length_bytes; bytes += result, length_bytes -= result) {
        turn_until(rpc_rig.loop, (result = read(fd, bytes, length_bytes)) >= 0);
        assert_true(result > 0);
    }
}

enum rpc_status rpc_rig_receive(int fd, struct xdr_reader *results) {
    static uint8_t message[RPC_MESSAGE_BYTES_MAX + 64];
    read_fully(fd, message, 4);
    size_t length_bytes = get_be32(message) ^ RPC_LAST_FRAGMENT;
    assert_in_range(length_bytes, 12, sizeof message);
    read_fully(fd, message, length_bytes);
    *results = xdr_reader(message, length_bytes);
    uint32_t xid;
    enum rpc_status status = rpc_get_reply(results, &xid);
    assert_int_equal(xid, rpc_rig.xid);
    return status;
}

enum rpc_status rpc_rig_call(int fd, const struct xdr_writer *call, struct xdr_reader *results) {
    rpc_rig_send(fd, call);
    return rpc_rig_receive(fd, results);
}

void rpc_rig_expect_hang_up(int fd) {
    uint8_t byte;
    ssize_t result;
    turn_until(rpc_rig.loop, (result = read(fd, &byte, 1)) >= 0 || errno != EAGAIN);
    assert_true(result <= 0);
    close(fd);
}
