/* The sending half of the TCP data mover: Data-In, SCSI responses and control PDUs. */
#include "iscsi/target/tcp.h"

/* A short text request can have a long answer, so thousands in one read would take the shard's time
 * and memory. RFC 7143 section 11.10 allows one at a time. */
void iscsi_tcp_send_control(struct iscsi_connection *connection, const uint8_t *header,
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

void iscsi_tcp_send_data(struct scsi_command *command, const uint8_t *data, uint32_t offset_bytes,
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

void iscsi_tcp_respond(struct scsi_command *command) {
    struct iscsi_task *task = iscsi_task_of(command);
    if (iscsi_task_step_is_lost(task))
        return;
    uint8_t header[ISCSI_HEADER_BYTES], sense[ISCSI_SENSE_SEGMENT_BYTES_MAX];
    uint32_t sense_bytes = iscsi_task_write_response(task, header, sense);
    pdu_send_copy(&tcp_connection_of(task->connection)->pdus, header, sense, sense_bytes);
    scsi_step_done(command, SCSI_STEP_OK);
}
