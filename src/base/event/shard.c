#include "base/event/shard.h"

void shard_init(struct shard *shard, unsigned index, struct loop *loop) {
    *shard = (struct shard){.index = index, .loop = loop};
    list_init(&shard->peers);
}

static void report_if_emptied(struct shard *shard) {
    void (*emptied)(struct shard *) = shard->emptied;
    if (emptied && !shard->peer_count) {
        shard->emptied = NULL;
        emptied(shard);
    }
}

void shard_add_peer(struct shard *shard, struct peer *peer) {
    list_append(&shard->peers, &peer->node);
    shard->peer_count++;
}

void shard_remove_peer(struct shard *shard, struct peer *peer) {
    list_remove(&peer->node);
    shard->peer_count--;
    report_if_emptied(shard);
}

void shard_close_peers(struct shard *shard, const char *reason, void (*emptied)(struct shard *)) {
    list_each (node, &shard->peers) {
        struct peer *peer = container_of(node, struct peer, node);
        peer->close(peer, reason);
    }
    shard->emptied = emptied;
    report_if_emptied(shard);
}
