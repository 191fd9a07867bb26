/* The initiator's data mover for TCP. Data moves directly between the socket and the caller's
 * buffers, except that small reads arrive many to a system call and are copied out. */
#include "iscsi/initiator/session.h"

#include "base/net/socket.h"
#include "base/vector.h"
#include "iscsi/pdu_stream.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define TRANSFER_BYTES_MAX (16U * 1024 * 1024)

struct tcp_initiator_task {
    struct iscsi_tcp_session *tcp;
    struct vector_cursor cursor; /* at the task's `moved_bytes` */
    struct stream_marker marker; /* queued while the stream may still read the buffers */
};

struct iscsi_tcp_session {
    struct iscsi_session session;
    struct pdu_stream pdus;
    int fd; /* the stream's */

    /* The PDU whose data is still arriving. */
    enum { INCOMING_IGNORED, INCOMING_DATA_IN, INCOMING_OTHER } incoming;
    struct iscsi_initiator_task *incoming_task;
    uint32_t incoming_bytes;
    uint8_t *other_data;

    struct tcp_initiator_task tasks[INITIATOR_COMMANDS_MAX];
};

static struct iscsi_tcp_session *tcp_of(struct iscsi_session *session) {
    return container_of(session, struct iscsi_tcp_session, session);
}

/* ---- Sending ---- */

static void send_control(struct iscsi_session *session, UNUSED enum control_kind kind,
                         uint8_t *header, const void *data, uint32_t data_bytes) {
    iscsi_session_stamp(session, header);
    pdu_send_copy(&tcp_of(session)->pdus, header, data, data_bytes);
}

static void send_data(struct iscsi_tcp_session *tcp, struct iscsi_initiator_task *task,
                      const uint8_t *header, uint32_t data_bytes) {
    struct tcp_initiator_task *mover_task = &tcp->tasks[task->index];
    vector_peek(&mover_task->cursor);
    pdu_send_zero_copy(&tcp->pdus, header, mover_task->cursor.element,
                       mover_task->cursor.skip_bytes, data_bytes);
    mover_task->cursor.skip_bytes += data_bytes;
    task->moved_bytes += data_bytes;
    list_remove(&mover_task->marker.node);
    stream_mark(tcp->pdus.stream, &mover_task->marker);
}

static void start_task(struct iscsi_session *session, struct iscsi_initiator_task *task) {
    struct iscsi_tcp_session *tcp = tcp_of(session);
    const struct initiator_command *command = task->command;
    const struct iscsi_parameters *parameters = &session->parameters;
    uint8_t header[ISCSI_HEADER_BYTES];
    iscsi_session_compose_command(session, task, header);
    tcp->tasks[task->index].cursor = (struct vector_cursor){command->vector, command->skip_bytes};
    if (command->direction == SCSI_DATA_OUT && parameters->immediate_data)
        send_data(tcp, task, header,
                  min32(command->length_bytes,
                        min32(parameters->first_burst_bytes, parameters->send_segment_bytes)));
    else
        pdu_send_copy(&tcp->pdus, header, NULL, 0);
}

static void data_written(struct stream_marker *marker, UNUSED bool written) {
    struct tcp_initiator_task *mover_task = container_of(marker, struct tcp_initiator_task, marker);
    struct iscsi_initiator_task *task =
        &mover_task->tcp->session.tasks[mover_task - mover_task->tcp->tasks];
    if (task->state == TASK_ENDING)
        iscsi_session_finish_task(&mover_task->tcp->session, task);
}

static bool release_task(struct iscsi_session *session, struct iscsi_initiator_task *task) {
    return !list_is_linked(&tcp_of(session)->tasks[task->index].marker.node);
}

/* ---- Receiving ---- */

