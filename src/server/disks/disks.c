/* Each disk is a state machine that runs one step at a time. A caller sets the desired state or a
 * `wants_` flag and calls `advance`. choose_step picks the next step from those, and the end of
 * each step advances again, until there is nothing left to do. */
#include "server/disks/disks.h"

#include "base/log.h"
#include "base/path.h"
#include "base/text.h"
#include "server/disks/faults.h"
#include "server/disks/open.h"
#include "store/cluster.h"
#include "store/file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { DISK_THREADS_MAX = 32 };
/* Periodic checks take turns, and have this many threads more. So however many of them hang, a
 * command finds a free thread, and does not find its own disk queued behind them. */
enum { CHECKS_MAX = 32 };
/* Added to the time between checks, so that their cost does not grow with the number of disks. */
#define CHECK_DELAY_PER_DISK_NS (10 * MILLISECOND_NS)

struct disk_state;

/* One operation on a disk: `run` on a worker or `call` on a shard, then `finish` on the main
 * thread. */
struct disk_step {
    void (*run)(struct disk_state *state);
    disk_call_function *call;
    void (*finish)(struct disk_state *state);
};

struct disk_state {
    struct disk disk;
    struct disks *all;
    struct list_node node, check_node;
    bool is_being_checked;
    bool wants_open, wants_flush, wants_clear, wants_measure, wants_extend, had_last_flush;
    bool wants_accept;
    bool wants_destroy;    /* it then holds a reference to the owner of its `config` */
    uint64_t wanted_bytes; /* by disk_grow */
    bool is_lost; /* It has a fault or has left its cluster, so its store must be closed. */

    /* While a step is running, only that step may touch these. */
    const struct disk_step *step;
    const struct config_disk *config; /* with a reference to its owner */
    uint64_t least_bytes;
    struct store *store;
    struct job job;
    struct disk_call call;
    uint64_t size_bytes;
    int64_t allocated_bytes;
    uint64_t saved_bytes; /* the size in its record */
    struct error *fault;  /* why it must not be opened, or NULL */
    bool accepts;
    int code;
    struct error *failure;
};

struct disks {
    const struct runtime *runtime;
    /* The last flushes have their own queue, so that hung opens cannot hold them up. */
    struct work_queue work_queue, flush_work_queue;
    struct timer check, watch_clusters;
    bool is_stopping;
    struct list all, faults, awaiting_check;
    size_t count, file_count, busy_count, pin_count, check_count;
};

static struct disk_state *state_of(const struct disk *disk) {
    return container_of(disk, struct disk_state, disk);
}

static const char *name_of(const struct disk_state *state) {
    return state->disk.config->name.text;
}

static bool is_open_file(const struct disk_state *state) {
    return state->disk.is_online && state->disk.config->kind == DISK_FILE;
}

static bool is_retried(const struct disk_state *state) {
    return state->all->runtime->retries || state->disk.config->is_provisioned;
}

static void keep_failure(struct disk_state *state, const struct error *error) {
    state->failure = malloc(sizeof *error);
    if (state->failure)
        *state->failure = *error;
}

/* Makes the step's result the disk's `failure`. True if it differs from the last, so that a retry
 * which fails in the same way is not logged again. */
static bool publish_failure(struct disk_state *state) {
    struct error *old = state->disk.failure, *new = state->failure;
    bool is_new = new && (!old || strcmp(old->message, new->message) != 0);
    state->disk.failure = new;
    state->failure = NULL;
    free(old);
    return is_new;
}

/* Adds advice to the errors that `penstock accept` overrules. A file in an image format (ENOEXEC)
 * gets none if it was named on the command line, because the server then exits. */
static void append_remedy(struct error *error, const struct disk_state *state,
                          const struct config_disk *config, bool arose_while_served) {
    const char *otherwise =
        arose_while_served ? "; put that right and restart the server, or" : "; put that right, or";
    if (error->code == ENOEXEC && is_retried(state))
        otherwise = ", or";
    else if (error->code != EMEDIUMTYPE)
        return;
    struct error cause = *error;
    fail(error, cause.code, "%.320s%s serve it as it is with 'penstock accept %.100s'",
         cause.message, otherwise, config->name.text);
}

