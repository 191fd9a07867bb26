/* The raw host's NVMe/TCP, over a socket pair. */
#include "base/crc32c.h"
#include "support/nvme_host_mover.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static uint8_t *make_room(struct raw_bytes *buffer, size_t length_bytes) {
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
    if (buffer->end + length_bytes > buffer->capacity) {
        buffer->capacity = 2 * (buffer->end + length_bytes);
        uint8_t *grown = realloc(buffer->bytes, buffer->capacity);
        assert_non_null(grown);
        buffer->bytes = grown;
    }
    return buffer->bytes + buffer->end;
}

static uint32_t digest_of(const uint8_t *bytes, size_t length_bytes) {
    return ~crc32c_add(CRC32C_START, bytes, length_bytes);
}

/* ---- Sending ---- */

static bool write_some(struct raw_queue *queue) {
    struct raw_bytes *output = &queue->output;
    size_t length_bytes = min_size(output->end - output->start,
                                   queue->fragment_bytes ? queue->fragment_bytes : SIZE_MAX);
    if (!length_bytes)
        return false;
    ssize_t result = send(queue->fd, output->bytes + output->start, length_bytes, MSG_NOSIGNAL);
    output->start += result > 0 ? result : 0;
    return result > 0;
}

static void commit(struct raw_queue *queue, size_t length_bytes) {
    queue->output.end += length_bytes;
    if (!queue->fragment_bytes)
        write_some(queue);
}

void raw_tcp_send(struct raw_queue *queue, const void *bytes, size_t length_bytes) {
    memcpy(make_room(&queue->output, length_bytes), bytes, length_bytes);
    commit(queue, length_bytes);
}

void raw_tcp_send_pdu(struct raw_queue *queue, const uint8_t *header, const void *data,
                      uint32_t data_bytes) {
    uint32_t header_bytes = header[NVME_PDU_HEADER_LENGTH];
    uint32_t start_bytes = header_bytes + (queue->has_header_digest ? 4 : 0);
    bool has_data_digest = queue->has_data_digest && data_bytes;
    uint32_t pdu_bytes = start_bytes + data_bytes + (has_data_digest ? 4 : 0);
    uint8_t *pdu = memcpy(make_room(&queue->output, pdu_bytes), header, header_bytes);
    pdu[NVME_PDU_FLAGS] |= (queue->has_header_digest ? NVME_PDU_HAS_HEADER_DIGEST : 0) |
                           (has_data_digest ? NVME_PDU_HAS_DATA_DIGEST : 0);
    pdu[NVME_PDU_DATA_START] = data_bytes ? start_bytes : 0;
    put_le32(pdu + NVME_PDU_LENGTH, pdu_bytes);
    if (queue->has_header_digest)
        put_le32(pdu + header_bytes, digest_of(pdu, header_bytes));
    if (data_bytes)
        memcpy(pdu + start_bytes, data, data_bytes);
    if (has_data_digest)
        put_le32(pdu + start_bytes + data_bytes, digest_of(data, data_bytes));
    pdu[queue->damaged_byte] ^= queue->damaged_byte != 0;
    queue->damaged_byte = 0;
    commit(queue, pdu_bytes);
}

void raw_tcp_send_data(struct raw_command *command, uint32_t length_bytes) {
    uint32_t offset_bytes = command->moved_bytes;
    command->moved_bytes += length_bytes;
    uint8_t header[NVME_PDU_SHORT_BYTES] = {
        NVME_PDU_HOST_DATA, command->moved_bytes == command->asked_bytes ? NVME_PDU_LAST : 0,
        sizeof header};
    memcpy(header + NVME_PDU_COMMAND_ID, command->entry + NVME_COMMAND_ID, 2);
    put_le16(header + NVME_PDU_TRANSFER_TAG, command->transfer_tag);
    put_le32(header + NVME_PDU_DATA_OFFSET, offset_bytes);
    put_le32(header + NVME_PDU_DATA_LENGTH, length_bytes);
    raw_tcp_send_pdu(command->queue, header, command->data + offset_bytes, length_bytes);
}

void raw_answer(struct raw_command *command) {
    const struct raw_queue *queue = command->queue;
    uint32_t most_bytes = queue->options.host_data_bytes ? queue->options.host_data_bytes
                                                         : queue->host_data_bytes_max;
    command->withholds = false;
    while (command->moved_bytes < command->asked_bytes)
        raw_tcp_send_data(command, min32(command->asked_bytes - command->moved_bytes, most_bytes));
}

static void describe(struct raw_command *command) {
    put_le32(command->entry + NVME_SGL_LENGTH, command->data_bytes);
    command->entry[NVME_SGL_TYPE] = NVME_SGL_TRANSPORT;
}

