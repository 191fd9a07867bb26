#include "server/disks.h"

#include "base/log.h"
#include "base/text.h"
#include "server/opening.h"
#include "server/troubles.h"
#include "store/cluster.h"
#include "store/file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { UPKEEP_THREADS_MAX = 32 };
/* Added to the time between checks, so that their cost does not grow with the number of disks. */
#define CHECK_DELAY_PER_DISK_NS (10 * MILLISECOND_NS)

struct upkeep;

/* One thing done to a disk: `run` on a worker or `call` on a shard, then `finish` at home. */
struct step {
    void (*run)(struct upkeep *upkeep);
    crew_disk_call *call;
    void (*finish)(struct upkeep *upkeep);
};

struct upkeep {
    struct disk disk;
    struct disks *all;
    struct list_node node;
    bool wants_open, wants_flush, wants_clear, wants_measure, wants_extend, had_last_flush;
    bool wants_accept;
    bool is_lost; /* by its cluster, or through trouble: its store must be closed */

    /* While there is a step, these are its own. */
    const struct step *step;
    const struct config_disk *config;
    struct store *store;
    struct job job;
    struct crew_call call;
    uint64_t size_bytes;
    uint64_t saved_bytes;  /* the size in its record */
    struct error *trouble; /* why it must not be opened, or NULL */
    bool accepts;
    int code;
    struct error *failure;
};

struct disks {
    const struct runtime *runtime;
    struct work_queue lane, flush_lane; /* two, so that hung opens cannot hold up the last flush */
    struct timer check, watch_clusters;
    bool is_stopping;
    struct list all, troubles;
    size_t count, file_count, busy_count;
};

static struct upkeep *upkeep_of(const struct disk *disk) {
    return container_of(disk, struct upkeep, disk);
}

static const char *name_of(const struct upkeep *upkeep) {
    return upkeep->disk.config->name.text;
}

static bool is_open_file(const struct upkeep *upkeep) {
    return upkeep->disk.is_online && upkeep->disk.config->kind == DISK_FILE;
}

static void keep_failure(struct upkeep *upkeep, const struct error *error) {
    if ((upkeep->failure = malloc(sizeof *error)))
        *upkeep->failure = *error;
}

/* True if it is news: a retry that fails in the same way is not logged again. */
static bool publish_failure(struct upkeep *upkeep) {
    struct error *old = upkeep->disk.failure, *new = upkeep->failure;
    bool is_news = new && (!old || strcmp(old->message, new->message) != 0);
    upkeep->disk.failure = new;
    upkeep->failure = NULL;
    free(old);
    return is_news;
}

/* The causes that `penstock accept` overrules. An image on the command line ends the server. */
static void name_the_cure(struct error *error, const struct upkeep *upkeep,
                          const struct config_disk *config, bool arose_while_served) {
    const char *otherwise =
        arose_while_served ? "; put that right and restart the server, or" : "; put that right, or";
    if (error->code == ENOEXEC && upkeep->all->runtime->retries)
        otherwise = ", or";
    else if (error->code != EMEDIUMTYPE)
        return;
    struct error cause = *error;
    fail(error, cause.code, "%.320s%s serve it as it is with 'penstock accept %.100s'",
         cause.message, otherwise, config->name.text);
}

/* True if the store has stopped serving. Then the disk goes offline, and stays so. */
static bool notice_trouble(struct upkeep *upkeep) {
    struct error cause;
    enum file_trouble kind =
        is_open_file(upkeep) ? file_store_trouble(upkeep->store, &cause) : FILE_SOUND;
    if (kind == FILE_SOUND || upkeep->is_lost)
        return kind != FILE_SOUND;
    struct error advice = cause;
    name_the_cure(&advice, upkeep, upkeep->disk.config, true);
    log_error("the disk '%s' is offline: %s", name_of(upkeep), advice.message);
    troubles_add(&upkeep->all->troubles, &upkeep->disk, kind, &cause);
    free(upkeep->disk.failure);
    if ((upkeep->disk.failure = malloc(sizeof advice)))
        *upkeep->disk.failure = advice;
    upkeep->is_lost = true;
    return true;
}

static void schedule_check(struct disks *disks) {
    if (!disks->check.running && !disks->is_stopping)
        timer_start(disks->runtime->control, &disks->check,
                    RETRY_NS + disks->count * CHECK_DELAY_PER_DISK_NS);
}

