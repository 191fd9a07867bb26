/* The host's data mover for TCP. Data moves directly between the socket and the caller's buffers,
 * except that small reads arrive many to a system call and are copied out. */
#include "base/net/socket.h"
#include "nvme/host/queue.h"
#include "nvme/pdu_stream.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define HOST_DATA_BYTES_MIN 4096 /* the least MAXH2CDATA that the specification allows */

struct tcp_host_slot {
    struct tcp_host_queue *tcp;
    struct vector_cursor cursor; /* at the slot's `moved_bytes` */
    struct stream_marker marker; /* queued while the stream may still read the buffers */
};

struct tcp_host_queue {
    struct nvme_host_queue queue;
    struct pdu_stream pdus;
    int fd; /* the stream's */
    bool is_established;
    uint32_t host_data_bytes_max;

    struct nvme_slot *incoming; /* whose data is still arriving; NULL if it is thrown away */
    uint32_t incoming_bytes;

    struct tcp_host_slot slots[NVME_HOST_ENTRIES_MAX];
};

static struct tcp_host_queue *tcp_of(struct nvme_host_queue *queue) {
    return container_of(queue, struct tcp_host_queue, queue);
}

/* ---- Sending ---- */

static void send_data(struct tcp_host_queue *tcp, struct nvme_slot *slot, const uint8_t *header,
                      uint32_t data_bytes) {
    struct tcp_host_slot *own = &tcp->slots[slot->index];
    vector_peek(&own->cursor);
    nvme_pdu_send(&tcp->pdus, header, own->cursor.element, own->cursor.skip_bytes, data_bytes);
    own->cursor.skip_bytes += data_bytes;
    slot->moved_bytes += data_bytes;
    list_remove(&own->marker.node);
    stream_mark(tcp->pdus.stream, &own->marker);
}

static bool fits_in_capsule(const struct nvme_host_queue *queue,
                            const struct nvme_request *request) {
    bool is_control = !queue->setup.id || request->entry[NVME_OPCODE] == NVME_FABRICS;
    return request->data_bytes && nvme_direction(request->entry) == NVME_DATA_OUT &&
           request->data_bytes <=
               (is_control ? NVME_TCP_CONTROL_DATA_BYTES : queue->setup.capsule_bytes);
}

static void start(struct nvme_host_queue *queue, struct nvme_slot *slot) {
    struct tcp_host_queue *tcp = tcp_of(queue);
    const struct nvme_request *request = slot->request;
    uint8_t header[NVME_PDU_COMMON_BYTES + NVME_ENTRY_BYTES] = {NVME_PDU_COMMAND};
    uint8_t *entry = memcpy(header + NVME_PDU_COMMON_BYTES, request->entry, NVME_ENTRY_BYTES);
    bool is_in_capsule = fits_in_capsule(queue, request);
    put_le32(entry + NVME_SGL_LENGTH, request->data_bytes);
    entry[NVME_SGL_TYPE] = is_in_capsule ? NVME_SGL_IN_CAPSULE : NVME_SGL_TRANSPORT;
    tcp->slots[slot->index].cursor = request->data;
    slot->is_sent = true;
    if (is_in_capsule)
        send_data(tcp, slot, header, request->data_bytes);
    else
        nvme_pdu_send(&tcp->pdus, header, NULL, 0, 0);
}

static void data_written(struct stream_marker *marker, UNUSED bool written) {
    struct tcp_host_slot *own = container_of(marker, struct tcp_host_slot, marker);
    struct nvme_slot *slot = &own->tcp->queue.slots[own - own->tcp->slots];
    if (slot->is_ending)
        nvme_slot_finish(&own->tcp->queue, slot);
}

static bool release(struct nvme_host_queue *queue, struct nvme_slot *slot) {
    return !list_is_linked(&tcp_of(queue)->slots[slot->index].marker.node);
}

/* ---- Receiving ---- */

/* The slot whose next bytes a C2HData or an R2T is about. Anything else fails the queue. */
static struct nvme_slot *find_transfer(struct tcp_host_queue *tcp, const uint8_t *header,
                                       enum nvme_direction direction) {
    struct nvme_slot *slot = nvme_slot_find(&tcp->queue, get_le16(header + NVME_PDU_COMMAND_ID));
    if (!slot)
        return NULL;
    uint32_t length_bytes = get_le32(header + NVME_PDU_DATA_LENGTH);
    if (nvme_direction(slot->request->entry) == direction && length_bytes &&
        get_le32(header + NVME_PDU_DATA_OFFSET) == slot->moved_bytes &&
        length_bytes <= slot->request->data_bytes - slot->moved_bytes)
        return slot;
    nvme_host_queue_fail_protocol(&tcp->queue,
                                  direction == NVME_DATA_IN
                                      ? "data out of order or outside the command's buffer"
                                      : "a request for data out of order or outside the command");
    return NULL;
}

