/* Chooses a host's requests, and checks each result against the model. */
#include "sim/host.h"

#include "base/error.h"
#include "sim/driver.h"
#include "sim/faults.h"
#include "sim/medium.h"

#include <errno.h>
#include <stdlib.h>

struct sim_host {
    struct sim_world *world;
    const struct host_plan *plan;
    const struct disk_plan *disk;
    struct sim_medium *medium;
    struct sim_driver *driver; /* NULL before the start, and once it has left */
    unsigned number;
    uint32_t first_sector, sector_count; /* of its extent */
    unsigned started, requests_out, limit;
    struct timer next_step;
    bool is_recovering, is_leaving;
};

static const char *const type_names[REQUEST_TYPES] = {"read", "write", "zero", "discard", "flush"};

/* ---- Choosing ---- */

static enum request_type choose_type(struct sim_host *host) {
    static const enum request_type mix[] = {READ,  READ,  READ,  READ,  READ, READ,    WRITE, WRITE,
                                            WRITE, WRITE, WRITE, WRITE, ZERO, DISCARD, FLUSH};
    enum request_type type;
    do
        type = mix[seeded_below(&host->world->random, array_length(mix))];
    while (!(host->driver->types & 1U << type));
    return type;
}

static void choose_request(struct sim_host *host, struct sim_request *request) {
    struct sim_world *world = host->world;
    uint32_t block_bytes = host->disk->block_bytes;
    uint32_t extent_blocks = world->plan->extent_bytes / block_bytes;
    uint32_t blocks_max = host->plan->request_bytes_max / block_bytes, blocks, first_block;
    if (host->is_recovering) {
        request->type = host->started + 1 < host->limit ? WRITE : READ;
        blocks = min32(blocks_max, 64 * KIB / block_bytes);
        first_block = 0;
    } else if (world->plan->streams) {
        request->type = host->started < host->plan->depth ? WRITE : READ;
        blocks = blocks_max;
        first_block = host->started % host->plan->depth * blocks;
    } else {
        request->type = choose_type(host);
        request->durable =
            (request->type == WRITE || request->type == ZERO) && world_one_in(world, 8);
        blocks = max32(world_spread(world, blocks_max), 1);
        first_block = seeded_below(&world->random, extent_blocks - blocks + 1);
    }
    if (request->type == FLUSH) {
        blocks = extent_blocks;
        first_block = 0;
    }
    request->length_bytes = blocks * block_bytes;
    request->offset_bytes =
        (uint64_t)host->number * world->plan->extent_bytes + (uint64_t)first_block * block_bytes;
    request->first_sector = host->first_sector + first_block * (block_bytes / SECTOR_BYTES);
    request->sector_count = request->length_bytes / SECTOR_BYTES;
}

static void start_request(struct sim_host *host) {
    struct sim_world *world = host->world;
    struct sim_request *request = allocate(1, sizeof *request);
    *request = (struct sim_request){.host = host,
                                    .number = host->started,
                                    .store_failures = medium_count_failures(host->medium)};
    choose_request(host, request);
    enum request_type type = request->type;
    if (type == READ || type == FLUSH)
        request->view = model_take_view(world->model, request->first_sector, request->sector_count);
    else
        request->change = model_begin_change(world->model, request->first_sector,
                                             request->sector_count, type != WRITE);
    if (type == READ || type == WRITE) {
        buffer_create(&request->buffer, world, request->length_bytes,
                      world->plan->streams ? world->plan->stream_scatter
                                           : seeded_below(&world->random, SCATTER_KINDS));
        buffer_fill(&request->buffer, request->first_sector, request->sector_count,
                    type == WRITE ? request->change : CONTENT_GARBLED);
    }
    trace("host %u begins %u: %s%s of %u sectors from %u in %zu elements, change %u", host->number,
          request->number, request->durable ? "durable " : "", type_names[type],
          request->sector_count, request->first_sector, request->buffer.count, request->change);
    host->started++;
    host->requests_out++;
    faults_note_request(world->faults);
    host->driver->submit(host->driver, request);
}

static unsigned depth_now(const struct sim_host *host) {
    if (host->is_recovering)
        return 1;
    bool awaits_writes = host->world->plan->streams && host->started == host->plan->depth;
    return awaits_writes ? 1 : host->plan->depth;
}

static void start_requests(struct sim_host *host) {
    while (host->started < host->limit && host->requests_out < depth_now(host))
        start_request(host);
    if (host->started == host->limit && host->plan->leaves_early && !host->is_leaving &&
        !host->next_step.running)
        timer_start(host->world->loop, &host->next_step, world_moment_ns(host->world));
}

static void take_next_step(struct timer *timer) {
    struct sim_host *host = container_of(timer, struct sim_host, next_step);
    if (host->started == host->limit)
        host_start_leaving(host);
    else
        start_requests(host);
}

/* ---- Checking ---- */

