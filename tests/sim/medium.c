/* The simulated store, with its delays, stalls, failures and write cache. */
#include "sim/medium.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct sim_medium {
    struct store store;
    struct store_queue queue; /* one for all shards, because they run on one loop */
    struct sim_world *world;
    const struct disk_plan *plan;
    uint32_t first_sector, sector_count;
    uint32_t *contents, *stable_contents;
    uint64_t stalled_until_ns;
    uint32_t requests_out, failures;
    bool fails_next_request, has_lost_a_flush;
};

/* Lives in a request's workspace. */
struct medium_job {
    struct timer timer;
    struct sim_medium *medium;
    int code;
    bool has_landed;
};
_Static_assert(sizeof(struct medium_job) <= sizeof((struct store_request *)0)->workspace,
               "it must fit");

static uint32_t content_at(const struct sim_medium *medium, uint32_t index) {
    if (!medium->store.memory)
        return medium->contents[index];
    return sector_content(medium->store.memory + (size_t)index * SECTOR_BYTES,
                          medium->first_sector + index);
}

static void change_sector(struct sim_medium *medium, uint32_t index, uint32_t content,
                          bool durable) {
    model_check_landing(medium->world->model, medium->first_sector + index, content);
    if (medium->store.memory)
        sector_fill(medium->store.memory + (size_t)index * SECTOR_BYTES,
                    medium->first_sector + index, content);
    medium->contents[index] = content;
    if (durable)
        medium->stable_contents[index] = content;
}

static void move_sectors(struct sim_medium *medium, struct store_request *request, uint32_t count) {
    uint32_t index = request->offset_bytes / SECTOR_BYTES;
    for (size_t i = 0; i < count; i++, index++) {
        uint32_t sector = medium->first_sector + index;
        if (request->action == STORE_READ)
            sector_fill(request->buffer + i * SECTOR_BYTES, sector, content_at(medium, index));
        else if (request->action == STORE_WRITE)
            change_sector(medium, index, sector_content(request->buffer + i * SECTOR_BYTES, sector),
                          request->durable);
        else
            change_sector(medium, index, CONTENT_ZEROS, request->durable);
    }
}

static void flush_sectors(struct sim_medium *medium, const struct store_request *request) {
    size_t first = request->length_bytes ? request->offset_bytes / SECTOR_BYTES : 0;
    size_t count =
        request->length_bytes ? request->length_bytes / SECTOR_BYTES : medium->sector_count;
    memcpy(medium->stable_contents + first, medium->contents + first,
           count * sizeof medium->contents[0]);
}

static int land(struct sim_medium *medium, struct store_request *request) {
    struct seeded *random = &medium->world->random;
    bool fails = medium->fails_next_request;
    medium->fails_next_request = false;
    if (request->action == STORE_FLUSH) {
        fails = medium->has_lost_a_flush |= fails;
        if (!fails)
            flush_sectors(medium, request);
    } else if (request->action == STORE_MAP_EXTENT) {
        request->extent_bytes = request->length_bytes;
        request->extent_is_mapped = true;
    } else {
        uint32_t count = request->length_bytes / SECTOR_BYTES;
        move_sectors(medium, request, fails ? seeded_below(random, count + 1) : count);
    }
    if (!fails)
        return 0;
    trace("the store fails action %d at byte %lu", request->action, request->offset_bytes);
    medium->failures++;
    return request->action == STORE_WRITE && seeded_below(random, 2) ? ENOSPC : EIO;
}

static void continue_later(struct medium_job *job) {
    struct sim_world *world = job->medium->world;
    timer_start(world->loop, &job->timer, world_spread(world, job->medium->plan->delay_ns_max));
}

static void continue_job(struct timer *timer) {
    struct medium_job *job = container_of(timer, struct medium_job, timer);
    struct store_request *request = container_of(job, struct store_request, workspace);
    struct sim_medium *medium = job->medium;
    struct sim_world *world = medium->world;
    if (world_now_ns(world) < medium->stalled_until_ns) {
        timer_start(world->loop, timer,
                    medium->stalled_until_ns - world_now_ns(world) + world_moment_ns(world));
    } else if (!job->has_landed) {
        job->code = land(medium, request);
        job->has_landed = true;
        continue_later(job);
    } else {
        medium->requests_out--;
        request->done(request, job->code);
    }
}

