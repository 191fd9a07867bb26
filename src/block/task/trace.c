#include "block/task/trace.h"

#include "block/task/counters.h"

#include <string.h>

void trace_begin(struct block_task *task) {
    task->is_traced = true;
    task->trace = (struct task_trace){.state = AWAITS_NOTHING, .since_ns = monotonic_ns()};
}

void trace_state(struct block_task *task, enum wait_reason state) {
    struct task_trace *trace = &task->trace;
    uint64_t now_ns = monotonic_ns();
    trace->state_ns[trace->state] += now_ns - trace->since_ns;
    trace->since_ns = now_ns;
    trace->state = state;
}

static void fill_in_times(struct block_task *task, struct block_trace_record *record) {
    if (task->is_traced) {
        trace_state(task, record->state);
        memcpy(record->state_ns, task->trace.state_ns, sizeof record->state_ns);
    } else {
        record->state_ns[record->state] = session_now_ns(task->session) - task->arrival_ns;
    }
    for (size_t i = 0; i < WAIT_REASONS; i++)
        record->total_ns += record->state_ns[i];
}

static void report(struct block_task *task, bool is_finished, block_tracer *tracer, void *context) {
    struct block_trace_record record = {
        .host = task->session->nexus->id.host_name,
        .disk = task->path->disk ? task->path->disk->name : NULL,
        .tag = task->tag,
        .lba = task->start_bytes >> task->path->medium.block_shift,
        .is_finished = is_finished,
        .was_aborted = task_is_aborted(task),
        .state = is_finished ? AWAITS_NOTHING : task_wait_reason(task),
    };
    task->session->front_end->describe(task, &record);
    fill_in_times(task, &record);
    tracer(context, &record);
}

void trace_release(struct block_task *task) {
    const struct server_shard *shard = task->session->server_shard;
    if (shard->tracer)
        report(task, true, shard->tracer, shard->tracer_context);
}

void block_trace(struct block_server *server, const struct shard *shard, block_tracer *tracer,
                 void *context) {
    server->shards[shard->index].tracer = tracer;
    server->shards[shard->index].tracer_context = context;
}

void block_list_commands(struct block_server *server, const struct shard *shard,
                         block_tracer *tracer, void *context) {
    list_each (node, &server->shards[shard->index].sessions) {
        struct block_session *session = container_of(node, struct block_session, node);
        for (uint32_t i = 0; i < session->used_tasks; i++)
            if (session->tasks[i].command)
                report(&session->tasks[i], false, tracer, context);
    }
}
