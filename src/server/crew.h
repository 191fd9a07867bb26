/* The shards and their threads. Every call here is made on the main thread. */
#pragma once

#include "base/shard.h"
#include "block/disk.h"

struct crew;

/* `control` is the main thread's loop. A count of 0 means one for each core that we may use. */
struct crew *crew_start(struct loop *control, unsigned count, struct error *error);
void crew_stop(struct crew *crew); /* ends the threads, and leaves the loops */
void crew_destroy(struct crew *crew);

unsigned crew_size(const struct crew *crew);
struct shard *const *crew_shards(const struct crew *crew);

/* A new connection on its way to a shard. */
struct arrival {
    void (*arrived)(struct arrival *arrival); /* on the shard, where it may be freed */
    struct shard *shard;
    struct message message;
};

/* Sends it to the shard that has the fewest connections. */
void crew_assign(struct crew *crew, struct arrival *arrival);
bool crew_has_peers(const struct crew *crew);

/* Runs `run` on every shard's thread, all at once, and then `done` on the main one. */
struct crew_visit {
    void (*run)(struct crew_visit *visit, struct shard *shard);
    void (*done)(struct crew_visit *visit);
    unsigned awaited_count;
    struct visit_stop {
        struct crew_visit *visit;
        struct shard *shard;
        struct loop *home;
        struct message message;
    } stops[SHARDS_MAX];
};

void crew_visit(struct crew *crew, struct crew_visit *visit);

/* One of the device server's calls that must be made on a shard. `done` runs on the main thread. */
typedef bool crew_disk_call(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                            void *context);

struct crew_call {
    void (*done)(struct crew_call *call);
    int code; /* 0 or an errno value */
    struct crew *crew;
    crew_disk_call *function;
    struct block_disk *disk;
    struct message message;
};

void crew_call_disk(struct crew *crew, struct crew_call *call, crew_disk_call *function,
                    struct block_disk *disk);

/* Once, after the last crew_assign. Turn the control loop until the crew is drained. */
void crew_close_peers(struct crew *crew, const char *reason);
bool crew_is_drained(const struct crew *crew);