static void post(struct raw_command *command) {
    uint8_t header[NVME_PDU_COMMON_BYTES + NVME_ENTRY_BYTES] = {NVME_PDU_COMMAND, 0, sizeof header};
    memcpy(header + NVME_PDU_COMMON_BYTES, command->entry, NVME_ENTRY_BYTES);
    raw_tcp_send_pdu(command->queue, header, command->data,
                     command->is_in_capsule ? command->data_bytes : 0);
}

/* ---- Receiving ---- */

static void take_initialization(struct raw_queue *queue, const uint8_t *pdu) {
    assert_false(queue->is_initialized);
    assert_int_equal(pdu[NVME_PDU_HEADER_LENGTH], NVME_PDU_INITIALIZE_BYTES);
    assert_int_equal(get_le32(pdu + NVME_PDU_LENGTH), NVME_PDU_INITIALIZE_BYTES);
    assert_int_equal(get_le16(pdu + NVME_PDU_VERSION), 0);
    assert_int_equal(pdu[NVME_PDU_ALIGNMENT], 0); /* Linux takes no other */
    queue->is_initialized = true;
    queue->has_header_digest = pdu[NVME_PDU_DIGESTS] & NVME_PDU_HAS_HEADER_DIGEST;
    queue->has_data_digest = pdu[NVME_PDU_DIGESTS] & NVME_PDU_HAS_DATA_DIGEST;
    queue->host_data_bytes_max = get_le32(pdu + NVME_PDU_HOST_DATA_MAX);
    assert_true(queue->host_data_bytes_max >= 4096 && queue->host_data_bytes_max % 4 == 0);
}

static void take_response(struct raw_queue *queue, const uint8_t *pdu) {
    struct raw_command *command = raw_complete(queue, pdu + NVME_PDU_COMMON_BYTES);
    if (command->status == NVME_SUCCESS && nvme_direction(command->entry) == NVME_DATA_IN) {
        assert_int_equal(command->moved_bytes, command->data_bytes);
        assert_int_equal(command->has_last_data, command->data_bytes != 0);
    }
}

static void take_r2t(struct raw_queue *queue, const uint8_t *pdu) {
    struct raw_command *command = raw_find(queue, pdu + NVME_PDU_COMMAND_ID);
    uint32_t length_bytes = get_le32(pdu + NVME_PDU_DATA_LENGTH);
    assert_false(command->is_in_capsule);
    assert_int_equal(nvme_direction(command->entry), NVME_DATA_OUT);
    assert_int_equal(command->moved_bytes, command->asked_bytes);
    assert_int_equal(get_le32(pdu + NVME_PDU_DATA_OFFSET), command->moved_bytes);
    assert_in_range(length_bytes, 1, command->data_bytes - command->moved_bytes);
    command->asked_bytes += length_bytes;
    command->transfer_tag = get_le16(pdu + NVME_PDU_TRANSFER_TAG);
    if (!command->withholds)
        raw_answer(command);
}

static void take_data(struct raw_queue *queue, const uint8_t *pdu, uint32_t header_bytes) {
    struct raw_command *command = raw_find(queue, pdu + NVME_PDU_COMMAND_ID);
    uint32_t start_bytes = pdu[NVME_PDU_DATA_START];
    uint32_t alignment_bytes = 4 * (queue->options.alignment + 1);
    uint32_t length_bytes = get_le32(pdu + NVME_PDU_DATA_LENGTH);
    const uint8_t *data = pdu + start_bytes;
    assert_int_equal(start_bytes,
                     (header_bytes + alignment_bytes - 1) / alignment_bytes * alignment_bytes);
    assert_true(is_zeroed(pdu + header_bytes, start_bytes - header_bytes));
    assert_int_equal(get_le32(pdu + NVME_PDU_LENGTH),
                     start_bytes + length_bytes + (queue->has_data_digest ? 4 : 0));
    assert_int_equal(!!(pdu[NVME_PDU_FLAGS] & NVME_PDU_HAS_DATA_DIGEST), queue->has_data_digest);
    if (queue->has_data_digest)
        assert_int_equal(get_le32(data + length_bytes), digest_of(data, length_bytes));
    assert_int_equal(nvme_direction(command->entry), NVME_DATA_IN);
    assert_false(command->has_last_data);
    assert_int_equal(get_le32(pdu + NVME_PDU_DATA_OFFSET), command->moved_bytes);
    assert_in_range(length_bytes, 1, command->data_bytes - command->moved_bytes);
    memcpy(command->data + command->moved_bytes, data, length_bytes);
    command->moved_bytes += length_bytes;
    command->has_last_data = pdu[NVME_PDU_FLAGS] & NVME_PDU_LAST;
    if (pdu[NVME_PDU_FLAGS] & NVME_PDU_SUCCESS) {
        assert_true(command->has_last_data && queue->options.without_flow_control);
        assert_int_equal(command->moved_bytes, command->data_bytes);
        command->is_done = command->has_no_response = true;
        command->status = NVME_SUCCESS;
        queue->completion_count++;
    }
}