/* True if the store has stopped serving. Then the disk goes offline, and stays so. */
static bool detect_fault(struct disk_state *state) {
    struct error cause;
    enum file_fault kind =
        is_open_file(state) ? file_store_fault(state->store, &cause) : FILE_HEALTHY;
    if (kind == FILE_HEALTHY || state->is_lost)
        return kind != FILE_HEALTHY;
    struct error advice = cause;
    append_remedy(&advice, state, state->disk.config, true);
    log_error("the disk '%s' is offline: %s", name_of(state), advice.message);
    disk_faults_add(&state->all->faults, &state->disk, kind, &cause);
    free(state->disk.failure);
    state->disk.failure = malloc(sizeof advice);
    if (state->disk.failure)
        *state->disk.failure = advice;
    state->is_lost = true;
    return true;
}

static void schedule_check(struct disks *disks) {
    if (!disks->check.running && !disks->is_stopping)
        timer_start(disks->runtime->control, &disks->check,
                    RETRY_NS + disks->count * CHECK_DELAY_PER_DISK_NS);
}

static void close_store(struct disk_state *state) {
    if (state->store)
        state->store->operations->close(state->store);
    state->store = NULL;
}

/* Records a file that has replaced the disk's own, so that a restart does not serve it either. */
static void note_replacement(struct disk_state *state) {
    if (state->config->kind == DISK_FILE && file_store_was_replaced(state->store))
        medium_note_replacement(&state->all->runtime->state, &state->disk.identity, state->config);
}

static void run_close(struct disk_state *state) {
    note_replacement(state);
    close_store(state);
}

static void save_medium(struct disk_state *state, const struct medium_record *record) {
    bool is_saved = medium_save(&state->all->runtime->state, &state->disk.identity, record);
    state->saved_bytes = is_saved ? record->size_bytes : 0;
}

static void measure_allocation(struct disk_state *state) {
    state->allocated_bytes =
        state->config->kind == DISK_FILE ? file_store_allocated_bytes(state->store) : -1;
}

/* A RAM disk that was taken offline still has its store, and needs no record. */
static bool open_and_attach(struct disk_state *state, struct error *error) {
    const struct runtime *runtime = state->all->runtime;
    const struct config_disk *config = state->config;
    struct medium_record known = {0};
    if (config->kind != DISK_RAM &&
        !medium_load(&runtime->state, &state->disk.identity, &known, error)) {
        bool accepts_damaged_record = state->accepts && error->code == EMEDIUMTYPE;
        if (!accepts_damaged_record)
            return false;
    }
    if (!state->store)
        state->store = disk_open_store(runtime, config, &known, state->accepts, error);
    if (!state->store || !block_disk_attach(state->disk.block, state->store, error))
        return false;
    measure_allocation(state);
    struct medium_record found = medium_of(config, state->store);
    state->saved_bytes = known.size_bytes;
    if (config->kind != DISK_RAM && !medium_equals(&known, &found))
        save_medium(state, &found);
    return true;
}

static void run_open(struct disk_state *state) {
    struct error error = state->fault ? *state->fault : (struct error){0};
    if (!state->fault && open_and_attach(state, &error))
        return;
    close_store(state);
    keep_failure(state, &error);
}

static void finish_open(struct disk_state *state) {
    struct disk *disk = &state->disk;
    const struct store *store = state->store;
    bool had_failed = disk->failure != NULL, retries = is_retried(state);
    if (state->failure && !disk->is_on_trial)
        append_remedy(state->failure, state, state->config, state->fault != NULL);
    free(state->fault);
    state->fault = NULL;
    if (publish_failure(state) && !disk->is_on_trial && (retries || disk_awaits_acceptance(disk)))
        log_warning("the disk '%s' is offline, and will be retried: %s", name_of(state),
                    disk->failure->message);
    if (!store) {
        schedule_check(state->all);
        return;
    }
    disk->is_online = true;
    disk->is_block_device = store->is_block_device;
    state->wants_accept = false; /* it would otherwise apply to some later change */
    disk->flush_code = 0;
    disk->cluster = store->cluster;
    if (disk->cluster && !state->all->watch_clusters.running)
        timer_start(state->all->runtime->control, &state->all->watch_clusters, RETRY_NS);
    disk->size_bytes = store->size_bytes;
    disk->allocated_bytes = state->allocated_bytes;
    uint32_t block_bytes = max32(disk->config->options.block_bytes, max32(store->block_bytes, 1));
    if (store->size_bytes % block_bytes != 0)
        log_warning("the last %u bytes of the disk '%s' are less than a block, and are not served",
                    (unsigned)(store->size_bytes % block_bytes), name_of(state));
    if (had_failed)
        log_info("the disk '%s' is online", name_of(state));
}

