#include "nvme/target/controller_ids.h"

#include "block/disk.h"
#include "nvme/protocol.h"
#include "store/cluster.h"

/* The number of ids is prime, so steps of any size reach each of them once. */
enum { ID_COUNT = NVME_CONTROLLER_ID_MAX };

/* Ids take turns only among this many, because a new gateway is unlikely to claim an early one. */
enum { TURNS = 256 };

/* ---- Orders ---- */

static uint32_t multiply(uint32_t left, uint32_t right) {
    return left * right % ID_COUNT;
}

/* By Fermat's little theorem. */
static uint32_t inverse_of(uint32_t number) {
    uint32_t inverse = 1;
    for (uint32_t exponent = ID_COUNT - 2; exponent; exponent /= 2) {
        if (exponent % 2)
            inverse = multiply(inverse, number);
        number = multiply(number, number);
    }
    return inverse;
}

static struct nvme_id_order order_of(uint32_t gateway_digest) {
    uint32_t step = 1 + gateway_digest / ID_COUNT % (ID_COUNT - 1);
    return (struct nvme_id_order){gateway_digest, gateway_digest % ID_COUNT, step,
                                  inverse_of(step)};
}

static uint16_t id_at(const struct nvme_id_order *order, uint32_t place) {
    return (uint16_t)(1 + (order->start + multiply(place, order->step)) % ID_COUNT);
}

static uint32_t place_of(const struct nvme_id_order *order, uint16_t id) {
    return multiply((id - 1U + ID_COUNT - order->start) % ID_COUNT, order->inverse_step);
}

static bool is_own(const struct nvme_controller_ids *ids, uint16_t id) {
    uint32_t own_place = place_of(&ids->own, id);
    for (const struct nvme_id_order *other = ids->others; other < ids->others + ids->other_count;
         other++) {
        uint32_t place = place_of(other, id);
        if (place < own_place ||
            (place == own_place && other->gateway_digest < ids->own.gateway_digest))
            return false;
    }
    return true;
}

/* ---- The gateways and the range ---- */

static void add_gateway(struct nvme_controller_ids *ids, uint32_t gateway_digest) {
    for (size_t i = 0; i < ids->other_count; i++)
        if (ids->others[i].gateway_digest == gateway_digest)
            return;
    if (ids->other_count < NVME_SUBSYSTEM_GATEWAYS_MAX)
        ids->others[ids->other_count++] = order_of(gateway_digest);
}

static void add_gateways_of(struct nvme_controller_ids *ids, const struct disk_map *namespaces) {
    uint32_t digests[CLUSTER_GATEWAYS_MAX];
    for (size_t i = 0; i < namespaces->count; i++)
        for (size_t count = block_disk_other_gateways(namespaces->entries[i].disk, digests); count;)
            add_gateway(ids, digests[--count]);
}

static void init_alone(struct nvme_controller_ids *ids, const struct block_server *server,
                       const struct catalog_target *subsystem) {
    const struct nvme_subsystem *settings = subsystem ? subsystem->settings : NULL;
    ids->first = settings && settings->first_controller_id ? settings->first_controller_id : 1;
    ids->last = settings && settings->last_controller_id ? settings->last_controller_id : ID_COUNT;
    ids->own = order_of(block_server_gateway_digest(server));
    ids->other_count = 0;
}

/* The administrator may then have kept the gateways apart already, with ranges so small that none
 * of a gateway's own ids is in its range. */
static bool has_narrow_range(const struct nvme_controller_ids *ids) {
    return ids->first > 1 || ids->last < ID_COUNT;
}

void nvme_controller_ids_init(struct nvme_controller_ids *ids, const struct block_server *server,
                              const struct catalog_target *subsystem) {
    init_alone(ids, server, subsystem);
    /* Thousands of hosts may have the subsystem's own list of namespaces. */
    for (size_t i = 0; subsystem && i < subsystem->rule_count; i++) {
        const struct host_rule *rule = &subsystem->rules[i];
        if (i == 0 || rule->map.entries != rule[-1].map.entries ||
            rule->map.count != rule[-1].map.count)
            add_gateways_of(ids, &rule->map);
    }
}

/* ---- Choosing ---- */

uint16_t nvme_controller_ids_choose(const struct nvme_controller_ids *ids, const uint64_t *used,
                                    uint32_t turn) {
    uint16_t own_id = 0, foreign_id = 0;
    uint32_t skip_count = turn % min32(TURNS, max32(ids->last + 1U - ids->first, 1));
    for (uint32_t place = 0, own_count = 0; place < ID_COUNT; place++) {
        uint16_t id = id_at(&ids->own, place);
        if (id < ids->first || id > ids->last)
            continue;
        bool is_free = !(used[id / 64] >> id % 64 & 1);
        if (!is_own(ids, id))
            foreign_id = is_free ? id : foreign_id;
        else if (own_count++ >= skip_count && is_free)
            return id;
        else if (is_free && !own_id)
            own_id = id;
    }
    return own_id || !has_narrow_range(ids) ? own_id : foreign_id;
}

bool nvme_controller_id_is_foreign(const struct block_server *server,
                                   const struct catalog_target *subsystem,
                                   const struct disk_map *namespaces, uint16_t id) {
    struct nvme_controller_ids ids;
    init_alone(&ids, server, subsystem);
    if (has_narrow_range(&ids))
        return false;
    add_gateways_of(&ids, namespaces);
    return !is_own(&ids, id);
}