static void answer_r2t(struct tcp_host_queue *tcp, const uint8_t *r2t) {
    struct nvme_slot *slot = find_transfer(tcp, r2t, NVME_DATA_OUT);
    for (uint32_t wanted_bytes = get_le32(r2t + NVME_PDU_DATA_LENGTH); slot && wanted_bytes;) {
        uint32_t data_bytes = min32(wanted_bytes, tcp->host_data_bytes_max);
        wanted_bytes -= data_bytes;
        uint8_t header[NVME_PDU_SHORT_BYTES] = {NVME_PDU_HOST_DATA,
                                                wanted_bytes ? 0 : NVME_PDU_LAST};
        put_le16(header + NVME_PDU_COMMAND_ID, slot->command_id);
        put_le16(header + NVME_PDU_TRANSFER_TAG, get_le16(r2t + NVME_PDU_TRANSFER_TAG));
        put_le32(header + NVME_PDU_DATA_OFFSET, slot->moved_bytes);
        put_le32(header + NVME_PDU_DATA_LENGTH, data_bytes);
        send_data(tcp, slot, header, data_bytes);
    }
}

static struct nvme_slot *begin_data(struct tcp_host_queue *tcp, const uint8_t *header,
                                    uint32_t data_bytes) {
    uint8_t ending = header[NVME_PDU_FLAGS] & (NVME_PDU_LAST | NVME_PDU_SUCCESS);
    if (get_le32(header + NVME_PDU_DATA_LENGTH) == data_bytes && ending != NVME_PDU_SUCCESS)
        return find_transfer(tcp, header, NVME_DATA_IN);
    nvme_host_queue_fail_protocol(&tcp->queue, "data whose header contradicts itself");
    return NULL;
}

static void end_data(struct tcp_host_queue *tcp, struct nvme_slot *slot, const uint8_t *header,
                     uint32_t data_bytes) {
    slot->moved_bytes += data_bytes;
    if (header[NVME_PDU_FLAGS] & NVME_PDU_SUCCESS)
        nvme_slot_answer(&tcp->queue, slot, NULL);
}

static void take_response(struct tcp_host_queue *tcp, const uint8_t *completion) {
    struct nvme_slot *slot =
        nvme_slot_find(&tcp->queue, get_le16(completion + NVME_COMPLETION_COMMAND_ID));
    if (slot)
        nvme_slot_answer(&tcp->queue, slot, completion);
}

static void establish(struct tcp_host_queue *tcp, const uint8_t *response) {
    struct nvme_host_queue *queue = &tcp->queue;
    const struct nvme_route *route = queue->setup.route;
    struct pdu_stream *pdus = &tcp->pdus;
    pdus->header_digest = response[NVME_PDU_DIGESTS] & NVME_PDU_HAS_HEADER_DIGEST;
    pdus->data_digest = response[NVME_PDU_DIGESTS] & NVME_PDU_HAS_DATA_DIGEST;
    tcp->host_data_bytes_max = get_le32(response + NVME_PDU_HOST_DATA_MAX) & ~3U;
    if (get_le16(response + NVME_PDU_VERSION) ||
        response[NVME_PDU_ALIGNMENT] > NVME_PDU_ALIGNMENT_MAX ||
        tcp->host_data_bytes_max < HOST_DATA_BYTES_MIN) {
        nvme_host_queue_fail_protocol(queue, "an impossible version, alignment or data length");
        return;
    }
    if (route->header_digest > pdus->header_digest || route->data_digest > pdus->data_digest) {
        nvme_host_queue_fail(queue, EPROTONOSUPPORT,
                             "the target will not use the digests that were asked for");
        return;
    }
    pdus->send_alignment_bytes = (response[NVME_PDU_ALIGNMENT] + 1U) * 4;
    pdus->receive_segment_bytes = queue->transfer_bytes_max = NVME_HOST_TRANSFER_BYTES_MAX;
    queue->commands_max = queue->setup.entries - 1U;
    (void)snprintf(queue->transport, sizeof queue->transport, "NVMe/TCP%s%s",
                   pdus->header_digest ? ", header digests" : "",
                   pdus->data_digest ? ", data digests" : "");
    tcp->is_established = true;
    queue->setup.established(queue);
}

static void receive_other(struct tcp_host_queue *tcp, const uint8_t *header) {
    uint8_t type = header[NVME_PDU_TYPE];
    if (type == NVME_PDU_RESPONSE)
        take_response(tcp, header + NVME_PDU_COMMON_BYTES);
    else if (type == NVME_PDU_R2T)
        answer_r2t(tcp, header);
    else if (type == NVME_PDU_INITIALIZE_RESPONSE && !tcp->is_established)
        establish(tcp, header);
    else if (type == NVME_PDU_CONTROLLER_TERMINATE)
        nvme_host_queue_fail(
            &tcp->queue, EPROTO, "the target ended the connection with fatal error %u (detail %#x)",
            get_le16(header + NVME_PDU_FATAL_STATUS), get_le32(header + NVME_PDU_FATAL_DETAIL));
    else
        nvme_host_queue_fail_protocol(&tcp->queue, "a PDU that it may not send");
}