/* Growth is recorded before hosts learn of it. */
static void run_measure(struct disk_state *state) {
    const struct config_disk *config = state->config;
    uint64_t limit_bytes = config->capacity.text ? config->size_bytes : UINT64_MAX;
    measure_allocation(state);
    if (state->store->cluster)
        state->size_bytes = state->store->cluster->size_bytes;
    else if (file_store_measure(state->store, limit_bytes, &state->size_bytes) != 0)
        state->size_bytes = 0;
    if (state->size_bytes <= state->saved_bytes)
        return;
    struct medium_record record = medium_of(config, state->store);
    record.size_bytes = state->size_bytes;
    save_medium(state, &record);
}

static void finish_measure(struct disk_state *state) {
    uint64_t size_bytes = state->size_bytes;
    state->disk.allocated_bytes = state->allocated_bytes;
    if (size_bytes <= state->disk.size_bytes)
        return;
    block_disk_grow(state->disk.block, size_bytes);
    log_info("the disk '%s' has grown to %s", name_of(state), size_text(size_bytes).text);
    state->disk.size_bytes = size_bytes;
}

static void run_extend(struct disk_state *state) {
    const struct config_disk *config = state->config;
    struct error error;
    if ((config->may_create &&
         !disk_record_creation(&state->all->runtime->state, config->location, &error)) ||
        !file_store_extend(state->store, state->least_bytes, &error))
        keep_failure(state, &error);
    run_measure(state);
}

static void finish_extend(struct disk_state *state) {
    if (publish_failure(state))
        log_error("the disk '%s' did not grow: %s", name_of(state), state->disk.failure->message);
    finish_measure(state);
}

static void run_sync(struct disk_state *state) {
    state->code = file_store_sync(state->store);
    note_replacement(state);
}

static void finish_flush(struct disk_state *state) {
    state->disk.flush_code = state->code;
}

/* A damaged reservation file may have been all that kept it offline. */
static void finish_clear(struct disk_state *state) {
    state->disk.clear_code = state->code;
    state->wants_open = true;
}

const char *disk_kind_word(const struct disk *disk) {
    const struct config_disk *config = disk->config;
    /* Until a disk has been online, only its path can tell. */
    if (config->kind == DISK_FILE &&
        (disk->size_bytes ? disk->is_block_device : is_device_path(config->location)))
        return "device";
    return choice_word(disk_kind_choices, config->kind);
}

const char *flush_failure_text(int code) {
    return code == EMEDIUMTYPE ? "its file or device was cut, deleted or replaced"
                               : errno_text(code);
}

static void finish_detach(struct disk_state *state) {
    finish_flush(state);
    detect_fault(state);
    state->disk.is_online = false;
    state->disk.cluster = NULL;
    if (state->code && !state->is_lost)
        log_error("the disk '%s' was not flushed: %s", name_of(state),
                  flush_failure_text(state->code));
}

static void finish_close(struct disk_state *state) {
    state->wants_open |= state->is_lost;
    state->is_lost = false;
}

static const struct disk_step opening = {.run = run_open, .finish = finish_open},
                              measuring = {.run = run_measure, .finish = finish_measure},
                              extending = {.run = run_extend, .finish = finish_extend},
                              flushing = {.call = block_disk_flush, .finish = finish_flush},
                              last_flush = {.run = run_sync, .finish = finish_flush},
                              detaching = {.call = block_disk_detach, .finish = finish_detach},
                              clearing = {.call = block_disk_clear_reservations,
                                          .finish = finish_clear},
                              closing = {.run = run_close, .finish = finish_close};

static bool take(bool *request) {
    bool was_requested = *request;
    *request = false;
    return was_requested;
}

