/* The receiving half of the TCP data mover: ICReq, capsules, and R2T with its H2CData. */
#include "nvme/target/tcp.h"

/* A transfer tag is the command's slot, and above that a count of the slot's R2Ts. */
enum { TAG_SLOT_MASK = NVME_QUEUE_ENTRIES_MAX - 1 };

static void terminate(struct nvme_tcp_queue *tcp, const uint8_t *header,
                      enum nvme_fatal_status status, uint32_t detail, const char *fault) {
    nvme_pdu_terminate(&tcp->pdus, header, status, detail, fault);
    nvme_queue_fail(&tcp->queue, fault);
}

/* ---- ICReq ---- */

static void initialize(struct nvme_tcp_queue *tcp, const uint8_t *request) {
    if (get_le16(request + NVME_PDU_VERSION)) {
        terminate(tcp, request, NVME_FATAL_UNSUPPORTED, NVME_PDU_VERSION,
                  "it speaks another version of NVMe/TCP");
        return;
    }
    if (request[NVME_PDU_ALIGNMENT] > NVME_PDU_ALIGNMENT_MAX) {
        terminate(tcp, request, NVME_FATAL_INVALID_FIELD, NVME_PDU_ALIGNMENT,
                  "it asked for an impossible alignment");
        return;
    }
    uint8_t response[NVME_PDU_INITIALIZE_BYTES] = {NVME_PDU_INITIALIZE_RESPONSE};
    response[NVME_PDU_DIGESTS] =
        request[NVME_PDU_DIGESTS] & (NVME_PDU_HAS_HEADER_DIGEST | NVME_PDU_HAS_DATA_DIGEST);
    put_le32(response + NVME_PDU_HOST_DATA_MAX, NVME_TCP_HOST_DATA_BYTES);
    nvme_pdu_send(&tcp->pdus, response, NULL, 0, 0);
    tcp->is_initialized = true;
    tcp->pdus.header_digest = response[NVME_PDU_DIGESTS] & NVME_PDU_HAS_HEADER_DIGEST;
    tcp->pdus.data_digest = response[NVME_PDU_DIGESTS] & NVME_PDU_HAS_DATA_DIGEST;
    tcp->pdus.send_alignment_bytes = 4 * (request[NVME_PDU_ALIGNMENT] + 1U);
    tcp->pdus.receive_segment_bytes = NVME_TCP_HOST_DATA_BYTES;
}

/* ---- Capsules ---- */

static inline enum nvme_status check_descriptor(struct nvme_command *command,
                                                uint32_t capsule_bytes) {
    const uint8_t *entry = command->entry;
    command->data_bytes = get_le32(entry + NVME_SGL_LENGTH);
    command->is_in_capsule = entry[NVME_SGL_TYPE] == NVME_SGL_IN_CAPSULE;
    if (!command->is_in_capsule) {
        if (entry[NVME_SGL_TYPE] != NVME_SGL_TRANSPORT && command->data_bytes)
            return NVME_SGL_TYPE_INVALID;
        return capsule_bytes ? NVME_SGL_LENGTH_INVALID : NVME_SUCCESS;
    }
    if (get_le64(entry + NVME_SGL_ADDRESS))
        return NVME_SGL_OFFSET_INVALID;
    if (command->data_bytes != capsule_bytes ||
        capsule_bytes > nvme_command_capsule_bytes_max(command))
        return NVME_SGL_LENGTH_INVALID;
    return NVME_SUCCESS;
}

/* NULL if the connection is ending. */
static inline struct nvme_command *take_capsule(struct nvme_tcp_queue *tcp, const uint8_t *header,
                                                uint32_t capsule_bytes) {
    struct nvme_command *command = nvme_command_take(&tcp->queue, header + NVME_PDU_COMMON_BYTES);
    if (command) {
        enum nvme_status status = check_descriptor(command, capsule_bytes);
        command->status = status ? nvme_final(status) : NVME_SUCCESS;
    } else if (tcp->queue.phase != QUEUE_CLOSING) {
        terminate(tcp, header, NVME_FATAL_SEQUENCE, 0,
                  "it sent more commands than its queue holds");
    }
    return command;
}

