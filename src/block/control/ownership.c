#include "block/control/ownership.h"

#include "base/crc32c.h"
#include "base/log.h"
#include "block/state/port_groups.h"
#include "block/task/barrier.h"

#include <stdlib.h>

/* docs/internals/formats.md gives the format of a bid. */
enum { BID_VERSION = 1, VERSION_AT = 0, GATEWAY_AT = 1, RANK_AT = 2, HOSTS_AT = 4, HOST_BYTES = 4 };

/* A host that is connecting reaches one gateway before the others, which is no cause to warn. */
enum { CONTESTED_BIDS_BEFORE_WARNING = 10 };

/* What a gateway can offer: the hosts that can use the disk through it, and how well. */
struct bid {
    const uint8_t *bytes;
    size_t host_count;
};

/* ---- Making and comparing bids ---- */

static uint32_t digest_of(const struct registrant *host) {
    uint32_t digest = crc32c_add(CRC32C_START, host->id, sizeof host->id);
    digest = crc32c_add(digest, host->host_name, strlen(host->host_name) + 1);
    return crc32c_add(digest, host->target_name, strlen(host->target_name));
}

/* 0 if the path's port group lets no I/O through. The path's own copy of that may be stale. */
static uint8_t rank_of(const struct path *path) {
    const struct block_disk *disk = path->disk;
    struct catalog_portal portal = {.relative_port = path->portal_port,
                                    .port_group = path->portal_group};
    const struct port_group *group =
        disk->transitions ? port_group_find(disk, port_group_of(disk, &portal)) : NULL;
    bool is_preferred = group && group->settings.preferred;
    switch (group ? group->settings.state : PORT_ACTIVE_OPTIMIZED) {
    case PORT_ACTIVE_OPTIMIZED:
        return 3 + is_preferred;
    case PORT_ACTIVE_NON_OPTIMIZED:
        return 1 + is_preferred;
    default:
        return 0;
    }
}

static int compare_hosts(const void *left, const void *right) {
    return memcmp(left, right, HOST_BYTES);
}

/* Sorts them, drops the repeats, and returns how many are left. */
static size_t sort_hosts(uint8_t *hosts, size_t count) {
    size_t kept_count = 0;
    qsort(hosts, count, HOST_BYTES, compare_hosts);
    for (const uint8_t *host = hosts; host < hosts + count * HOST_BYTES; host += HOST_BYTES)
        if (!kept_count || compare_hosts(host, hosts + (kept_count - 1) * HOST_BYTES) != 0)
            memmove(hosts + kept_count++ * HOST_BYTES, host, HOST_BYTES);
    return kept_count;
}

/* Needs the lock. The caller frees the result, which is NULL without memory. */
static uint8_t *encode_own_bid(const struct block_disk *disk, size_t *host_count) {
    uint8_t *bytes = calloc(1, HOSTS_AT + disk->ownership.path_count * HOST_BYTES);
    if (!bytes)
        return NULL;
    bytes[VERSION_AT] = BID_VERSION;
    bytes[GATEWAY_AT] = disk->gateway;
    size_t count = 0;
    list_each (node, &disk->ownership.paths) {
        const struct path *path = container_of(node, struct path, ownership_node);
        uint8_t rank = rank_of(path);
        if (rank)
            put_be32(bytes + HOSTS_AT + count++ * HOST_BYTES, digest_of(&path->itl->nexus->id));
        bytes[RANK_AT] = (uint8_t)max32(bytes[RANK_AT], rank);
    }
    *host_count = sort_hosts(bytes + HOSTS_AT, count);
    return bytes;
}

static bool has_all_hosts_of(struct bid bid, struct bid other) {
    for (size_t i = 0; i < other.host_count; i++)
        if (!bsearch(other.bytes + HOSTS_AT + i * HOST_BYTES, bid.bytes + HOSTS_AT, bid.host_count,
                     HOST_BYTES, compare_hosts))
            return false;
    return true;
}