static void close_store(struct upkeep *upkeep) {
    if (upkeep->store)
        upkeep->store->operations->close(upkeep->store);
    upkeep->store = NULL;
}

/* So that no restart serves it by itself. */
static void note_replacement(struct upkeep *upkeep) {
    if (upkeep->config->kind == DISK_FILE && file_store_was_replaced(upkeep->store))
        medium_note_replacement(&upkeep->all->runtime->state, &upkeep->disk.identity,
                                upkeep->config);
}

static void run_close(struct upkeep *upkeep) {
    note_replacement(upkeep);
    close_store(upkeep);
}

static void save_medium(struct upkeep *upkeep, const struct medium_record *record) {
    bool is_saved = medium_save(&upkeep->all->runtime->state, &upkeep->disk.identity, record);
    upkeep->saved_bytes = is_saved ? record->size_bytes : 0;
}

/* A RAM disk that was taken offline still has its store, and needs no record. */
static bool open_and_attach(struct upkeep *upkeep, struct error *error) {
    const struct runtime *runtime = upkeep->all->runtime;
    const struct config_disk *config = upkeep->config;
    struct medium_record known = {0};
    if (config->kind != DISK_RAM &&
        !medium_load(&runtime->state, &upkeep->disk.identity, &known, error) &&
        !(upkeep->accepts && error->code == EMEDIUMTYPE))
        return false;
    if (!upkeep->store)
        upkeep->store = open_store(runtime, config, &known, upkeep->accepts, error);
    if (!upkeep->store || !block_disk_attach(upkeep->disk.scsi, upkeep->store, error))
        return false;
    struct medium_record found = medium_of(config, upkeep->store);
    upkeep->saved_bytes = known.size_bytes;
    if (config->kind != DISK_RAM && !medium_equals(&known, &found))
        save_medium(upkeep, &found);
    return true;
}

static void run_open(struct upkeep *upkeep) {
    struct error error = upkeep->trouble ? *upkeep->trouble : (struct error){0};
    if (!upkeep->trouble && open_and_attach(upkeep, &error))
        return;
    close_store(upkeep);
    name_the_cure(&error, upkeep, upkeep->config, upkeep->trouble != NULL);
    keep_failure(upkeep, &error);
}

static void finish_open(struct upkeep *upkeep) {
    struct disk *disk = &upkeep->disk;
    const struct store *store = upkeep->store;
    bool had_failed = disk->failure != NULL, retries = upkeep->all->runtime->retries;
    free(upkeep->trouble);
    upkeep->trouble = NULL;
    if (publish_failure(upkeep) && (retries || disk_awaits_acceptance(disk)))
        log_warning("the disk '%s' is offline, and will be retried: %s", name_of(upkeep),
                    disk->failure->message);
    if (!store) {
        schedule_check(upkeep->all);
        return;
    }
    disk->is_online = true;
    upkeep->wants_accept = false; /* it would otherwise apply to some later change */
    disk->flush_code = 0;
    disk->cluster = store->cluster;
    if (disk->cluster && !upkeep->all->watch_clusters.running)
        timer_start(upkeep->all->runtime->control, &upkeep->all->watch_clusters, RETRY_NS);
    disk->size_bytes = store->size_bytes;
    uint32_t block_bytes = max32(disk->config->scsi.block_bytes, max32(store->block_bytes, 1));
    if (store->size_bytes % block_bytes != 0)
        log_warning("the last %u bytes of the disk '%s' are less than a block, and are not served",
                    (unsigned)(store->size_bytes % block_bytes), name_of(upkeep));
    if (had_failed)
        log_info("the disk '%s' is online", name_of(upkeep));
}

/* Growth is recorded before hosts learn of it. */
static void run_measure(struct upkeep *upkeep) {
    const struct config_disk *config = upkeep->config;
    uint64_t limit_bytes = config->capacity.text ? config->size_bytes : UINT64_MAX;
    if (upkeep->store->cluster)
        upkeep->size_bytes = upkeep->store->cluster->size_bytes;
    else if (file_store_measure(upkeep->store, limit_bytes, &upkeep->size_bytes) != 0)
        upkeep->size_bytes = 0;
    if (upkeep->size_bytes <= upkeep->saved_bytes)
        return;
    struct medium_record record = medium_of(config, upkeep->store);
    record.size_bytes = upkeep->size_bytes;
    save_medium(upkeep, &record);
}