/* Returns the opening step, or NULL without memory. The next check then tries again. */
static const struct disk_step *prepare_opening(struct disk_state *state) {
    struct list *faults = &state->all->faults;
    state->accepts = take(&state->wants_accept);
    if (state->accepts)
        disk_faults_forget(faults, &state->disk, false);
    const struct error *fault = disk_faults_find(faults, &state->disk);
    if (!fault)
        return &opening;
    state->fault = malloc(sizeof *fault);
    if (!state->fault)
        return NULL;
    *state->fault = *fault;
    return &opening;
}

static const struct disk_step *choose_step(struct disk_state *state) {
    const struct disk *disk = &state->disk;
    if (!state->all->is_stopping)
        detect_fault(state);
    /* A Ceph disk is closed properly at a stop. Otherwise the other gateways would have to wait for
     * its lease to end, and fence it. */
    if (state->is_lost || (state->all->is_stopping && disk->config->kind == DISK_RBD)) {
        if (disk->is_online)
            return &detaching;
        return state->store && !disk->pin_count ? &closing : NULL;
    }
    if (state->all->is_stopping) {
        if (!is_open_file(state) || state->had_last_flush)
            return NULL;
        state->had_last_flush = true;
        return &last_flush;
    }
    if (take(&state->wants_clear))
        return &clearing;
    if (disk->desired_state != DISK_SERVED) {
        bool keeps_content = disk->desired_state == DISK_OFFLINE && disk->config->kind == DISK_RAM;
        if (disk->is_online)
            return &detaching;
        return state->store && !keeps_content && !disk->pin_count ? &closing : NULL;
    }
    if (!disk->is_online)
        return take(&state->wants_open) ? prepare_opening(state) : NULL;
    if (take(&state->wants_flush))
        return &flushing;
    if (disk->cluster && disk->cluster->size_bytes > disk->size_bytes)
        return &measuring;
    if (take(&state->wants_extend) && is_open_file(state)) {
        state->least_bytes = max64(disk->config->size_bytes, state->wanted_bytes);
        state->wanted_bytes = 0;
        return &extending;
    }
    return take(&state->wants_measure) && is_open_file(state) ? &measuring : NULL;
}

static void advance(struct disk_state *state) {
    struct disks *disks = state->all;
    if (state->step)
        return;
    state->step = choose_step(state);
    if (!state->step)
        return;
    disks->busy_count++;
    state->config = state->disk.config;
    config_retain(state->config->owner);
    if (state->step->call)
        reactors_call_disk(disks->runtime->reactors, &state->call, state->step->call,
                           state->disk.block);
    else
        job_submit(state->step == &last_flush ? &disks->flush_work_queue : &disks->work_queue,
                   disks->runtime->control, &state->job);
}

static void free_disk(struct disk_state *state) {
    struct disk *disk = &state->disk;
    struct config *owner = disk->config->owner;
    list_remove(&state->node);
    list_remove(&state->check_node);
    state->all->count--;
    state->all->file_count -= disk->config->kind == DISK_FILE;
    block_disk_destroy(disk->block);
    close_store(state);
    free(disk->failure);
    free(state);
    config_destroy(owner);
}

static void start_checks(struct disks *disks) {
    while (disks->check_count < CHECKS_MAX && !list_is_empty(&disks->awaiting_check)) {
        struct disk_state *state =
            container_of(list_pop(&disks->awaiting_check), struct disk_state, check_node);
        state->wants_measure = true;
        if (state->step)
            continue;
        state->wants_open = true;
        advance(state);
        state->is_being_checked = state->step != NULL;
        disks->check_count += state->is_being_checked;
    }
}

static void finish_step(struct disk_state *state) {
    struct disks *disks = state->all;
    if (state->step->finish)
        state->step->finish(state);
    state->step = NULL;
    disks->busy_count--;
    disks->check_count -= take(&state->is_being_checked);
    config_destroy(state->config->owner);
    advance(state);
    if (state->wants_destroy && !state->step)
        free_disk(state);
    start_checks(disks);
}

static void run_job(struct job *job) {
    struct disk_state *state = container_of(job, struct disk_state, job);
    state->step->run(state);
}

static void finish_job(struct job *job) {
    finish_step(container_of(job, struct disk_state, job));
}

static void finish_call(struct disk_call *call) {
    struct disk_state *state = container_of(call, struct disk_state, call);
    state->code = call->code;
    finish_step(state);
}

