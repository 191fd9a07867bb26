/* The TCP data mover: its life, and what it sends. */
#include "iscsi/target/tcp.h"

#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define POOL_BYTES (16 * MIB) /* address space: only what is used becomes resident */

static void text_sent(UNUSED struct stream_marker *marker, UNUSED bool written) {
}

/* A short text request can have a long answer, so thousands in one read would take the shard's time
 * and memory. RFC 7143 section 11.10 allows one at a time. */
static void send_control(struct iscsi_connection *connection, const uint8_t *header,
                         const void *data, uint32_t data_bytes) {
    struct iscsi_tcp_connection *tcp = tcp_connection_of(connection);
    bool is_text = iscsi_opcode(header) == ISCSI_TEXT_RESPONSE;
    if (is_text && list_is_linked(&tcp->text_sent.node)) {
        iscsi_connection_fail(connection, "it sent a text request before the last was answered");
        return;
    }
    uint8_t stamped[ISCSI_HEADER_BYTES];
    memcpy(stamped, header, sizeof stamped);
    iscsi_connection_stamp(connection, stamped);
    pdu_send_copy(&tcp->pdus, stamped, data, data_bytes);
    if (is_text)
        stream_mark(tcp->pdus.stream, &tcp->text_sent);
}

static void data_sent(struct stream_marker *marker, bool written) {
    scsi_step_done(&container_of(marker, struct iscsi_tcp_task, sent)->task.command,
                   written ? SCSI_STEP_OK : SCSI_STEP_LOST);
}