static void finish_measure(struct upkeep *upkeep) {
    uint64_t size_bytes = upkeep->size_bytes;
    if (size_bytes <= upkeep->disk.size_bytes)
        return;
    block_disk_grow(upkeep->disk.scsi, size_bytes);
    log_info("the disk '%s' has grown to %s", name_of(upkeep), size_text(size_bytes).text);
    upkeep->disk.size_bytes = size_bytes;
}

static void run_extend(struct upkeep *upkeep) {
    const struct config_disk *config = upkeep->config;
    struct error error;
    if ((config->may_create &&
         !record_creation(&upkeep->all->runtime->state, config->location, &error)) ||
        !file_store_extend(upkeep->store, config->size_bytes, &error))
        keep_failure(upkeep, &error);
    run_measure(upkeep);
}

static void finish_extend(struct upkeep *upkeep) {
    if (publish_failure(upkeep))
        log_error("the disk '%s' did not grow: %s", name_of(upkeep), upkeep->disk.failure->message);
    finish_measure(upkeep);
}

static void run_sync(struct upkeep *upkeep) {
    upkeep->code = file_store_sync(upkeep->store);
    note_replacement(upkeep);
}

static void finish_flush(struct upkeep *upkeep) {
    upkeep->disk.flush_code = upkeep->code;
}

/* A damaged reservation file may have been all that kept it offline. */
static void finish_clear(struct upkeep *upkeep) {
    upkeep->disk.clear_code = upkeep->code;
    upkeep->wants_open = true;
}

const char *flush_failure_text(int code) {
    return code == EMEDIUMTYPE ? "its file was cut, deleted or replaced" : errno_text(code);
}

static void finish_detach(struct upkeep *upkeep) {
    finish_flush(upkeep);
    notice_trouble(upkeep);
    upkeep->disk.is_online = false;
    upkeep->disk.cluster = NULL;
    if (upkeep->code && !upkeep->is_lost)
        log_error("the disk '%s' was not flushed: %s", name_of(upkeep),
                  flush_failure_text(upkeep->code));
}

static void finish_close(struct upkeep *upkeep) {
    upkeep->wants_open |= upkeep->is_lost;
    upkeep->is_lost = false;
}

static const struct step opening = {.run = run_open, .finish = finish_open},
                         measuring = {.run = run_measure, .finish = finish_measure},
                         extending = {.run = run_extend, .finish = finish_extend},
                         flushing = {.call = block_disk_flush, .finish = finish_flush},
                         last_flush = {.run = run_sync, .finish = finish_flush},
                         detaching = {.call = block_disk_detach, .finish = finish_detach},
                         clearing = {.call = block_disk_clear_reservations, .finish = finish_clear},
                         closing = {.run = run_close, .finish = finish_close};

static bool take(bool *wish) {
    bool was_wished = *wish;
    *wish = false;
    return was_wished;
}

/* NULL without memory, and the next check tries again. */
static const struct step *prepare_opening(struct upkeep *upkeep) {
    struct list *troubles = &upkeep->all->troubles;
    upkeep->accepts = take(&upkeep->wants_accept);
    if (upkeep->accepts)
        troubles_forget(troubles, &upkeep->disk, false);
    const struct error *trouble = troubles_find(troubles, &upkeep->disk);
    if (trouble && (upkeep->trouble = malloc(sizeof *trouble)))
        *upkeep->trouble = *trouble;
    return trouble && !upkeep->trouble ? NULL : &opening;
}

