#include "scsi/counters.h"

enum { FIRST_OCTAVE = 10, COMMANDS_PER_CLOCK_READING = 16 };

static unsigned latency_bucket(uint64_t latency_ns) {
    if (latency_ns >> FIRST_OCTAVE == 0)
        return 0;
    unsigned octave = 63U - (unsigned)__builtin_clzll(latency_ns);
    unsigned quarter = latency_ns >> (octave - 2) & 3;
    return min32(1 + 4 * (octave - FIRST_OCTAVE) + quarter, SCSI_LATENCY_BUCKETS - 1);
}

uint64_t scsi_latency_limit_ns(unsigned bucket) {
    if (bucket >= SCSI_LATENCY_BUCKETS - 1)
        return UINT64_MAX;
    return (uint64_t)(4 + bucket % 4) << (FIRST_OCTAVE - 2 + bucket / 4);
}

/* The loop's clock stands still during a turn, and reading the real one for every command of a
 * batch would cost a few percent. */
static uint64_t recent_ns(struct scsi_session *session) {
    if (session->clock_ns < loop_now_ns(session->shard->loop) ||
        ++session->clock_uses % COMMANDS_PER_CLOCK_READING == 0)
        session->clock_ns = monotonic_ns();
    return session->clock_ns;
}

static inline void count_traffic(struct scsi_traffic *traffic, const struct scsi_task *task) {
    const struct scsi_command *command = task->command;
    if (task->kind == TASK_READ) {
        traffic->reads++;
        traffic->read_bytes += task->moved_bytes;
    } else if (task->kind == TASK_WRITE) {
        traffic->writes++;
        traffic->written_bytes += task->stored_bytes;
    } else {
        traffic->other_commands++;
    }
    if (task->silent || command->status == SCSI_STATUS_TASK_ABORTED)
        traffic->aborts++;
    else if (command->sense_bytes)
        traffic->errors += scsi_sense_key(scsi_sense_parse(command->sense, command->sense_bytes)) !=
                           SCSI_KEY_UNIT_ATTENTION;
}

void count_release(struct scsi_task *task) {
    struct scsi_counts *counts = task->path->counts;
    count_traffic(&task->session->traffic, task);
    if (!counts)
        return;
    uint64_t latency_ns = max64(recent_ns(task->session), task->arrival_ns) - task->arrival_ns;
    count_traffic(&counts->traffic, task);
    counts->latency_ns += latency_ns;
    counts->latencies[latency_bucket(latency_ns)]++;
}

void scsi_disk_count(const struct scsi_disk *disk, const struct shard *shard,
                     struct scsi_counts *sum) {
    const struct scsi_counts *counts = disk->sides[shard->index].counts;
    if (!counts)
        return;
    sum->traffic.reads += counts->traffic.reads;
    sum->traffic.writes += counts->traffic.writes;
    sum->traffic.other_commands += counts->traffic.other_commands;
    sum->traffic.read_bytes += counts->traffic.read_bytes;
    sum->traffic.written_bytes += counts->traffic.written_bytes;
    sum->traffic.errors += counts->traffic.errors;
    sum->traffic.aborts += counts->traffic.aborts;
    sum->latency_ns += counts->latency_ns;
    for (size_t i = 0; i < SCSI_LATENCY_BUCKETS; i++)
        sum->latencies[i] += counts->latencies[i];
}

uint64_t scsi_disk_silence_ns(const struct scsi_disk *disk, const struct shard *shard) {
    const struct disk_shard *side = &disk->sides[shard->index];
    return side->store_count ? loop_now_ns(shard->loop) - side->progress_ns : 0;
}

enum scsi_task_state task_state(const struct scsi_task *task) {
    if (task->access.state == ACCESS_IN_STORE ||
        (list_is_linked(&task->wait_node) && task->waits_in == &task->session->following_tasks))
        return SCSI_AWAITS_STORE;
    if (task->stepping)
        return SCSI_AWAITS_HOST;
    if (!task->enabled)
        return SCSI_AWAITS_ORDER;
    if (list_is_linked(&task->waiter.node) ||
        (list_is_linked(&task->wait_node) && task->waits_in == &task->path->hungry_tasks))
        return SCSI_AWAITS_MEMORY;
    return SCSI_AWAITS_BARRIER;
}

const char *scsi_task_state_name(enum scsi_task_state state) {
    static const char *const names[SCSI_TASK_STATES] = {
        [SCSI_AWAITS_STORE] = "store",   [SCSI_AWAITS_HOST] = "host",
        [SCSI_AWAITS_MEMORY] = "memory", [SCSI_AWAITS_BARRIER] = "barrier",
        [SCSI_AWAITS_ORDER] = "order",   [SCSI_RUNS] = "running",
    };
    return names[state];
}

void scsi_session_describe(const struct scsi_session *session, struct scsi_session_report *report) {
    *report = (struct scsi_session_report){.traffic = session->traffic};
    for (uint32_t i = 0; i < session->used_tasks; i++)
        if (session->tasks[i].command)
            report->tasks[task_state(&session->tasks[i])]++;
}

void scsi_session_list_caching(const struct scsi_session *session, scsi_cache_visitor *visit,
                               void *context) {
    list_each (node, &session->written_paths) {
        struct path *path = container_of(node, struct path, written_node);
        path_update(path);
        if (!path->passthrough)
            visit(context, path->disk->name, path->write_cache);
    }
}