/* A fault needs no thread to be noticed, so it does not wait for the disk's turn. */
static void check_disks(struct disks *disks) {
    list_each (node, &disks->all) {
        struct disk_state *state = container_of(node, struct disk_state, node);
        advance(state);
        if (!list_is_linked(&state->check_node))
            list_append(&disks->awaiting_check, &state->check_node);
    }
    start_checks(disks);
}

/* The check that follows the last host's departure still measures, to find what that host wrote. */
static void check_again(struct timer *timer) {
    struct disks *disks = container_of(timer, struct disks, check);
    check_disks(disks);
    if (disks->file_count > 0 && reactors_have_peers(disks->runtime->reactors))
        schedule_check(disks);
}

static void watch_clusters(struct timer *timer) {
    struct disks *disks = container_of(timer, struct disks, watch_clusters);
    list_each (node, &disks->all) {
        struct disk_state *state = container_of(node, struct disk_state, node);
        if (!state->disk.cluster)
            continue;
        timer_start(disks->runtime->control, timer, RETRY_NS);
        block_disk_note_lease(state->disk.block,
                              state->disk.cluster->operations->holds_lease(state->disk.cluster));
        if (!state->is_lost && state->disk.cluster->is_lost) {
            log_warning("the disk '%s' has lost its place among the gateways, and will be reopened",
                        name_of(state));
            state->is_lost = true;
        }
        advance(state);
    }
}

void disks_check_soon(struct disks *disks) {
    if (disks->file_count == 0 || disks->check.running)
        return;
    check_disks(disks);
    schedule_check(disks);
}

void disk_set_desired_state(struct disk *disk, enum disk_desired_state desired_state) {
    struct disk_state *state = state_of(disk);
    disk->desired_state = desired_state;
    state->wants_open = true;
    advance(state);
    if (reactors_have_peers(state->all->runtime->reactors))
        schedule_check(state->all);
}

void disk_accept(struct disk *disk) {
    state_of(disk)->wants_accept = disk_has_fault(disk) || !disk->is_online;
    disk_set_desired_state(disk, DISK_SERVED);
}

void disk_forget_failed_flush(struct disk *disk) {
    disk_faults_forget(&state_of(disk)->all->faults, disk, true);
}

void disk_forget_faults(struct disk *disk) {
    disk_faults_forget(&state_of(disk)->all->faults, disk, false);
}

bool disk_has_failed_flush(const struct disk *disk, struct error *cause) {
    const struct disk_state *state = state_of(disk);
    const struct error *fault = disk_faults_find_failed_flush(&state->all->faults, disk);
    if (fault)
        *cause = *fault;
    else if (is_open_file(state) && (state->step || disk->flush_code))
        fail(cause, EIO,
             "its last flush before the restart failed (%s), so cached writes may be lost; check "
             "its device, and then run 'penstock offline' and 'penstock online'",
             state->step ? "it did not answer" : flush_failure_text(disk->flush_code));
    else
        return false;
    return true;
}

void disk_note_failed_flush(struct disk *disk, const char *cause) {
    struct error error;
    fail(&error, EIO, "%s", cause);
    if (disk->config->location)
        disk_faults_add(&state_of(disk)->all->faults, disk, FILE_SYNC_FAILED, &error);
}

bool disk_has_fault(struct disk *disk) {
    struct disk_state *state = state_of(disk);
    bool has_fault = detect_fault(state);
    if (has_fault)
        advance(state);
    return has_fault;
}

bool disk_awaits_acceptance(const struct disk *disk) {
    return !disk->is_online && disk->failure && disk->failure->code == EMEDIUMTYPE;
}

void disk_flush(struct disk *disk) {
    state_of(disk)->wants_flush = true;
    advance(state_of(disk));
}

void disk_clear_reservations(struct disk *disk) {
    state_of(disk)->wants_clear = true;
    advance(state_of(disk));
}

void disk_extend(struct disk *disk) {
    state_of(disk)->wants_extend = true;
    advance(state_of(disk));
}

void disk_grow(struct disk *disk, uint64_t least_bytes) {
    state_of(disk)->wanted_bytes = least_bytes;
    disk_extend(disk);
}