/* A move must cost no host its access, and must gain something. */
static bool outbids(struct bid bid, struct bid other) {
    return has_all_hosts_of(bid, other) &&
           (bid.host_count > other.host_count || bid.bytes[RANK_AT] > other.bytes[RANK_AT]);
}

static bool can_serve(const struct block_disk *disk) {
    return disk->store && !disk->is_detaching && !disk->is_out_of_step;
}

/* ---- Giving the disk up ---- */

static enum abort_manner abort_if_owner_is_needed(UNUSED const struct barrier *barrier,
                                                  const struct path *path) {
    return path->needs_owner ? ABORT_WITH_STATUS : ABORT_NONE;
}

static void drained(struct barrier *barrier) {
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    disk->ownership.state = OWNERSHIP_NONE;
    server_unlock(disk->server);
    free(barrier);
}

/* New commands are refused from now on. The rest are aborted, because one that is waiting for its
 * data could otherwise write when the disk has come back, on top of what was written meanwhile.
 * Without memory, the disk stays until the next bid, or until it is offline. */
void ownership_give_up(struct block_disk *disk) {
    struct barrier *barrier =
        disk->ownership.state == OWNERSHIP_HELD ? malloc(sizeof *barrier) : NULL;
    if (!barrier)
        return;
    disk->ownership.state = OWNERSHIP_DRAINING;
    disk->ownership.last_decided_bid = ++disk->ownership.last_bid; /* as if it had lost one */
    disk_changed(disk);
    *barrier = (struct barrier){.disk = disk,
                                .shard = disk->io_channels[0].shard,
                                .hold = HOLD_WRITES,
                                .aborts = abort_if_owner_is_needed,
                                .entered = barrier_leave,
                                .left = drained};
    barrier_enter_with_lock(barrier);
}

/* ---- Answering ---- */

static enum bid_answer answer_as_owner(struct block_disk *disk, struct bid theirs, struct bid own) {
    if (!can_serve(disk)) /* going offline drains it */
        return BID_DEFERRED;
    if (!outbids(theirs, own))
        return has_all_hosts_of(own, theirs) ? BID_REFUSED : BID_CONTESTED;
    log_info("disk %s: this gateway gives up its ownership, for gateway %u", disk->name,
             theirs.bytes[GATEWAY_AT]);
    ownership_give_up(disk);
    return BID_DEFERRED;
}

static enum bid_answer answer(struct block_disk *disk, struct bid theirs, struct bid own) {
    struct disk_ownership *ownership = &disk->ownership;
    if (ownership->state == OWNERSHIP_HELD)
        return answer_as_owner(disk, theirs, own);
    if (ownership->state == OWNERSHIP_DRAINING)
        return BID_DEFERRED;
    if (can_serve(disk) && outbids(own, theirs))
        return BID_REFUSED;
    if (ownership->state == OWNERSHIP_BIDDING && !outbids(theirs, own) &&
        disk->gateway < theirs.bytes[GATEWAY_AT])
        return BID_DEFERRED;
    /* Granting a bid withdraws our own, whatever the answers to it turn out to be. */
    ownership->state = OWNERSHIP_NONE;
    return BID_GRANTED;
}

enum bid_answer ownership_answer_bid(void *context, const uint8_t *bytes, size_t length_bytes) {
    struct block_disk *disk = context;
    if (length_bytes < HOSTS_AT || bytes[VERSION_AT] != BID_VERSION)
        return BID_REFUSED;
    struct bid theirs = {bytes, (length_bytes - HOSTS_AT) / HOST_BYTES};
    size_t host_count;
    server_lock(disk->server);
    uint8_t *own = encode_own_bid(disk, &host_count);
    enum bid_answer result =
        own ? answer(disk, theirs, (struct bid){own, host_count}) : BID_REFUSED;
    server_unlock(disk->server);
    free(own);
    return result;
}

/* ---- Bidding ---- */

