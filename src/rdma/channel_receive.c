/* Takes each receive buffer round its cycle: posted, completed, delivered, posted again. */
#include "rdma/channel_state.h"

static uint8_t *receive_buffer(const struct channel *channel, uint64_t id) {
    return channel->messages + (id & ~RECEIVE_ID_FLAG) * channel->receive_stride_bytes;
}

static void queue_repost(struct channel *channel, uint64_t id) {
    channel->reposts[channel->repost_count++] = (struct receive_request){
        .id = id,
        .local = receive_buffer(channel, id),
        .length_bytes = channel->demand.receive_bytes,
        .local_key = channel->messages_region->local_key,
    };
}

void channel_post_receives(struct channel *channel) {
    if (channel->repost_count)
        channel->pair->operations->post_receives(channel->pair, channel->reposts,
                                                 channel->repost_count);
    channel->repost_count = 0;
}

void channel_prime_receives(struct channel *channel) {
    for (uint32_t i = 0; i < channel->receive_count; i++)
        queue_repost(channel, RECEIVE_ID_FLAG | i);
    channel_post_receives(channel);
}

static uint32_t undelivered_index(const struct channel *channel, uint32_t place) {
    uint32_t index = channel->first_undelivered + place;
    return index < channel->receive_count ? index : index - channel->receive_count;
}

void channel_note_receive(struct channel *channel, const struct completion *completion) {
    channel->undelivered[undelivered_index(channel, channel->undelivered_count++)] = *completion;
    channel->most_receives =
        max32(channel->most_receives, channel->undelivered_count + channel->repost_count);
}

static bool deliver(struct channel *channel, const uint8_t *bytes,
                    const struct completion *completion) {
    struct channel_message message = {
        .bytes = bytes,
        .length_bytes = completion->length_bytes,
        .invalidated = completion->invalidated,
        .invalidated_key = completion->invalidated_key,
    };
    return channel->state == CHANNEL_OPEN && !channel->finishing &&
           channel->handler->received(channel->owner, &message);
}

bool channel_receive_in_place(void *owner, const uint8_t *bytes,
                              const struct completion *completion) {
    struct channel *channel = owner;
    channel_advance_soon(channel);
    return !channel->undelivered_count && deliver(channel, bytes, completion);
}

void channel_deliver_receives(struct channel *channel) {
    while (channel->undelivered_count) {
        const struct completion *completion = &channel->undelivered[channel->first_undelivered];
        if (!deliver(channel, receive_buffer(channel, completion->id), completion))
            return;
        queue_repost(channel, completion->id);
        channel->first_undelivered = undelivered_index(channel, 1);
        channel->undelivered_count--;
    }
}

void channel_resume(struct channel *channel) {
    if (channel->undelivered_count)
        channel_advance_soon(channel);
}