static const struct step *choose_step(struct upkeep *upkeep) {
    const struct disk *disk = &upkeep->disk;
    if (!upkeep->all->is_stopping)
        notice_trouble(upkeep);
    /* A gateway that just vanished would make the others wait to fence it. */
    if (upkeep->is_lost || (upkeep->all->is_stopping && disk->config->kind == DISK_RBD)) {
        if (disk->is_online)
            return &detaching;
        return upkeep->store ? &closing : NULL;
    }
    if (upkeep->all->is_stopping) {
        if (!is_open_file(upkeep) || upkeep->had_last_flush)
            return NULL;
        upkeep->had_last_flush = true;
        return &last_flush;
    }
    if (take(&upkeep->wants_clear))
        return &clearing;
    if (disk->goal != DISK_SERVED) {
        bool keeps_content = disk->goal == DISK_HELD && disk->config->kind == DISK_RAM;
        if (disk->is_online)
            return &detaching;
        return upkeep->store && !keeps_content ? &closing : NULL;
    }
    if (!disk->is_online)
        return take(&upkeep->wants_open) ? prepare_opening(upkeep) : NULL;
    if (take(&upkeep->wants_flush))
        return &flushing;
    if (disk->cluster && disk->cluster->size_bytes > disk->size_bytes)
        return &measuring;
    if (take(&upkeep->wants_extend) && is_open_file(upkeep))
        return &extending;
    return take(&upkeep->wants_measure) && is_open_file(upkeep) ? &measuring : NULL;
}

static void advance(struct upkeep *upkeep) {
    struct disks *disks = upkeep->all;
    if (upkeep->step || !(upkeep->step = choose_step(upkeep)))
        return;
    disks->busy_count++;
    upkeep->config = upkeep->disk.config;
    if (upkeep->step->call)
        crew_call_disk(disks->runtime->crew, &upkeep->call, upkeep->step->call, upkeep->disk.scsi);
    else
        job_submit(upkeep->step == &last_flush ? &disks->flush_lane : &disks->lane,
                   disks->runtime->control, &upkeep->job);
}

static void finish_step(struct upkeep *upkeep) {
    if (upkeep->step->finish)
        upkeep->step->finish(upkeep);
    upkeep->step = NULL;
    upkeep->all->busy_count--;
    advance(upkeep);
}

static void run_job(struct job *job) {
    struct upkeep *upkeep = container_of(job, struct upkeep, job);
    upkeep->step->run(upkeep);
}

static void finish_job(struct job *job) {
    finish_step(container_of(job, struct upkeep, job));
}

static void finish_call(struct crew_call *call) {
    struct upkeep *upkeep = container_of(call, struct upkeep, call);
    upkeep->code = call->code;
    finish_step(upkeep);
}

static void check_disks(struct disks *disks, bool measures) {
    list_each (node, &disks->all) {
        struct upkeep *upkeep = container_of(node, struct upkeep, node);
        upkeep->wants_open = !upkeep->step;
        upkeep->wants_measure = measures;
        advance(upkeep);
    }
    if (measures)
        schedule_check(disks);
}

static void check_again(struct timer *timer) {
    struct disks *disks = container_of(timer, struct disks, check);
    check_disks(disks, disks->file_count > 0 && crew_has_peers(disks->runtime->crew));
}

static void watch_clusters(struct timer *timer) {
    struct disks *disks = container_of(timer, struct disks, watch_clusters);
    list_each (node, &disks->all) {
        struct upkeep *upkeep = container_of(node, struct upkeep, node);
        if (!upkeep->disk.cluster)
            continue;
        timer_start(disks->runtime->control, timer, RETRY_NS);
        if (!upkeep->is_lost && upkeep->disk.cluster->is_lost) {
            log_warning("the disk '%s' has lost its place among the gateways, and will be reopened",
                        name_of(upkeep));
            upkeep->is_lost = true;
        }
        advance(upkeep);
    }
}

void disks_check_soon(struct disks *disks) {
    if (disks->file_count > 0 && !disks->check.running)
        check_disks(disks, true);
}

void disk_set_goal(struct disk *disk, enum disk_goal goal) {
    struct upkeep *upkeep = upkeep_of(disk);
    disk->goal = goal;
    upkeep->wants_open = true;
    advance(upkeep);
    if (crew_has_peers(upkeep->all->runtime->crew))
        schedule_check(upkeep->all);
}

void disk_accept(struct disk *disk) {
    upkeep_of(disk)->wants_accept = disk_has_trouble(disk) || !disk->is_online;
    disk_set_goal(disk, DISK_SERVED);
}

void disk_forget_failed_flush(struct disk *disk) {
    troubles_forget(&upkeep_of(disk)->all->troubles, disk, true);
}

