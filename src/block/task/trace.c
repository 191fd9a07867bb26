/* Reports of single commands, and of where their time went. */
#include "block/task/counters.h"

#define NAME(operation) [SCSI_OP_##operation] = #operation

static const char *const operation_names[UINT8_MAX + 1] = {
    NAME(TEST_UNIT_READY),
    NAME(REQUEST_SENSE),
    NAME(READ_6),
    NAME(WRITE_6),
    NAME(INQUIRY),
    NAME(MODE_SELECT_6),
    NAME(RESERVE_6),
    NAME(RELEASE_6),
    NAME(MODE_SENSE_6),
    NAME(START_STOP_UNIT),
    NAME(SEND_DIAGNOSTIC),
    NAME(PREVENT_ALLOW),
    NAME(READ_CAPACITY_10),
    NAME(READ_10),
    NAME(WRITE_10),
    NAME(WRITE_AND_VERIFY_10),
    NAME(VERIFY_10),
    NAME(PREFETCH_10),
    NAME(SYNCHRONIZE_CACHE_10),
    NAME(READ_DEFECT_DATA_10),
    NAME(WRITE_SAME_10),
    NAME(UNMAP),
    NAME(LOG_SENSE),
    NAME(MODE_SELECT_10),
    NAME(RESERVE_10),
    NAME(RELEASE_10),
    NAME(MODE_SENSE_10),
    NAME(PERSISTENT_RESERVE_IN),
    NAME(PERSISTENT_RESERVE_OUT),
    NAME(COPY_OUT),
    NAME(COPY_IN),
    NAME(READ_16),
    NAME(COMPARE_AND_WRITE),
    NAME(WRITE_16),
    NAME(ORWRITE_16),
    NAME(WRITE_AND_VERIFY_16),
    NAME(VERIFY_16),
    NAME(PREFETCH_16),
    NAME(SYNCHRONIZE_CACHE_16),
    NAME(WRITE_SAME_16),
    NAME(SERVICE_ACTION_IN_16),
    NAME(REPORT_LUNS),
    NAME(MAINTENANCE_IN),
    NAME(MAINTENANCE_OUT),
    NAME(READ_12),
    NAME(WRITE_12),
    NAME(WRITE_AND_VERIFY_12),
    NAME(VERIFY_12),
    NAME(READ_DEFECT_DATA_12),
};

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
        record->state_ns[record->state] =
            loop_now_ns(task->session->shard->loop) - task->arrival_ns;
    }
    for (size_t i = 0; i < WAIT_REASONS; i++)
        record->total_ns += record->state_ns[i];
}

static void report(struct block_task *task, bool is_finished, block_tracer *tracer, void *context) {
    const struct scsi_command *command = task->command;
    const char *name = operation_names[command->cdb[0]];
    struct block_trace_record record = {
        .host = task->session->nexus->id.host_name,
        .disk = task->path->disk ? task->path->disk->name : NULL,
        .operation = name ? name : "UNKNOWN",
        .opcode = command->cdb[0],
        .tag = command->tag,
        .lba = task->start_bytes >> task->path->medium.block_shift,
        .bytes = command->expected_bytes,
        .is_finished = is_finished,
        .was_aborted = task->silent || command->status == SCSI_STATUS_TASK_ABORTED,
        .state = is_finished ? AWAITS_NOTHING : task_state(task),
        .status = command->status,
        .sense = scsi_sense_parse(command->sense, command->sense_bytes),
    };
    scsi_lun_decode(command->lun, &record.lun);
    fill_in_times(task, &record);
    tracer(context, &record);
}

void trace_release(struct block_task *task) {
    const struct server_shard *home = task->session->home;
    if (home->tracer)
        report(task, true, home->tracer, home->tracer_context);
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
