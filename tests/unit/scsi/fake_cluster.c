#include "unit/scsi/fake_cluster.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static struct fake_gateway *gateway_of(struct cluster *cluster) {
    return container_of(cluster, struct fake_gateway, cluster);
}

static void copy_record(struct cluster_record *to, const struct cluster_record *from) {
    *to = *from;
    to->bytes = malloc(from->length_bytes + 1);
    if (from->length_bytes)
        memcpy(to->bytes, from->bytes, from->length_bytes);
}

static int load(struct cluster *cluster, struct cluster_record *record) {
    struct fake_cluster *all = gateway_of(cluster)->all;
    if (gateway_of(cluster)->is_fenced)
        return ESHUTDOWN;
    pthread_mutex_lock(&all->record_lock);
    copy_record(record, &all->record);
    pthread_mutex_unlock(&all->record_lock);
    return 0;
}

static int swap(struct cluster *cluster, const struct cluster_record *record) {
    struct fake_cluster *all = gateway_of(cluster)->all;
    pthread_mutex_lock(&all->record_lock);
    bool is_latest = record->generation == all->record.generation;
    if (is_latest) {
        free(all->record.bytes);
        copy_record(&all->record, record);
        all->record.generation++;
    }
    pthread_mutex_unlock(&all->record_lock);
    return is_latest ? 0 : ESTALE;
}

static int announce(struct cluster *cluster, const uint8_t *bytes, size_t length_bytes) {
    struct fake_gateway *own = gateway_of(cluster);
    if (own->is_mute)
        return ETIMEDOUT;
    for (size_t number = 0; number < own->all->count; number++) {
        struct fake_gateway *other = &own->all->gateways[number];
        if (other == own)
            continue;
        pthread_mutex_lock(&other->listener_lock);
        if (other->listener && !other->is_fenced)
            other->listener->notified(other->context, bytes, length_bytes);
        pthread_mutex_unlock(&other->listener_lock);
    }
    return 0;
}

static void set_listener(struct cluster *cluster, const struct cluster_listener *listener,
                         void *context) {
    struct fake_gateway *gateway = gateway_of(cluster);
    pthread_mutex_lock(&gateway->listener_lock);
    gateway->listener = listener;
    gateway->context = context;
    pthread_mutex_unlock(&gateway->listener_lock);
}

static bool holds_lease(struct cluster *cluster) {
    return !gateway_of(cluster)->is_fenced;
}

static size_t list_gateways(struct cluster *cluster, struct cluster_gateway *list) {
    const struct fake_cluster *all = gateway_of(cluster)->all;
    for (size_t i = 0; i < all->count; i++)
        list[i] = (struct cluster_gateway){.number = all->gateways[i].cluster.gateway_number,
                                           .id_digest = all->gateways[i].id_digest,
                                           .is_serving = !all->gateways[i].is_fenced};
    return all->count;
}

static void request_heartbeat(struct cluster *cluster) {
    gateway_of(cluster)->wants_heartbeat = true;
}

void fake_cluster_init(struct fake_cluster *cluster, size_t count) {
    static const struct cluster_operations operations = {.load = load,
                                                         .swap = swap,
                                                         .announce = announce,
                                                         .listen = set_listener,
                                                         .holds_lease = holds_lease,
                                                         .gateways = list_gateways,
                                                         .request_heartbeat = request_heartbeat};
    *cluster = (struct fake_cluster){.count = count, .record_lock = PTHREAD_MUTEX_INITIALIZER};
    for (unsigned number = 0; number < count; number++)
        cluster->gateways[number] = (struct fake_gateway){
            .cluster = {.operations = &operations,
                        .store_id = {0xab, [15] = 1},
                        .gateway_number = number},
            .all = cluster,
            .listener_lock = PTHREAD_MUTEX_INITIALIZER,
        };
}

void fake_cluster_destroy(struct fake_cluster *cluster) {
    for (size_t number = 0; number < cluster->count; number++)
        free(cluster->gateways[number].bid);
    free(cluster->record.bytes);
}

bool fake_bid_begin(struct fake_gateway *gateway) {
    gateway->wants_heartbeat = false;
    if (gateway->listener)
        gateway->bid = gateway->listener->make_bid(gateway->context, &gateway->bid_bytes);
    gateway->answer = gateway->is_fenced || gateway->is_mute ? BID_REFUSED : BID_GRANTED;
    gateway->unasked_gateways =
        gateway->answer ? 0 : ~(1U << (unsigned)(gateway - gateway->all->gateways));
    return gateway->bid != NULL;
}

void fake_bid_ask(struct fake_gateway *gateway, unsigned other) {
    struct fake_gateway *asked = &gateway->all->gateways[other];
    if (gateway->unasked_gateways & 1U << other && asked->listener && !asked->is_fenced)
        gateway->answer =
            max32(gateway->answer,
                  asked->listener->answer_bid(asked->context, gateway->bid, gateway->bid_bytes));
    gateway->unasked_gateways &= ~(1U << other);
}

enum bid_answer fake_bid_end(struct fake_gateway *gateway) {
    for (unsigned other = 0; other < gateway->all->count; other++)
        fake_bid_ask(gateway, other);
    if (gateway->listener)
        gateway->listener->bid_ended(gateway->context, gateway->answer);
    free(gateway->bid);
    gateway->bid = NULL;
    return gateway->answer;
}

void fake_heartbeat(struct fake_gateway *gateway) {
    if (fake_bid_begin(gateway))
        fake_bid_end(gateway);
}
