/* Accepts an incoming channel.
 *
 * An adapter can take milliseconds to make queues and to register memory. When a thousand hosts
 * reconnect, that would stall the I/O of those that are connected, so it is done on a worker. The
 * pair belongs to the worker meanwhile, and a channel that is closed waits for it. */
#include "rdma/channel_state.h"

#include <string.h>

/* Under a small locked-memory limit a registration may have to be tried again with fewer credits,
 * and the protocol must know them before it accepts. Such a limit holds few connections anyway. */
#define AMPLE_LOCKED_BYTES (64 * MIB) /* as one connection's quota */

bool channel_can_prepare_later(const struct channel *channel) {
    const struct memory_account *account = channel->demand.account;
    return account && account->shard->setup_queue && channel->pair->operations->attach &&
           channel->pair->limits.locked_bytes >= AMPLE_LOCKED_BYTES;
}

static void accept_pair(struct channel *channel, const void *private_data, size_t private_bytes) {
    struct queue_pair *pair = channel->pair;
    /* No protocol reads from a server, but an iWARP peer may open with an empty READ. */
    struct connection_offer offer = {private_data, private_bytes,
                                     .reads_out = channel->ledger.reads_max,
                                     .reads_in = min32(pair->limits.reads_in, 1)};
    pair->operations->accept(pair, &offer);
}

static void prepare(struct job *job) {
    struct channel *channel = container_of(job, struct channel, preparation.job);
    struct channel_preparation *preparation = &channel->preparation;
    preparation->is_accepted =
        !preparation->is_abandoned && channel_open_queues(channel, &preparation->error);
    if (preparation->is_accepted)
        accept_pair(channel, preparation->private_data, preparation->private_bytes);
    else
        channel->pair->operations->reject(channel->pair, channel->demand.rejection,
                                          channel->demand.rejection_bytes);
}

static void prepared(struct job *job) {
    struct channel *channel = container_of(job, struct channel, preparation.job);
    struct channel_preparation *preparation = &channel->preparation;
    struct queue_pair *pair = channel->pair;
    preparation->is_due = false;
    if (channel->state == CHANNEL_CONNECTING &&
        !(preparation->is_accepted &&
          pair->operations->attach(pair, channel->loop, &preparation->error)))
        channel_close(channel, preparation->error.code, preparation->error.message);
    channel_advance_soon(channel);
}

void channel_accept(struct channel *channel, const void *private_data, size_t private_bytes) {
    struct queue_pair *pair = channel->pair;
    struct channel_preparation *preparation = &channel->preparation;
    channel->ledger.reads_max =
        min32(min32(pair->limits.reads_out, pair->peer_reads_in), CHANNEL_READS_MAX);
    if (!preparation->is_due) {
        accept_pair(channel, private_data, private_bytes);
        return;
    }
    preparation->private_bytes = private_bytes;
    if (private_bytes)
        memcpy(preparation->private_data, private_data, private_bytes);
    preparation->job = (struct job){.run = prepare, .done = prepared};
    job_submit(channel->demand.account->shard->setup_queue, channel->loop, &preparation->job);
}

void channel_refuse(struct queue_pair *pair, const void *private_data, size_t private_bytes) {
    pair->operations->reject(pair, private_data, private_bytes);
    pair->operations->destroy(pair);
}