/* The task whose next bytes a Data-In or an R2T is about. Anything else fails the session. */
static struct iscsi_initiator_task *find_transfer(struct iscsi_session *session,
                                                  const uint8_t *header,
                                                  enum scsi_direction direction,
                                                  uint32_t length_bytes) {
    struct iscsi_initiator_task *task = iscsi_session_find_task(session, header);
    if (!task)
        return NULL;
    if (task->command->direction == direction &&
        get_be32(header + ISCSI_BUFFER_OFFSET) == task->moved_bytes &&
        length_bytes <= task->command->length_bytes - task->moved_bytes)
        return task;
    iscsi_session_fail_protocol(session,
                                direction == SCSI_DATA_IN
                                    ? "data out of order or outside the command's buffer"
                                    : "a request for data out of order or outside the command");
    return NULL;
}

static void answer_r2t(struct iscsi_tcp_session *tcp, const uint8_t *r2t) {
    struct iscsi_session *session = &tcp->session;
    uint32_t wanted_bytes = get_be32(r2t + ISCSI_DESIRED_LENGTH);
    struct iscsi_initiator_task *task = find_transfer(session, r2t, SCSI_DATA_OUT, wanted_bytes);
    for (uint32_t data_sn = 0; task && wanted_bytes; data_sn++) {
        uint32_t data_bytes = min32(wanted_bytes, session->parameters.send_segment_bytes);
        wanted_bytes -= data_bytes;
        uint8_t header[ISCSI_HEADER_BYTES];
        iscsi_start_header(header, ISCSI_DATA_OUT, wanted_bytes ? 0 : ISCSI_FINAL, task->tag);
        put_be64(header + ISCSI_LUN, task->command->lun);
        put_be32(header + ISCSI_TRANSFER_TAG, get_be32(r2t + ISCSI_TRANSFER_TAG));
        put_be32(header + ISCSI_EXP_STAT_SN, session->exp_stat_sn);
        put_be32(header + ISCSI_DATA_SN, data_sn);
        put_be32(header + ISCSI_BUFFER_OFFSET, task->moved_bytes);
        send_data(tcp, task, header, data_bytes);
    }
}

static void end_data_in(struct iscsi_session *session, struct iscsi_initiator_task *task,
                        const uint8_t *header, uint32_t data_bytes) {
    task->moved_bytes += data_bytes;
    if (header[ISCSI_FLAGS] & ISCSI_HAS_STATUS)
        iscsi_session_take_status(session, task, header);
}

static void receive_other(struct iscsi_tcp_session *tcp, const uint8_t *header, const uint8_t *data,
                          uint32_t data_bytes) {
    if (iscsi_opcode(header) == ISCSI_R2T)
        answer_r2t(tcp, header);
    else
        iscsi_session_receive(&tcp->session, header, data, data_bytes);
}

static void whole(void *owner, const uint8_t *header, const uint8_t *data, uint32_t data_bytes) {
    struct iscsi_tcp_session *tcp = owner;
    if (!iscsi_session_accept_header(&tcp->session, header))
        return;
    if (iscsi_opcode(header) != ISCSI_DATA_IN) {
        receive_other(tcp, header, data, data_bytes);
        return;
    }
    struct iscsi_initiator_task *task =
        find_transfer(&tcp->session, header, SCSI_DATA_IN, data_bytes);
    if (task) {
        vector_scatter(&tcp->tasks[task->index].cursor, data, data_bytes);
        end_data_in(&tcp->session, task, header, data_bytes);
    }
}

static void begin(void *owner, const uint8_t *header, uint32_t data_bytes) {
    struct iscsi_tcp_session *tcp = owner;
    tcp->incoming = INCOMING_IGNORED;
    tcp->incoming_bytes = data_bytes;
    if (!iscsi_session_accept_header(&tcp->session, header))
        return;
    if (iscsi_opcode(header) == ISCSI_DATA_IN) {
        tcp->incoming_task = find_transfer(&tcp->session, header, SCSI_DATA_IN, data_bytes);
        tcp->incoming = tcp->incoming_task ? INCOMING_DATA_IN : INCOMING_IGNORED;
        return;
    }
    free(tcp->other_data);
    tcp->other_data = malloc(data_bytes);
    if (tcp->other_data)
        tcp->incoming = INCOMING_OTHER;
    else
        iscsi_session_fail(&tcp->session, ENOMEM, "no memory for a PDU");
}