bool disk_has_trouble(struct disk *disk) {
    struct upkeep *upkeep = upkeep_of(disk);
    bool has_trouble = notice_trouble(upkeep);
    if (has_trouble)
        advance(upkeep);
    return has_trouble;
}

bool disk_awaits_acceptance(const struct disk *disk) {
    return !disk->is_online && disk->failure && disk->failure->code == EMEDIUMTYPE;
}

void disk_flush(struct disk *disk) {
    upkeep_of(disk)->wants_flush = true;
    advance(upkeep_of(disk));
}

void disk_clear_reservations(struct disk *disk) {
    upkeep_of(disk)->wants_clear = true;
    advance(upkeep_of(disk));
}

void disk_extend(struct disk *disk) {
    upkeep_of(disk)->wants_extend = true;
    advance(upkeep_of(disk));
}

bool disk_is_idle(const struct disk *disk) {
    return !upkeep_of(disk)->step;
}

bool disks_are_idle(const struct disks *disks) {
    return disks->busy_count == 0;
}

bool disks_are_settled(const struct disks *disks) {
    list_each (node, &disks->all) {
        const struct upkeep *upkeep = container_of(node, struct upkeep, node);
        if (upkeep->disk.goal == DISK_RETIRED)
            continue;
        if (upkeep->step && (upkeep->step != &opening || !upkeep->disk.failure ||
                             upkeep->disk.config->kind != DISK_RBD))
            return false;
    }
    return true;
}

void disks_stop(struct disks *disks) {
    disks->is_stopping = true;
    timer_cancel(disks->runtime->control, &disks->check);
    check_disks(disks, false);
}

bool disks_report_flush(const struct disks *disks) {
    bool all_flushed = !troubles_log_failed_flushes(&disks->troubles);
    list_each (node, &disks->all) {
        const struct upkeep *upkeep = container_of(node, struct upkeep, node);
        if (!is_open_file(upkeep) || (!upkeep->step && upkeep->disk.flush_code == 0))
            continue;
        log_error("the disk '%s' was not flushed: %s", name_of(upkeep),
                  upkeep->step ? "it does not answer"
                               : flush_failure_text(upkeep->disk.flush_code));
        all_flushed = false;
    }
    return all_flushed;
}

struct disk *disk_create(struct disks *disks, const struct config_disk *config,
                         struct error *error) {
    struct upkeep *upkeep = malloc(sizeof *upkeep);
    if (!upkeep) {
        fail_for_memory(error);
        return NULL;
    }
    *upkeep = (struct upkeep){
        .disk = {.config = config,
                 .identity = identify_disk(config, disks->runtime->state.server_id)},
        .all = disks,
        .job = {.run = run_job, .done = finish_job},
        .call.done = finish_call,
    };
    upkeep->disk.scsi = create_unit(disks->runtime, config, &upkeep->disk.identity, error);
    if (!upkeep->disk.scsi) {
        free(upkeep);
        return NULL;
    }
    list_append(&disks->all, &upkeep->node);
    disks->count++;
    disks->file_count += config->kind == DISK_FILE;
    return &upkeep->disk;
}

void disk_destroy(struct disk *disk) {
    struct upkeep *upkeep = upkeep_of(disk);
    list_remove(&upkeep->node);
    upkeep->all->count--;
    upkeep->all->file_count -= disk->config->kind == DISK_FILE;
    block_disk_destroy(disk->scsi);
    close_store(upkeep);
    free(disk->failure);
    free(upkeep);
}

struct disks *disks_create(const struct runtime *runtime, struct error *error) {
    prepare_disk_state(runtime);
    struct disks *disks = calloc(1, sizeof *disks);
    if (!disks) {
        fail_for_memory(error);
        return NULL;
    }
    disks->runtime = runtime;
    disks->check.expired = check_again;
    disks->watch_clusters.expired = watch_clusters;
    list_init(&disks->all);
    list_init(&disks->troubles);
    work_queue_init(&disks->lane, runtime->workers, UPKEEP_THREADS_MAX);
    work_queue_init(&disks->flush_lane, runtime->workers, UPKEEP_THREADS_MAX);
    return disks;
}

void disks_destroy(struct disks *disks) {
    timer_cancel(disks->runtime->control, &disks->check);
    timer_cancel(disks->runtime->control, &disks->watch_clusters);
    troubles_clear(&disks->troubles);
    free(disks);
}