static void check_request(const struct sim_medium *medium, const struct store_request *request) {
    check((request->offset_bytes | request->length_bytes) % medium->plan->block_bytes == 0 &&
              request->offset_bytes + request->length_bytes <= medium->store.size_bytes,
          "the store was asked for %lu bytes at %lu, which are not whole blocks of it",
          request->length_bytes, request->offset_bytes);
    if (request->action != STORE_READ && request->action != STORE_WRITE)
        return;
    check((uintptr_t)request->buffer % PAGE_BYTES == 0, "the store was given an unaligned buffer");
    check(request->length_bytes <= STORE_REQUEST_BYTES_MAX, "the store was asked for %lu bytes",
          request->length_bytes);
}

static void submit(struct store_queue *queue, struct store_request *request) {
    struct sim_medium *medium = container_of(queue, struct sim_medium, queue);
    check_request(medium, request);
    struct medium_job *job = (struct medium_job *)request->workspace;
    *job = (struct medium_job){.timer.expired = continue_job, .medium = medium};
    medium->requests_out++;
    continue_later(job);
}

static struct store_queue *queue_for(struct store *store, struct shard *shard) {
    return &container_of(store, struct sim_medium, store)->queue;
}

/* A channel registers RAM for zero-copy sends by aligned extents of the address space. Without this
 * alignment, a seed's run would depend on where the disk happened to lie. */
static uint8_t *allocate_ram(uint32_t sector_count) {
    size_t size_bytes = (size_t)sector_count * SECTOR_BYTES;
    void *memory;
    check(posix_memalign(&memory, 16 * MIB, size_bytes) == 0, "the simulator is out of memory");
    return memset(memory, 0, size_bytes);
}

struct sim_medium *medium_create(struct sim_world *world, unsigned disk) {
    static const struct store_operations operations = {.queue = queue_for};
    const struct disk_plan *plan = &world->plan->disks[disk];
    uint32_t sector_count = world_disk_sectors(world);
    struct sim_medium *medium = allocate(1, sizeof *medium);
    *medium = (struct sim_medium){
        .store = {.operations = &operations,
                  .size_bytes = (uint64_t)sector_count * SECTOR_BYTES,
                  .block_bytes = plan->block_bytes,
                  .physical_block_bytes = plan->block_bytes,
                  .is_thin = true,
                  .has_write_cache = !plan->is_ram,
                  .syncs_durable_writes = disk % 2 == 0,
                  .memory = plan->is_ram ? allocate_ram(sector_count) : NULL},
        .queue = {submit},
        .world = world,
        .plan = plan,
        .first_sector = disk * sector_count,
        .sector_count = sector_count,
        .contents = allocate(sector_count, sizeof(uint32_t)),
        .stable_contents = allocate(sector_count, sizeof(uint32_t)),
    };
    return medium;
}

void medium_destroy(struct sim_medium *medium) {
    check(!medium->requests_out, "the server stopped while its store was still at work");
    free(medium->store.memory);
    free(medium->contents);
    free(medium->stable_contents);
    free(medium);
}

struct store *medium_store(struct sim_medium *medium) {
    return &medium->store;
}

void medium_stall(struct sim_medium *medium, uint64_t duration_ns) {
    medium->stalled_until_ns =
        max64(medium->stalled_until_ns, world_now_ns(medium->world) + duration_ns);
}

void medium_set_failing(struct sim_medium *medium, bool fails_next_request) {
    medium->fails_next_request = fails_next_request;
}

uint32_t medium_count_failures(const struct sim_medium *medium) {
    return medium->failures;
}

bool medium_has_lost_a_flush(const struct sim_medium *medium) {
    return medium->has_lost_a_flush;
}

void medium_check(struct sim_medium *medium, struct view *view, uint32_t first_sector,
                  uint32_t sector_count, bool after_power_loss) {
    if (after_power_loss && !medium->store.has_write_cache)
        return;
    for (uint32_t sector = first_sector; sector < first_sector + sector_count; sector++) {
        uint32_t index = sector - medium->first_sector;
        model_check_content(medium->world->model, view, sector,
                            after_power_loss ? medium->stable_contents[index]
                                             : content_at(medium, index),
                            false, after_power_loss ? "a loss of power" : "a look at the store");
    }
}
