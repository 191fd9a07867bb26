/* The steps of a change, from last to first. Those on a worker block; the rest run on the shard. */
#include "block/control/state_change.h"

#include "base/log.h"
#include "block/state/cluster_record.h"
#include "block/state/reservation_file.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdlib.h>

static struct state_change *change_of_job(struct job *job) {
    return container_of(job, struct state_change, job);
}

static struct state_change *change_of_barrier(const struct barrier *barrier) {
    return container_of(barrier, struct state_change, barrier);
}

static void run_job(struct state_change *change, struct work_queue *queue,
                    void (*run)(struct job *), void (*done)(struct job *)) {
    change->job = (struct job){.run = run, .done = done};
    job_submit(queue, change->barrier.shard->loop, &change->job);
}

static void note_failure(struct state_change *change, int code, const char *what) {
    change->code = code;
    if (code)
        log_error("disk %s: cannot %s: %s", change->barrier.disk->name, what, errno_text(code));
}

static void finish_part(struct state_change *change) {
    if (--change->pending_count)
        return;
    struct draft *draft = change->draft;
    free(change->next);
    free(change->record.bytes);
    change->done(change);
    draft_destroy(draft);
}

static void left_barrier(struct barrier *barrier) {
    finish_part(change_of_barrier(barrier));
}

static void announced(struct job *job) {
    finish_part(change_of_job(job));
}

static int send_announcement(const struct state_change *change) {
    struct cluster *cluster = change->cluster;
    if (change->is_refused) /* an empty one only makes the others load the record */
        return cluster->operations->announce(cluster, NULL, 0);
    size_t length_bytes = 0;
    uint8_t *bytes = announcement_encode(change->draft, &length_bytes);
    int code = bytes ? cluster->operations->announce(cluster, bytes, length_bytes) : ENOMEM;
    free(bytes);
    return code;
}

static void announce(struct job *job) {
    struct state_change *change = change_of_job(job);
    note_failure(change, send_announcement(change), "reach the other gateways");
    atomic_store(&change->barrier.disk->owes_announcement, change->code != 0);
}

/* A detachment leaves the cluster through the same work queue. This is queued from inside the
 * barrier, so that it always comes first. */
static void start_announcing(struct state_change *change) {
    change->pending_count++;
    run_job(change, &change->barrier.disk->announce_queue, announce, announced);
}

static enum abort_manner abort_preempted(const struct barrier *barrier, const struct path *path) {
    bool is_preempted = draft_aborts_nexus(change_of_barrier(barrier)->draft, path->itl);
    return is_preempted ? ABORT_WITH_STATUS : ABORT_NONE;
}

static void publish(struct state_change *change) {
    struct barrier *barrier = &change->barrier;
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    if (change->cluster)
        disk->record_generation = change->record.generation + 1;
    draft_publish(disk, change->draft, change->next);
    draft_raise_events(disk, change->draft, change->nexus);
    server_unlock(disk->server);
    change->next = NULL;
    if (change->cluster)
        start_announcing(change);
    if (change->draft->notice.aborts_preempted)
        barrier->aborts = abort_preempted;
    /* A reset also aborts again here. A command that arrived after its first round of aborts was
     * admitted before the reset's event was raised. */
    if (barrier->aborts) {
        barrier->entered = barrier_leave;
        barrier_sweep(barrier);
    } else {
        barrier_leave(barrier);
    }
}

static void start_loading(struct state_change *change);

static void stored(struct job *job) {
    struct state_change *change = change_of_job(job);
    if (change->code == ESTALE && change->cluster)
        start_loading(change);
    else if (change->code)
        barrier_leave(&change->barrier);
    else
        publish(change);
}

static void update_file(struct job *job) {
    struct state_change *change = change_of_job(job);
    const struct block_disk *disk = change->barrier.disk;
    struct error error;
    bool is_stored = change->next->persistent
                         ? reservations_save(disk->reservation_path, change->next, &error)
                         : state_file_remove(disk->reservation_path, &error);
    if (is_stored)
        return;
    change->code = error.code ? error.code : EIO;
    log_error("disk %s: its reservations are unchanged: %s", disk->name, error.message);
}