/* The first bid needs no host, so that a lone gateway owns the disk before any has connected. */
uint8_t *ownership_make_bid(void *context, size_t *length_bytes) {
    struct block_disk *disk = context;
    struct disk_ownership *ownership = &disk->ownership;
    uint8_t *bytes = NULL;
    size_t host_count = 0;
    server_lock(disk->server);
    if (ownership->state == OWNERSHIP_NONE && can_serve(disk))
        bytes = encode_own_bid(disk, &host_count);
    if (bytes && (host_count || !ownership->has_bid)) {
        ownership->state = OWNERSHIP_BIDDING;
        ownership->has_bid = true;
        ownership->last_bid++;
    } else {
        free(bytes);
        bytes = NULL;
    }
    server_unlock(disk->server);
    *length_bytes = HOSTS_AT + host_count * HOST_BYTES;
    return bytes;
}

void ownership_bid_ended(void *context, enum bid_answer answer) {
    struct block_disk *disk = context;
    struct disk_ownership *ownership = &disk->ownership;
    server_lock(disk->server);
    bool has_won = ownership->state == OWNERSHIP_BIDDING && answer == BID_GRANTED;
    if (has_won || answer > BID_DEFERRED) {
        if (ownership->last_decided_bid < ownership->awaited_bid)
            disk_changed(disk);
        ownership->last_decided_bid = ownership->last_bid;
    }
    if (has_won) {
        if (ownership->path_count)
            log_info("disk %s: this gateway is now its owner", disk->name);
        ownership->state = OWNERSHIP_HELD;
        ownership->lacks_lease = false;
        disk_changed(disk);
    } else if (ownership->state == OWNERSHIP_BIDDING) {
        ownership->state = OWNERSHIP_NONE;
    }
    ownership->contested_count = answer == BID_CONTESTED ? ownership->contested_count + 1 : 0;
    if (ownership->contested_count == CONTESTED_BIDS_BEFORE_WARNING)
        log_warning("disk %s: a host here cannot use it, because its owner is another gateway, "
                    "with a host that cannot reach this one; connect every host to every gateway",
                    disk->name);
    server_unlock(disk->server);
}

/* ---- Changes at this gateway ---- */

static void bid_soon(struct block_disk *disk) {
    if (can_serve(disk) && disk->ownership.state != OWNERSHIP_HELD)
        disk->cluster->operations->request_heartbeat(disk->cluster);
}

void ownership_reset(struct block_disk *disk) {
    disk->ownership.state = OWNERSHIP_NONE;
    disk->ownership.has_bid = false;
    if (disk->is_shared)
        bid_soon(disk);
}

void ownership_add_path(struct path *path) {
    struct block_disk *disk = path->disk;
    if (!path->needs_owner || path->session->closed)
        return;
    server_lock(disk->server);
    path_note_portal(path);
    list_append(&disk->ownership.paths, &path->ownership_node);
    disk->ownership.path_count++;
    if (!path->itl->first_bid) {
        path->itl->first_bid = disk->ownership.awaited_bid = disk->ownership.last_bid + 1;
        bid_soon(disk);
    }
    server_unlock(disk->server);
}

void ownership_remove_path(struct path *path) {
    if (!path->needs_owner)
        return;
    server_lock(path->disk->server);
    path->disk->ownership.path_count -= list_is_linked(&path->ownership_node);
    list_remove(&path->ownership_node);
    server_unlock(path->disk->server);
}

/* A gateway that is alone cannot be replaced, so its hosts may as well go on. One that is cut off
 * just after another has joined has heard of that, but cannot read the list any more. */
void block_disk_note_lease(struct block_disk *disk, bool holds_lease) {
    struct cluster_gateway members[CLUSTER_GATEWAYS_MAX];
    server_lock(disk->server);
    struct cluster *cluster = disk->store && !holds_lease ? disk->cluster : NULL;
    bool lacks_lease = cluster && cluster->has_unread_gateways;
    size_t count = cluster ? cluster->operations->gateways(cluster, members) : 0;
    for (size_t i = 0; i < count; i++)
        lacks_lease |= members[i].is_serving && members[i].number != disk->gateway;
    if (disk->ownership.lacks_lease != lacks_lease) {
        disk->ownership.lacks_lease = lacks_lease;
        disk_changed(disk);
    }
    server_unlock(disk->server);
}