static bool is_excused(const struct sim_host *host, const struct sim_request *request, int code) {
    if (code == ECANCELED)
        return host->is_leaving || (host->plan->driver == DRIVER_INITIATOR && !host->is_recovering);
    if (code == EIO || code == ENOSPC)
        return medium_count_failures(host->medium) != request->store_failures ||
               (medium_has_lost_a_flush(host->medium) &&
                (request->type == FLUSH || request->durable));
    bool waited = code == ETIMEDOUT || (code == EBUSY && host->plan->driver == DRIVER_INITIATOR);
    return waited && !host->is_recovering && faults_excuse_timeouts(host->world->faults);
}

/* A bare initiator never flushes. */
static bool expects_durable_writes(const struct sim_host *host) {
    enum write_cache_mode cache = host->disk->write_cache;
    return cache == WRITE_CACHE_OFF ||
           (cache == WRITE_CACHE_AFTER_FLUSH && host->plan->driver == DRIVER_INITIATOR);
}

static void check_success(struct sim_host *host, struct sim_request *request) {
    struct sim_world *world = host->world;
    if (request->type == READ) {
        /* A RAM disk's reads are zero-copy sends, so a write that overlaps may show at any byte. */
        buffer_check(&request->buffer, world->model, request->view, request->first_sector,
                     request->sector_count, host->disk->is_ram);
        world->statistics->sectors_checked += request->sector_count;
        return;
    }
    if (request->durable || (request->type == WRITE && expects_durable_writes(host)))
        request->view = model_take_view_of(world->model, request->change);
    if (request->view)
        medium_check(host->medium, request->view, request->first_sector, request->sector_count,
                     true);
}

void host_end_request(struct sim_request *request, int code, enum ending ending,
                      const char *reason) {
    struct sim_host *host = request->host;
    struct sim_world *world = host->world;
    trace("host %u ends %u: %s", host->number, request->number, code ? reason : "good");
    check(!code || is_excused(host, request, code), "host %u's %s %u failed for no cause: %s (%s)",
          host->number, type_names[request->type], request->number, reason, errno_text(code));
    /* A discard is a hint, so the old content may stay. */
    if (request->change)
        model_end_change(world->model, request->change,
                         request->type == DISCARD && !code ? ENDING_ABORTED : ending);
    if (!code)
        check_success(host, request);
    struct sim_statistics *statistics = world->statistics;
    statistics->requests++;
    statistics->failed_requests += code != 0;
    world->progress_ns = world_now_ns(world);
    statistics->fingerprint = seeded_next(
        &(struct seeded){statistics->fingerprint ^ world->progress_ns ^ request->number ^ code});
    buffer_destroy(&request->buffer);
    free(request->view);
    free(request);
    host->requests_out--;
    if (host->started < host->limit && !host->next_step.running && world_one_in(world, 8))
        timer_start(world->loop, &host->next_step, world_moment_ns(world));
    else if (!host->next_step.running)
        start_requests(host);
}

/* ---- Stages ---- */

struct sim_host *host_create(struct sim_world *world, unsigned number) {
    const struct host_plan *plan = &world->plan->hosts[number];
    uint32_t sector_count = world->plan->extent_bytes / SECTOR_BYTES;
    struct sim_host *host = allocate(1, sizeof *host);
    *host = (struct sim_host){
        .world = world,
        .plan = plan,
        .disk = &world->plan->disks[plan->disk],
        .medium = world->media[plan->disk],
        .number = number,
        .first_sector = plan->disk * world_disk_sectors(world) + number * sector_count,
        .sector_count = sector_count,
        .next_step.expired = take_next_step,
    };
    return host;
}

void host_start(struct sim_host *host) {
    static struct sim_driver *(*const creators[])(struct sim_world *, struct sim_host *,
                                                  unsigned) = {
        library_driver_create, initiator_driver_create, rpc_driver_create};
    if (host->plan->driver == DRIVER_INITIATOR && transport_is_nvme(host->plan->transports[0]))
        host->driver = nvme_driver_create(host->world, host, host->number);
    else
        host->driver = creators[host->plan->driver](host->world, host, host->number);
    host->limit = host->plan->request_count;
    start_requests(host);
}

void host_prove_recovery(struct sim_host *host) {
    if (host->is_leaving)
        return;
    host->is_recovering = true;
    host->limit += RECOVERY_REQUESTS;
    start_requests(host);
}

void host_start_leaving(struct sim_host *host) {
    if (host->is_leaving)
        return;
    trace("host %u leaves", host->number);
    host->is_leaving = true;
    host->driver->leave(host->driver);
}

void host_has_left(struct sim_host *host) {
    check(!host->requests_out, "host %u's client is gone, and a request never ended", host->number);
    host->driver = NULL;
}

bool host_is_quiet(const struct sim_host *host) {
    if (host->is_leaving)
        return !host->driver;
    return host->started == host->limit && !host->requests_out && !host->next_step.running;
}

void host_destroy(struct sim_host *host) {
    struct view *view = model_take_view(host->world->model, host->first_sector, host->sector_count);
    medium_check(host->medium, view, host->first_sector, host->sector_count, false);
    free(view);
    free(host);
}