static void swap_record(struct job *job) {
    struct state_change *change = change_of_job(job);
    struct cluster_record *record = &change->record;
    free(record->bytes);
    record->bytes = record_encode(change->draft, &record->length_bytes);
    change->code =
        record->bytes ? change->cluster->operations->swap(change->cluster, record) : ENOMEM;
    if (change->code != ESTALE)
        note_failure(change, change->code, "store its shared state");
}

static void refuse(struct state_change *change) {
    /* The host may be repeating a change that was stored but never announced, by this gateway or by
     * one that has since died. It must not get its answer before every gateway knows of that. */
    if (change->cluster && (change->record.generation != change->known_generation ||
                            atomic_load(&change->barrier.disk->owes_announcement)))
        start_announcing(change);
    barrier_leave(&change->barrier);
}

static void edit(struct state_change *change) {
    struct block_disk *disk = change->barrier.disk;
    struct draft *draft = change->draft;
    bool may_have_file = draft->reservations->persistent || change->has_unread_file;
    change->is_refused = !change->edit(change, draft);
    if (change->is_refused) {
        refuse(change);
        return;
    }
    if (draft->edits_reservations && !(change->next = reservations_copy(draft->reservations)))
        change->code = ENOMEM;
    else if (disk->is_shared && !change->cluster) /* even a reset must reach the others */
        change->code = ENOTCONN;
    if (change->next && change->next->count > 0 && disk->keeps_every_reservation)
        change->next->persistent = true;

    if (change->code)
        barrier_leave(&change->barrier);
    else if (change->cluster)
        run_job(change, &disk->save_queue, swap_record, stored);
    else if (change->next && disk->reservation_path && (may_have_file || change->next->persistent))
        run_job(change, &disk->save_queue, update_file, stored);
    else
        publish(change);
}

static void loaded(struct job *job) {
    struct state_change *change = change_of_job(job);
    struct block_disk *disk = change->barrier.disk;
    if (!change->code) {
        server_lock(disk->server);
        if (!draft_adopt(disk, change->draft, change->record.generation))
            change->code = ENOMEM;
        change->draft->is_reserved = disk->is_reserved; /* its nexus may have ended */
        server_unlock(disk->server);
    }
    if (change->code)
        barrier_leave(&change->barrier);
    else
        edit(change);
}

static void load_record(struct job *job) {
    struct state_change *change = change_of_job(job);
    struct error error;
    note_failure(change, change->cluster->operations->load(change->cluster, &change->record),
                 "read its shared state");
    if (!change->code && !record_decode(&change->record, change->draft, &error)) {
        change->code = error.code;
        log_error("disk %s: %s", change->barrier.disk->name, error.message);
    }
}

static void start_loading(struct state_change *change) {
    free(change->next);
    free(change->record.bytes);
    change->next = NULL;
    change->record = (struct cluster_record){0};
    run_job(change, &change->barrier.disk->save_queue, load_record, loaded);
}

static void entered_barrier(struct barrier *barrier) {
    struct state_change *change = change_of_barrier(barrier);
    struct block_disk *disk = barrier->disk;
    change->draft = draft_create();
    if (!change->draft) {
        change->code = ENOMEM;
        barrier_leave(barrier);
        return;
    }
    server_lock(disk->server);
    change->cluster = disk->store ? disk->cluster : NULL;
    change->known_generation = disk->record_generation;
    change->has_unread_file = !disk->reservations;
    draft_copy_from_disk(disk, change->draft);
    server_unlock(disk->server);
    if (change->cluster)
        start_loading(change);
    else
        edit(change);
}

void state_change_start_with_lock(struct state_change *change) {
    change->barrier.entered = entered_barrier;
    change->barrier.left = left_barrier;
    change->pending_count = 1;
    barrier_enter_with_lock(&change->barrier);
}

void state_change_start(struct state_change *change) {
    struct block_server *server = change->barrier.disk->server;
    server_lock(server);
    state_change_start_with_lock(change);
    server_unlock(server);
}