static struct iovec destination(void *owner, uint32_t offset_bytes) {
    struct iscsi_tcp_session *tcp = owner;
    uint32_t remaining_bytes = tcp->incoming_bytes - offset_bytes;
    if (tcp->incoming == INCOMING_DATA_IN)
        return vector_take(&tcp->tasks[tcp->incoming_task->index].cursor, remaining_bytes);
    return (struct iovec){tcp->incoming == INCOMING_OTHER ? tcp->other_data + offset_bytes : NULL,
                          remaining_bytes};
}

static void end(void *owner, const uint8_t *header, bool digest_is_good) {
    struct iscsi_tcp_session *tcp = owner;
    if (!digest_is_good)
        iscsi_session_fail(&tcp->session, EBADMSG, "a data digest was wrong");
    if (tcp->session.state == SESSION_CLOSING)
        return;
    if (tcp->incoming == INCOMING_DATA_IN)
        end_data_in(&tcp->session, tcp->incoming_task, header, tcp->incoming_bytes);
    else
        receive_other(tcp, header, tcp->other_data, tcp->incoming_bytes);
}

/* ---- Lifetime ---- */

static void logged_in(struct iscsi_session *session) {
    struct pdu_stream *pdus = &tcp_of(session)->pdus;
    pdus->header_digest = session->parameters.header_digest;
    pdus->data_digest = session->parameters.data_digest;
    pdus->receive_segment_bytes = session->parameters.receive_segment_bytes;
    session->initiator.commands_max = INITIATOR_COMMANDS_MAX;
    session->initiator.transfer_bytes_max = TRANSFER_BYTES_MAX;
    (void)snprintf(session->initiator.transport, sizeof session->initiator.transport,
                   "iSCSI on TCP%s%s", pdus->header_digest ? ", header digests" : "",
                   pdus->data_digest ? ", data digests" : "");
}

static void close_stream(struct iscsi_session *session) {
    stream_close(tcp_of(session)->pdus.stream, session->error.code);
}

static void closed(void *owner, int code, const char *reason) {
    iscsi_session_closed(&((struct iscsi_tcp_session *)owner)->session, code, reason);
}

static void destroy(struct iscsi_session *session) {
    struct iscsi_tcp_session *tcp = tcp_of(session);
    if (session->error.code)
        socket_reset_at_close(tcp->fd);
    pdu_stream_destroy(&tcp->pdus);
    free(tcp->other_data);
    free(tcp);
}

struct initiator *iscsi_connect_tcp(const struct initiator_request *request,
                                    const struct iscsi_initiator_options *options,
                                    struct error *error) {
    static const struct pdu_handler handler = {whole, begin, destination, end, closed};
    static const struct iscsi_initiator_mover mover = {
        false, send_control, logged_in, start_task, release_task, close_stream, destroy};
    struct iscsi_tcp_session *tcp = calloc(1, sizeof *tcp);
    if (!tcp) {
        fail_errno(error, "cannot connect");
        return NULL;
    }
    iscsi_session_init(&tcp->session, &mover, request, options);
    for (size_t i = 0; i < array_length(tcp->tasks); i++)
        tcp->tasks[i] = (struct tcp_initiator_task){.tcp = tcp, .marker.reached = data_written};
    tcp->fd = socket_connect(&request->address, &request->origin, error);
    if (tcp->fd >= 0 && pdu_stream_open(&tcp->pdus, request->loop, tcp->fd, &handler, tcp)) {
        iscsi_session_start_login(&tcp->session);
        return &tcp->session.initiator;
    }
    if (tcp->fd >= 0)
        fail(error, ENOMEM, "no memory for a connection");
    free(tcp);
    return NULL;
}