static void whole(void *owner, const uint8_t *header, const uint8_t *data, uint32_t data_bytes) {
    struct tcp_host_queue *tcp = owner;
    tcp->queue.messages_received++;
    if (header[NVME_PDU_TYPE] != NVME_PDU_CONTROLLER_DATA) {
        receive_other(tcp, header);
        return;
    }
    struct nvme_slot *slot = begin_data(tcp, header, data_bytes);
    if (slot) {
        vector_scatter(&tcp->slots[slot->index].cursor, data, data_bytes);
        end_data(tcp, slot, header, data_bytes);
    }
}

/* Any other PDU with data ends the connection, for which its header is enough. */
static void begin(void *owner, const uint8_t *header, uint32_t data_bytes) {
    struct tcp_host_queue *tcp = owner;
    tcp->queue.messages_received++;
    tcp->incoming = NULL;
    tcp->incoming_bytes = data_bytes;
    if (header[NVME_PDU_TYPE] == NVME_PDU_CONTROLLER_DATA)
        tcp->incoming = begin_data(tcp, header, data_bytes);
    else
        receive_other(tcp, header);
}

static struct iovec destination(void *owner, uint32_t offset_bytes) {
    struct tcp_host_queue *tcp = owner;
    uint32_t remaining_bytes = tcp->incoming_bytes - offset_bytes;
    if (!tcp->incoming)
        return (struct iovec){NULL, remaining_bytes};
    return vector_take(&tcp->slots[tcp->incoming->index].cursor, remaining_bytes);
}

static void end(void *owner, const uint8_t *header, bool digest_is_good) {
    struct tcp_host_queue *tcp = owner;
    if (!digest_is_good)
        nvme_host_queue_fail(&tcp->queue, EBADMSG, "a data digest was wrong");
    if (tcp->incoming && !tcp->queue.is_closing)
        end_data(tcp, tcp->incoming, header, tcp->incoming_bytes);
}

/* ---- Lifetime ---- */

static void close_stream(struct nvme_host_queue *queue) {
    stream_close(tcp_of(queue)->pdus.stream, queue->error.code);
}

static void closed(void *owner, int code, const char *reason) {
    nvme_host_queue_closed(&((struct tcp_host_queue *)owner)->queue, code, reason);
}

static void destroy(struct nvme_host_queue *queue) {
    struct tcp_host_queue *tcp = tcp_of(queue);
    if (queue->error.code)
        socket_reset_at_close(tcp->fd);
    pdu_stream_destroy(&tcp->pdus);
    free(tcp);
}

static bool is_cut_off(struct nvme_host_queue *queue) {
    return socket_is_retransmitting(tcp_of(queue)->fd);
}

static void request_initialization(struct tcp_host_queue *tcp) {
    const struct nvme_route *route = tcp->queue.setup.route;
    uint8_t header[NVME_PDU_INITIALIZE_BYTES] = {NVME_PDU_INITIALIZE_REQUEST};
    header[NVME_PDU_DIGESTS] = (route->header_digest ? NVME_PDU_HAS_HEADER_DIGEST : 0) |
                               (route->data_digest ? NVME_PDU_HAS_DATA_DIGEST : 0);
    nvme_pdu_send(&tcp->pdus, header, NULL, 0, 0);
}

struct nvme_host_queue *nvme_dial_tcp(const struct nvme_host_queue_setup *setup,
                                      struct error *error) {
    static const struct pdu_handler handler = {whole, begin, destination, end, closed};
    static const struct nvme_host_mover mover = {start, release, close_stream, destroy, is_cut_off};
    const struct nvme_route *route = setup->route;
    struct tcp_host_queue *tcp = calloc(1, sizeof *tcp);
    if (!tcp) {
        fail_errno(error, "cannot connect");
        return NULL;
    }
    nvme_host_queue_init(&tcp->queue, &mover, setup);
    for (size_t i = 0; i < array_length(tcp->slots); i++)
        tcp->slots[i] = (struct tcp_host_slot){.tcp = tcp, .marker.reached = data_written};
    tcp->fd = socket_connect(&route->address, &route->origin, error);
    if (tcp->fd >= 0 &&
        nvme_pdu_stream_open(&tcp->pdus, route->loop, tcp->fd, true, &handler, tcp)) {
        request_initialization(tcp);
        return &tcp->queue;
    }
    if (tcp->fd >= 0)
        fail(error, ENOMEM, "no memory for a connection");
    free(tcp);
    return NULL;
}