static void take_pdu(struct raw_queue *queue, const uint8_t *pdu) {
    uint8_t type = pdu[NVME_PDU_TYPE];
    uint32_t header_bytes = NVME_PDU_SHORT_BYTES + (queue->has_header_digest ? 4 : 0);
    assert_int_equal(queue->fatal_status, 0);
    if (type == NVME_PDU_INITIALIZE_RESPONSE) {
        take_initialization(queue, pdu);
        return;
    }
    assert_int_equal(pdu[NVME_PDU_HEADER_LENGTH], NVME_PDU_SHORT_BYTES);
    if (type == NVME_PDU_CONTROLLER_TERMINATE) {
        assert_in_range(get_le32(pdu + NVME_PDU_LENGTH), NVME_PDU_SHORT_BYTES, 152);
        queue->fatal_status = get_le16(pdu + NVME_PDU_FATAL_STATUS);
        queue->fatal_detail = get_le32(pdu + NVME_PDU_FATAL_DETAIL);
        return;
    }
    assert_int_equal(pdu[NVME_PDU_FLAGS] & NVME_PDU_HAS_HEADER_DIGEST, queue->has_header_digest);
    if (queue->has_header_digest)
        assert_int_equal(get_le32(pdu + NVME_PDU_SHORT_BYTES),
                         digest_of(pdu, NVME_PDU_SHORT_BYTES));
    if (type == NVME_PDU_CONTROLLER_DATA) {
        take_data(queue, pdu, header_bytes);
        return;
    }
    assert_int_equal(get_le32(pdu + NVME_PDU_LENGTH), header_bytes);
    assert_true(type == NVME_PDU_RESPONSE || type == NVME_PDU_R2T);
    (type == NVME_PDU_RESPONSE ? take_response : take_r2t)(queue, pdu);
}

static bool read_some(struct raw_queue *queue) {
    struct raw_bytes *input = &queue->input;
    ssize_t result = recv(queue->fd, make_room(input, 256 * KIB), 256 * KIB, 0);
    if (result < 0 && errno == EAGAIN)
        return false;
    queue->has_ended = result <= 0;
    input->end += result > 0 ? result : 0;
    while (input->end - input->start >= NVME_PDU_COMMON_BYTES) {
        const uint8_t *pdu = input->bytes + input->start;
        if (input->end - input->start < get_le32(pdu + NVME_PDU_LENGTH))
            break;
        take_pdu(queue, pdu);
        input->start += get_le32(pdu + NVME_PDU_LENGTH);
    }
    return true;
}

/* ---- The connection ---- */

static bool poll_socket(struct raw_queue *queue) {
    if (queue->fd < 0)
        return false;
    bool has_written = write_some(queue);
    return (!queue->is_deaf && read_some(queue)) || has_written;
}

void raw_tcp_open(struct raw_queue *queue) {
    const struct raw_options *options = &queue->options;
    struct address source = raw_source(queue);
    queue->fd = nvme_rig_connect(options->rig, options->shard,
                                 &options->rig->portals[options->portal].address, &source);
}

static void dial(struct raw_queue *queue) {
    uint8_t request[NVME_PDU_INITIALIZE_BYTES] = {
        NVME_PDU_INITIALIZE_REQUEST, 0,
        sizeof request, [NVME_PDU_ALIGNMENT] = queue->options.alignment,
        [NVME_PDU_DIGESTS] = queue->options.header_digest | queue->options.data_digest << 1};
    raw_tcp_open(queue);
    raw_tcp_send_pdu(queue, request, NULL, 0);
    nvme_await(queue->is_initialized || queue->has_ended);
    if (queue->is_initialized)
        assert_int_equal(queue->has_header_digest | queue->has_data_digest << 1,
                         request[NVME_PDU_DIGESTS]);
}

static void close_socket(struct raw_queue *queue) {
    if (queue->fd >= 0)
        close(queue->fd);
    queue->fd = -1;
    free(queue->input.bytes);
    free(queue->output.bytes);
    queue->input = queue->output = (struct raw_bytes){0};
}

const struct raw_mover raw_tcp_mover = {dial, describe, post, poll_socket, close_socket};