struct store *disk_pin(struct disk *disk, const char *pinned_for) {
    struct disk_state *state = state_of(disk);
    if (!disk->is_online || disk->desired_state != DISK_SERVED || state->step == &detaching ||
        disk_has_fault(disk) || state->is_lost)
        return NULL;
    bool differs = disk->pin_count > 0 && strcmp(disk->pinned_for, pinned_for) != 0;
    disk->pinned_for = differs ? "frozen or being cloned" : pinned_for;
    disk->pin_count++;
    state->all->pin_count++;
    return state->store;
}

void disk_unpin(struct disk *disk) {
    disk->pin_count--;
    state_of(disk)->all->pin_count--;
    advance(state_of(disk));
}

bool disk_check_unpinned(const struct disk *disk, struct error *error) {
    return disk->pin_count == 0 ||
           fail(error, EBUSY, "the disk '%s' is %s; wait for that command, or interrupt it",
                disk->config->name.text, disk->pinned_for);
}

bool disk_is_idle(const struct disk *disk) {
    return !state_of(disk)->step;
}

bool disks_are_idle(const struct disks *disks) {
    return disks->busy_count == 0 && !(disks->is_stopping && disks->pin_count > 0);
}

bool disks_have_finished_opening(const struct disks *disks) {
    list_each (node, &disks->all) {
        const struct disk_state *state = container_of(node, struct disk_state, node);
        if (state->disk.desired_state == DISK_REMOVED)
            continue;
        bool is_retrying_ceph =
            state->step == &opening && state->disk.failure && state->disk.config->kind == DISK_RBD;
        if (state->step && !is_retrying_ceph)
            return false;
    }
    return true;
}

void disks_stop(struct disks *disks) {
    disks->is_stopping = true;
    timer_cancel(disks->runtime->control, &disks->check);
    list_each (node, &disks->all)
        advance(container_of(node, struct disk_state, node));
}

bool disks_report_flush(const struct disks *disks) {
    bool all_flushed = !disk_faults_log_failed_flushes(&disks->faults);
    list_each (node, &disks->all) {
        const struct disk_state *state = container_of(node, struct disk_state, node);
        if (!is_open_file(state) || (!state->step && state->disk.flush_code == 0))
            continue;
        log_error("the disk '%s' was not flushed: %s", name_of(state),
                  state->step ? "it does not answer" : flush_failure_text(state->disk.flush_code));
        all_flushed = false;
    }
    return all_flushed;
}

struct disk *disk_create(struct disks *disks, const struct config_disk *config,
                         struct error *error) {
    struct disk_state *state = malloc(sizeof *state);
    if (!state) {
        fail_for_memory(error);
        return NULL;
    }
    *state = (struct disk_state){
        .disk = {.config = config,
                 .identity = identify_disk(config, disks->runtime->state.server_id)},
        .all = disks,
        .job = {.run = run_job, .done = finish_job},
        .call.done = finish_call,
    };
    state->disk.block = disk_create_block(disks->runtime, config, &state->disk.identity, error);
    if (!state->disk.block) {
        free(state);
        return NULL;
    }
    list_append(&disks->all, &state->node);
    disks->count++;
    disks->file_count += config->kind == DISK_FILE;
    return &state->disk;
}

void disk_destroy(struct disk *disk) {
    struct disk_state *state = state_of(disk);
    config_retain(disk->config->owner);
    state->wants_destroy = true;
    if (!state->step)
        free_disk(state);
}

struct disks *disks_create(const struct runtime *runtime, struct error *error) {
    disks_make_state_directories(runtime);
    struct disks *disks = calloc(1, sizeof *disks);
    if (!disks) {
        fail_for_memory(error);
        return NULL;
    }
    disks->runtime = runtime;
    disks->check.expired = check_again;
    disks->watch_clusters.expired = watch_clusters;
    list_init(&disks->all);
    list_init(&disks->faults);
    list_init(&disks->awaiting_check);
    work_queue_init(&disks->work_queue, runtime->workers, DISK_THREADS_MAX + CHECKS_MAX);
    work_queue_init(&disks->flush_work_queue, runtime->workers, DISK_THREADS_MAX);
    return disks;
}

void disks_destroy(struct disks *disks) {
    timer_cancel(disks->runtime->control, &disks->check);
    timer_cancel(disks->runtime->control, &disks->watch_clusters);
    disk_faults_clear(&disks->faults);
    free(disks);
}