/* ---- R2T and H2CData ---- */

void nvme_tcp_receive(struct nvme_command *base, uint8_t *buffer, uint32_t offset_bytes,
                      uint32_t length_bytes) {
    struct nvme_tcp_command *command = nvme_tcp_command_of(base);
    struct nvme_tcp_queue *tcp = nvme_tcp_queue_of(base->queue);
    if (tcp->queue.has_mover_closed) {
        nvme_step_done(base, STEP_LOST);
        return;
    }
    command->buffer = buffer;
    command->next_offset_bytes = offset_bytes;
    command->end_offset_bytes = offset_bytes + length_bytes;
    command->transfer_tag = (uint16_t)((command->transfer_tag | TAG_SLOT_MASK) + 1 + base->slot);
    command->is_corrupt = false;
    command->progress_ns = loop_now_ns(tcp->queue.shard->loop);
    list_append(&tcp->receiving, &command->node);

    uint8_t header[NVME_PDU_SHORT_BYTES] = {NVME_PDU_R2T};
    memcpy(header + NVME_PDU_COMMAND_ID, base->entry + NVME_COMMAND_ID, 2);
    put_le16(header + NVME_PDU_TRANSFER_TAG, command->transfer_tag);
    put_le32(header + NVME_PDU_DATA_OFFSET, offset_bytes);
    put_le32(header + NVME_PDU_DATA_LENGTH, length_bytes);
    nvme_pdu_send(&tcp->pdus, header, NULL, 0, 0);
}

void nvme_tcp_stop_receiving(struct nvme_tcp_command *command) {
    struct nvme_tcp_queue *tcp = nvme_tcp_queue_of(command->command.queue);
    list_remove(&command->node);
    command->buffer = NULL;
    if (tcp->incoming == command) {
        tcp->incoming = NULL;
        tcp->destination = NULL;
        pdu_stream_abandon(&tcp->pdus);
    }
}

/* The command that this PDU answers, or NULL if the connection is ending. */
static struct nvme_tcp_command *find_receiver(struct nvme_tcp_queue *tcp, const uint8_t *header,
                                              uint32_t data_bytes) {
    uint16_t tag = get_le16(header + NVME_PDU_TRANSFER_TAG);
    struct nvme_command *slot = tcp->queue.slots[tag & TAG_SLOT_MASK];
    struct nvme_tcp_command *command = slot ? nvme_tcp_command_of(slot) : NULL;
    if (!command || !command->buffer || command->transfer_tag != tag)
        terminate(tcp, header, NVME_FATAL_INVALID_FIELD, NVME_PDU_TRANSFER_TAG,
                  "it sent data that was not asked for");
    else if (memcmp(header + NVME_PDU_COMMAND_ID, slot->entry + NVME_COMMAND_ID, 2) != 0)
        terminate(tcp, header, NVME_FATAL_INVALID_FIELD, NVME_PDU_COMMAND_ID,
                  "it sent one command's data for another");
    else if (!data_bytes || get_le32(header + NVME_PDU_DATA_LENGTH) != data_bytes)
        terminate(tcp, header, NVME_FATAL_INVALID_FIELD, NVME_PDU_DATA_LENGTH,
                  "a data PDU had the wrong length");
    else if (get_le32(header + NVME_PDU_DATA_OFFSET) != command->next_offset_bytes ||
             data_bytes > command->end_offset_bytes - command->next_offset_bytes)
        terminate(tcp, header, NVME_FATAL_OUT_OF_RANGE, 0, "it sent data out of order or range");
    else
        return command;
    return NULL;
}

/* Bad data fails the command only once the host has sent all that the R2T asked for. */
static void note_received(struct nvme_tcp_command *command, uint32_t data_bytes, bool is_good) {
    command->buffer += data_bytes;
    command->next_offset_bytes += data_bytes;
    command->is_corrupt |= !is_good;
    command->progress_ns = loop_now_ns(command->command.queue->shard->loop);
    if (command->next_offset_bytes < command->end_offset_bytes)
        return;
    nvme_tcp_stop_receiving(command);
    nvme_step_done(&command->command, command->is_corrupt ? STEP_CORRUPT : STEP_OK);
}