static void send_data(struct scsi_command *command, const uint8_t *data, uint32_t offset_bytes,
                      uint32_t length_bytes, bool with_status) {
    struct iscsi_tcp_task *task = tcp_task_of(command);
    if (iscsi_task_step_is_lost(&task->task))
        return;
    struct iscsi_tcp_connection *tcp = tcp_connection_of(task->task.connection);
    const struct iscsi_parameters *parameters = &tcp->connection.parameters;
    const struct iovec window = {(void *)data, length_bytes};
    for (uint32_t sent_bytes = 0, burst_bytes = 0; sent_bytes < length_bytes;) {
        if (!burst_bytes)
            burst_bytes = min32(length_bytes - sent_bytes, parameters->max_burst_bytes);
        uint32_t segment_bytes = min32(burst_bytes, parameters->send_segment_bytes);
        burst_bytes -= segment_bytes;
        uint8_t header[ISCSI_HEADER_BYTES];
        iscsi_start_header(header, ISCSI_DATA_IN, burst_bytes ? 0 : ISCSI_FINAL,
                           (uint32_t)command->tag);
        put_be32(header + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
        put_be32(header + ISCSI_DATA_SN, task->task.data_sn++);
        put_be32(header + ISCSI_BUFFER_OFFSET, offset_bytes + sent_bytes);
        if (with_status && sent_bytes + segment_bytes == length_bytes) {
            header[ISCSI_FLAGS] |= ISCSI_HAS_STATUS;
            iscsi_task_add_status(&task->task, header);
        }
        iscsi_connection_stamp(&tcp->connection, header);
        pdu_send_zero_copy(&tcp->pdus, header, &window, sent_bytes, segment_bytes);
        sent_bytes += segment_bytes;
    }
    task->sends_status = with_status;
    task->sent.reached = data_sent;
    stream_mark(tcp->pdus.stream, &task->sent);
}

static void respond(struct scsi_command *command) {
    struct iscsi_task *task = iscsi_task_of(command);
    if (iscsi_task_step_is_lost(task))
        return;
    uint8_t header[ISCSI_HEADER_BYTES], sense[ISCSI_SENSE_SEGMENT_BYTES_MAX];
    uint32_t sense_bytes = iscsi_task_write_response(task, header, sense);
    pdu_send_copy(&tcp_connection_of(task->connection)->pdus, header, sense, sense_bytes);
    scsi_step_done(command, SCSI_STEP_OK);
}

static void end_cancelled(struct deferred *deferred) {
    struct iscsi_tcp_connection *tcp =
        container_of(deferred, struct iscsi_tcp_connection, end_cancelled);
    for (struct list_node *node; (node = list_pop(&tcp->cancelled));)
        scsi_step_done(&container_of(node, struct iscsi_tcp_task, node)->task.command,
                       SCSI_STEP_LOST);
}

/* PDUs that are queued cannot be taken back. Data-Out that is still on its way is dropped. */
static bool cancel(struct scsi_command *command) {
    struct iscsi_tcp_task *task = tcp_task_of(command);
    struct iscsi_tcp_connection *tcp = tcp_connection_of(task->task.connection);
    if (list_is_linked(&task->sent.node))
        return !task->sends_status;
    if (list_is_linked(&task->node)) {
        iscsi_tcp_stop_receiving(&task->task);
        list_append(&tcp->cancelled, &task->node);
        loop_defer(tcp->connection.shard->loop, &tcp->end_cancelled);
    }
    return true;
}

static bool allows_zero_copy(struct scsi_command *command, UNUSED uint8_t *memory,
                             UNUSED uint64_t memory_bytes, UNUSED uint64_t offset_bytes,
                             UNUSED uint32_t length_bytes) {
    return !iscsi_task_of(command)->connection->parameters.data_digest;
}

static struct pool *create_pool(struct iscsi_connection *connection) {
    return tcp_connection_of(connection)->pool = pool_create(POOL_BYTES);
}

static void enter_full_feature(struct iscsi_connection *connection) {
    struct pdu_stream *pdus = &tcp_connection_of(connection)->pdus;
    pdus->header_digest = connection->parameters.header_digest;
    pdus->data_digest = connection->parameters.data_digest;
    pdus->receive_segment_bytes = connection->parameters.receive_segment_bytes;
}

static void trim(struct iscsi_connection *connection) {
    pool_trim(tcp_connection_of(connection)->pool);
}

static void close_stream(struct iscsi_connection *connection, bool gracefully) {
    struct stream *stream = tcp_connection_of(connection)->pdus.stream;
    if (gracefully)
        stream_finish(stream);
    else
        stream_close(stream, ECONNABORTED);
}

static void destroy(struct iscsi_connection *connection) {
    struct iscsi_tcp_connection *tcp = tcp_connection_of(connection);
    deferred_cancel(&tcp->end_cancelled);
    pool_destroy(tcp->pool);
    free(tcp->control_data);
    free(tcp);
}

static const struct iscsi_mover tcp_mover = {
    .protocol = PROTOCOL_ISCSI,
    .task_bytes = sizeof(struct iscsi_tcp_task),
    .receive_segment_bytes = SCSI_FIRST_DATA_BYTES_MAX,
    .transport = {.receive = iscsi_tcp_receive_data,
                  .send = send_data,
                  .respond = respond,
                  .cancel = cancel,
                  .allows_zero_copy = allows_zero_copy,
                  .release = iscsi_task_release},
    .send = send_control,
    .pool = create_pool,
    .enter_full_feature = enter_full_feature,
    .drop_task = iscsi_tcp_stop_receiving,
    .trim = trim,
    .close = close_stream,
    .destroy = destroy,
};

void iscsi_serve_socket(struct iscsi_service *service, struct shard *shard, int fd,
                        const struct address *local, const struct address *remote) {
    struct iscsi_tcp_connection *tcp = calloc(1, sizeof *tcp);
    if (!tcp)
        close(fd);
    if (!tcp || !pdu_stream_open(&tcp->pdus, shard->loop, fd, &iscsi_tcp_pdu_handler, tcp)) {
        log_warning("refused a connection from %s: out of memory", address_text(remote).text);
        free(tcp);
        return;
    }
    list_init(&tcp->receiving);
    list_init(&tcp->cancelled);
    tcp->end_cancelled.run = end_cancelled;
    tcp->text_sent.reached = text_sent;
    struct iscsi_connection *connection = &tcp->connection;
    connection->host.local = *local;
    connection->host.remote = *remote;
    connection->command_window = ISCSI_COMMANDS_MAX;
    text_copy(connection->description, sizeof connection->description, "TCP");
    iscsi_connection_start(connection, &tcp_mover, service, shard);
}