/* ---- PDUs ---- */

/* Deals with any PDU but a capsule or H2CData in its proper time, and then returns false. */
static inline bool is_ordinary(struct nvme_tcp_queue *tcp, const uint8_t *header) {
    uint8_t type = header[NVME_PDU_TYPE];
    if (tcp->is_initialized && (type == NVME_PDU_COMMAND || type == NVME_PDU_HOST_DATA))
        return true;
    if (type == NVME_PDU_INITIALIZE_REQUEST && !tcp->is_initialized)
        initialize(tcp, header);
    else if (type == NVME_PDU_HOST_TERMINATE)
        nvme_queue_fail(&tcp->queue, "it reported a fatal error");
    else
        terminate(tcp, header, NVME_FATAL_SEQUENCE, 0, "it sent a PDU out of turn");
    return false;
}

static void whole(void *owner, const uint8_t *header, const uint8_t *data, uint32_t data_bytes) {
    struct nvme_tcp_queue *tcp = owner;
    if (!is_ordinary(tcp, header))
        return;
    if (header[NVME_PDU_TYPE] == NVME_PDU_COMMAND) {
        struct nvme_command *command = take_capsule(tcp, header, data_bytes);
        if (command)
            nvme_command_submit(command, data);
        return;
    }
    struct nvme_tcp_command *command = find_receiver(tcp, header, data_bytes);
    if (command) {
        memcpy(command->buffer, data, data_bytes);
        note_received(command, data_bytes, true);
    }
}

static void begin(void *owner, const uint8_t *header, uint32_t data_bytes) {
    struct nvme_tcp_queue *tcp = owner;
    tcp->incoming = NULL;
    tcp->destination = NULL;
    if (!is_ordinary(tcp, header))
        return;
    if (header[NVME_PDU_TYPE] == NVME_PDU_HOST_DATA) {
        tcp->incoming = find_receiver(tcp, header, data_bytes);
        tcp->destination = tcp->incoming ? tcp->incoming->buffer : NULL;
        return;
    }
    struct nvme_command *command = take_capsule(tcp, header, data_bytes);
    if (command)
        tcp->incoming = nvme_tcp_command_of(command);
    if (command && !command->status)
        tcp->destination = nvme_command_buffer(command);
}

static struct iovec destination(void *owner, uint32_t offset_bytes) {
    const struct nvme_tcp_queue *tcp = owner;
    return (struct iovec){tcp->destination ? tcp->destination + offset_bytes : NULL, SIZE_MAX};
}

static void end(void *owner, const uint8_t *header, bool digest_is_good) {
    struct nvme_tcp_queue *tcp = owner;
    struct nvme_tcp_command *command = tcp->incoming;
    tcp->incoming = NULL;
    if (!command)
        return;
    if (header[NVME_PDU_TYPE] == NVME_PDU_HOST_DATA) {
        note_received(command, get_le32(header + NVME_PDU_DATA_LENGTH), digest_is_good);
        return;
    }
    if (!digest_is_good)
        command->command.status = NVME_TRANSIENT_TRANSPORT_ERROR;
    nvme_command_submit(&command->command, tcp->destination);
}

/* The queue is closed first, so that no step that ends here starts anything new. */
static void closed(void *owner, int code, const char *reason) {
    struct nvme_tcp_queue *tcp = owner;
    pdu_stream_destroy(&tcp->pdus);
    nvme_queue_mover_closed(&tcp->queue, code, reason);
    list_splice(&tcp->receiving, &tcp->cancelled);
    for (struct list_node *node; (node = list_first(&tcp->receiving));) {
        struct nvme_tcp_command *command = container_of(node, struct nvme_tcp_command, node);
        nvme_tcp_stop_receiving(command);
        nvme_step_done(&command->command, STEP_LOST);
    }
}

const struct pdu_handler nvme_tcp_pdu_handler = {whole, begin, destination, end, closed};
