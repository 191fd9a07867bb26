#include "mock_controller.h"

#include "rdma/loopback/loopback.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { CAPSULE_BYTES = 4096 };

struct fake_target fake;

static void add_text(char *text, const char *word, const char *ending) {
    size_t used_bytes = strlen(text);
    (void)snprintf(text + used_bytes, sizeof fake.journal - used_bytes, "%s%s", word, ending);
}

/* ---- Sending ---- */

struct fake_work {
    struct channel_work work;
    struct channel *channel;
    struct remote_segment segment;
    uint32_t message_bytes;
    uint8_t message[NVME_ENTRY_BYTES];
};

static uint32_t compose(struct channel_work *work, uint8_t *message) {
    struct fake_work *own = (struct fake_work *)work;
    memcpy(message, own->message, own->message_bytes);
    return own->message_bytes;
}

static void work_done(struct channel_work *work, bool complete) {
    if (work->local)
        pool_give(channel_pool(((struct fake_work *)work)->channel), work->local,
                  work->length_bytes);
    free(work);
}

void fake_send_message(struct fake_queue *queue, const void *bytes, uint32_t length_bytes,
                       uint32_t key) {
    struct fake_work *own = malloc(sizeof *own);
    *own = (struct fake_work){
        .work = {.compose = compose, .done = work_done, .invalidates = key, .invalidate_key = key},
        .message_bytes = length_bytes};
    memcpy(own->message, bytes, length_bytes);
    channel_submit(queue->channel, &own->work);
}

void fake_write_remote(struct fake_queue *queue, const uint8_t *entry, const void *data,
                       uint32_t length_bytes) {
    struct fake_work *own = malloc(sizeof *own);
    *own = (struct fake_work){
        .work = {.transfer = TRANSFER_WRITE,
                 .local = pool_take(channel_pool(queue->channel), length_bytes, NULL),
                 .length_bytes = length_bytes,
                 .segments = &own->segment,
                 .done = work_done},
        .channel = queue->channel,
        .segment = {get_le64(entry + NVME_SGL_ADDRESS), get_le32(entry + NVME_SGL_KEY),
                    length_bytes}};
    memcpy(own->work.local, data, length_bytes);
    channel_submit(queue->channel, &own->work);
}

static void send_pdu(struct fake_queue *queue, uint8_t *header, uint8_t header_bytes,
                     const uint8_t *data, uint32_t data_bytes) {
    header[NVME_PDU_HEADER_LENGTH] = header_bytes;
    header[NVME_PDU_DATA_START] = data_bytes ? header_bytes : 0;
    put_le32(header + NVME_PDU_LENGTH, header_bytes + data_bytes);
    if (fake.damage)
        fake.damage(header, header_bytes);
    stream_copy(queue->pdus.stream, header, header_bytes);
    stream_copy(queue->pdus.stream, data, data_bytes);
}

static void send_transfer(struct fake_queue *queue, const uint8_t *entry, uint8_t *header,
                          const uint8_t *data, uint32_t length_bytes) {
    memcpy(header + NVME_PDU_COMMAND_ID, entry + NVME_COMMAND_ID, 2);
    put_le32(header + NVME_PDU_DATA_LENGTH, length_bytes);
    send_pdu(queue, header, NVME_PDU_SHORT_BYTES, data,
             header[NVME_PDU_TYPE] == NVME_PDU_R2T ? 0 : length_bytes);
}

void fake_send_transfer(struct fake_queue *queue, const uint8_t *entry, enum nvme_pdu_type type,
                        uint8_t flags, uint32_t offset_bytes, uint32_t length_bytes) {
    uint8_t header[NVME_PDU_SHORT_BYTES] = {type, flags};
    put_le32(header + NVME_PDU_DATA_OFFSET, offset_bytes);
    send_transfer(queue, entry, header, fake.content, length_bytes);
}

void fake_complete(struct fake_queue *queue, const uint8_t *entry, uint16_t status,
                   uint64_t result) {
    uint8_t pdu[NVME_PDU_SHORT_BYTES] = {NVME_PDU_RESPONSE};
    uint8_t *completion = pdu + NVME_PDU_COMMON_BYTES;
    put_le64(completion + NVME_COMPLETION_RESULT, result);
    memcpy(completion + NVME_COMPLETION_COMMAND_ID, entry + NVME_COMMAND_ID, 2);
    put_le16(completion + NVME_COMPLETION_STATUS, status << 1);
    if (!queue->channel) {
        send_pdu(queue, pdu, sizeof pdu, NULL, 0);
        return;
    }
    if (fake.damage)
        fake.damage(completion, NVME_COMPLETION_BYTES);
    fake_send_message(queue, completion, NVME_COMPLETION_BYTES, 0);
}

static uint32_t data_bytes_of(const uint8_t *entry) {
    return get_le32(entry + NVME_SGL_LENGTH) & 0xffffff;
}

void fake_reply(struct fake_queue *queue, const uint8_t *entry, const uint8_t *data) {
    static uint8_t copy[FAKE_DISK_BYTES];
    uint8_t header[NVME_PDU_SHORT_BYTES] = {NVME_PDU_CONTROLLER_DATA, NVME_PDU_LAST};
    uint32_t length_bytes = data_bytes_of(entry);
    memcpy(copy, data, length_bytes);
    if (fake.damage)
        fake.damage(copy, length_bytes);
    if (queue->channel)
        fake_write_remote(queue, entry, copy, length_bytes);
    else
        send_transfer(queue, entry, header, copy, length_bytes);
    fake_complete(queue, entry, NVME_SUCCESS, 0);
}

/* ---- Answering ---- */

static void describe(struct fake_queue *queue, const uint8_t *entry) {
    static uint8_t page[FAKE_DISK_BYTES / 16];
    const struct fake_path *path = queue->path;
    uint8_t kind = entry[NVME_DWORD_10];
    memset(page, 0, sizeof page);
    if (entry[NVME_OPCODE] == NVME_GET_LOG_PAGE) {
        page[NVME_ANA_GROUP_COUNT] = page[NVME_ANA_HEADER_BYTES + NVME_ANA_GROUP_ID] = 1;
        page[NVME_ANA_HEADER_BYTES + NVME_ANA_STATE] = path->ana_state;
    } else if (kind == NVME_IDENTIFY_CONTROLLER) {
        memcpy(page, fake.controller, NVME_IDENTIFY_BYTES);
    } else if (kind == NVME_IDENTIFY_NAMESPACE) {
        memcpy(page, fake.namespace, NVME_IDENTIFY_BYTES);
        (void)sprintf((char *)page + NVME_NS_ORIGIN_MARK, "%s",
                      path->server ? NVME_ORIGIN_MARK : "");
        put_le32(page + NVME_NS_ORIGIN_SERVER, path->server);
    } else if (kind == NVME_IDENTIFY_DESCRIPTORS) {
        page[0] = NVME_ID_UUID;
        page[1] = 16;
        memset(page + NVME_DESCRIPTOR_HEADER_BYTES, path->uuid, 16);
    }
    fake_reply(queue, entry, page);
}

static uint8_t *blocks_of(const uint8_t *entry) {
    return fake.content + get_le64(entry + NVME_IO_LBA) * FAKE_BLOCK_BYTES % (FAKE_DISK_BYTES / 2);
}

static void answer_io(struct fake_queue *queue, const uint8_t *entry, const uint8_t *data,
                      uint32_t data_bytes) {
    if (queue->path->ana_state == NVME_ANA_STATE_INACCESSIBLE) {
        fake_complete(queue, entry, NVME_ANA_INACCESSIBLE, 0);
    } else if (queue->path->ana_state == NVME_ANA_STATE_CHANGE) {
        fake_complete(queue, entry, NVME_ANA_TRANSITION, 0);
    } else if (entry[NVME_OPCODE] == NVME_READ) {
        fake_reply(queue, entry, blocks_of(entry));
    } else if (entry[NVME_SGL_TYPE] == NVME_SGL_TRANSPORT && data_bytes_of(entry)) {
        memcpy(queue->awaiting_data, entry, NVME_ENTRY_BYTES);
        fake_send_transfer(queue, entry, NVME_PDU_R2T, 0, 0, data_bytes_of(entry));
    } else {
        if (data_bytes)
            memcpy(entry[NVME_OPCODE] == NVME_WRITE ? blocks_of(entry) : fake.content, data,
                   data_bytes);
        fake_complete(queue, entry, NVME_SUCCESS, 0);
    }
}

static void answer(struct fake_queue *queue, const uint8_t *entry, const uint8_t *data,
                   uint32_t data_bytes) {
    uint8_t opcode = entry[NVME_OPCODE];
    if (opcode == NVME_FABRICS && entry[NVME_FABRICS_TYPE] == NVME_CONNECT)
        fake_complete(queue, entry, NVME_SUCCESS, fake.queue_count | fake.connect_flags);
    else if (opcode == NVME_FABRICS)
        fake_complete(queue, entry, NVME_SUCCESS,
                      entry[NVME_PROPERTY_IS_WIDE] ? fake.capabilities : NVME_CSTS_READY);
    else if (queue->id)
        answer_io(queue, entry, data, data_bytes);
    else if (opcode == NVME_IDENTIFY || opcode == NVME_GET_LOG_PAGE)
        describe(queue, entry);
    else if (opcode == NVME_EVENT_REQUEST)
        memcpy(queue->event_request, entry, NVME_ENTRY_BYTES);
    else
        fake_complete(queue, entry, NVME_SUCCESS, 0);
}

static const char *journal_word(const struct fake_queue *queue, const uint8_t *entry) {
    static const char *const words[] = {[NVME_FLUSH] = "flush",
                                        [NVME_WRITE] = "write",
                                        [NVME_READ] = "read",
                                        [NVME_WRITE_ZEROES] = "zero",
                                        [NVME_DATASET_MANAGEMENT] = "discard"};
    uint8_t opcode = entry[NVME_OPCODE];
    if (queue->id)
        return opcode < array_length(words) ? words[opcode] : NULL;
    if (opcode == NVME_FABRICS && entry[NVME_FABRICS_TYPE] == NVME_CONNECT)
        return "connect";
    return opcode == NVME_END_CONTROLLER ? "end" : NULL;
}

static void take_command(struct fake_queue *queue, const uint8_t *entry, const uint8_t *data,
                         uint32_t data_bytes) {
    if (entry[NVME_OPCODE] == NVME_FABRICS && entry[NVME_FABRICS_TYPE] == NVME_CONNECT) {
        queue->id = get_le16(entry + NVME_CONNECT_QUEUE_ID);
        *(queue->id ? &queue->path->io : &queue->path->admin) = queue;
    }
    const char *word = journal_word(queue, entry);
    if (word)
        add_text(fake.journal, word, queue->path == fake.paths ? "1 " : "2 ");
    if (queue->id) {
        memcpy(fake.last_io, entry, NVME_ENTRY_BYTES);
        fake.last_io_ns = loop_now_ns(fake.loop);
    }
    fake.keep_alives += !queue->id && entry[NVME_OPCODE] == NVME_KEEP_ALIVE;
    if (!queue->path->is_silent && !(fake.intercept && fake.intercept(queue, entry)))
        answer(queue, entry, data, data_bytes);
}

static void take_pdu(void *owner, const uint8_t *header, const uint8_t *data, uint32_t data_bytes) {
    struct fake_queue *queue = owner;
    uint8_t reply[NVME_PDU_INITIALIZE_BYTES];
    if (data_bytes)
        fake.last_data_start = header[NVME_PDU_DATA_START];
    if (header[NVME_PDU_TYPE] == NVME_PDU_COMMAND) {
        take_command(queue, header + NVME_PDU_COMMON_BYTES, data, data_bytes);
    } else if (header[NVME_PDU_TYPE] == NVME_PDU_HOST_DATA) {
        fake.longest_host_data_bytes = max32(fake.longest_host_data_bytes, data_bytes);
        memcpy(blocks_of(queue->awaiting_data) + get_le32(header + NVME_PDU_DATA_OFFSET), data,
               data_bytes);
        if (header[NVME_PDU_FLAGS] & NVME_PDU_LAST)
            fake_complete(queue, queue->awaiting_data, NVME_SUCCESS, 0);
    } else if (header[NVME_PDU_TYPE] == NVME_PDU_INITIALIZE_REQUEST && !queue->path->is_silent) {
        send_pdu(queue, memcpy(reply, fake.initialization, sizeof reply), sizeof reply, NULL, 0);
    }
}

/* ---- Connections ---- */

static struct fake_queue *new_queue(struct fake_path *path) {
    assert_true(fake.queue_count < FAKE_QUEUES_MAX);
    struct fake_queue *queue = fake.queues[fake.queue_count++] = calloc(1, sizeof *queue);
    queue->path = path;
    return queue;
}

void fake_cut(struct fake_queue *queue) {
    if (queue->pdus.stream)
        stream_close(queue->pdus.stream, ECONNRESET);
    if (queue->channel)
        channel_close(queue->channel, ECONNRESET, "cut");
}

static void queue_closed(void *owner, int code, const char *reason) {
    struct fake_queue *queue = owner;
    channel_destroy(queue->channel);
    queue->channel = NULL;
    pdu_stream_destroy(&queue->pdus);
}

static void begin_pdu(void *owner, const uint8_t *header, uint32_t data_bytes) {
}

static struct iovec room_for_pdu(void *owner, uint32_t offset_bytes) {
    return (struct iovec){((struct fake_queue *)owner)->arriving + offset_bytes, SIZE_MAX};
}

static void end_pdu(void *owner, const uint8_t *header, bool digest_is_good) {
    struct fake_queue *queue = owner;
    take_pdu(queue, header, queue->arriving, queue->pdus.shape.data_bytes);
}

int __wrap_socket_connect(const struct address *address, const struct origin *origin,
                          struct error *error) {
    static const struct pdu_handler handler = {take_pdu, begin_pdu, room_for_pdu, end_pdu,
                                               queue_closed};
    struct fake_path *path = &fake.paths[address_port(address) - 1];
    int ends[2];
    if (path->refuses)
        return fail(error, ECONNREFUSED, "connection refused") - 1;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    struct fake_queue *queue = new_queue(path);
    assert_true(nvme_pdu_stream_open(&queue->pdus, fake.loop, ends[0], false, &handler, queue));
    queue->pdus.receive_segment_bytes = sizeof queue->arriving;
    return ends[1];
}

bool __wrap_socket_is_retransmitting(int fd) {
    return fake.is_retransmitting;
}

static bool take_capsule(void *owner, const struct channel_message *message) {
    take_command(owner, message->bytes, message->bytes + NVME_ENTRY_BYTES,
                 message->length_bytes - NVME_ENTRY_BYTES);
    return true;
}

static void accept_pair(void *context, struct queue_pair *pair) {
    static const struct channel_handler handler = {.received = take_capsule,
                                                   .closed = queue_closed};
    static const struct channel_demand demand = {.credits = 128,
                                                 .receive_bytes = NVME_ENTRY_BYTES + CAPSULE_BYTES,
                                                 .send_bytes = NVME_ENTRY_BYTES,
                                                 .pool_bytes = MIB};
    static const uint8_t rejection[] = {0, 0, NVME_RDMA_NO_RESOURCES, 0};
    struct error error;
    if (((struct fake_path *)context)->refuses) {
        channel_refuse(pair, rejection, sizeof rejection);
        return;
    }
    struct fake_queue *queue = new_queue(context);
    queue->channel = channel_adopt(fake.loop, pair, &demand, &handler, queue, &error);
    assert_non_null(queue->channel);
    channel_accept(queue->channel, NULL, 0);
}

/* ---- The client ---- */

static unsigned unfinished;
static struct error first_failure;

void *fake_count_request(void) {
    if (!unfinished++)
        first_failure = (struct error){0};
    return NULL;
}

void fake_done(void *context, int result) {
    assert_true(unfinished-- > 0);
    if (result < 0 && !first_failure.code)
        fail(&first_failure, -result, "%s", penstock_error(fake.disk));
}

int fake_await(int queued_result) {
    if (queued_result < 0)
        fake_done(NULL, queued_result);
    uint64_t deadline_ns = loop_now_ns(fake.loop) + FAKE_TIMEOUT_NS;
    while (unfinished && loop_now_ns(fake.loop) <= deadline_ns)
        loop_turn(fake.loop, SECOND_NS);
    assert_int_equal(unfinished, 0);
    return -first_failure.code;
}

const char *fake_error(void) {
    return first_failure.message;
}

void fake_pass_time(uint64_t time_ns) {
    uint64_t until_ns = loop_now_ns(fake.loop) + time_ns;
    while (loop_now_ns(fake.loop) < until_ns)
        loop_turn(fake.loop, until_ns - loop_now_ns(fake.loop));
}

int fake_open(const char *url, const char *second_url) {
    const char *urls[] = {url, second_url};
    int result = fake_await(penstock_queue_open(fake.disk, urls, 1 + !!second_url, FAKE_DONE));
    if (result == 0)
        *fake.journal = '\0';
    return result;
}

int fake_read(void *buffer, size_t length_bytes) {
    return fake_await(penstock_queue_read(fake.disk, buffer, length_bytes, 0, FAKE_DONE));
}

int fake_write(size_t length_bytes, unsigned flags) {
    uint8_t *data = memset(malloc(length_bytes), 'w', length_bytes);
    int result =
        fake_await(penstock_queue_write(fake.disk, data, length_bytes, 0, flags, FAKE_DONE));
    free(data);
    return result;
}

static void keep_notice(void *context, const char *text) {
    add_text(fake.notices, text, "\n");
}

static void describe_a_plain_target(void) {
    fake.capabilities = 127;
    fake.initialization[NVME_PDU_TYPE] = NVME_PDU_INITIALIZE_RESPONSE;
    put_le32(fake.initialization + NVME_PDU_HOST_DATA_MAX, sizeof fake.queues[0]->arriving);
    fake.controller[NVME_CTRL_SN] = 's';
    fake.controller[NVME_CTRL_CMIC] = NVME_CMIC_ANA;
    fake.controller[NVME_CTRL_NANAGRPID] = fake.namespace[NVME_NS_ANAGRPID] = 1;
    fake.controller[NVME_CTRL_KAS] = 10;
    put_le32(fake.controller + NVME_CTRL_OAES, NVME_EVENTS_NAMESPACES);
    put_le32(fake.controller + NVME_CTRL_SGLS, NVME_SGLS_OFFSETS);
    put_le32(fake.controller + NVME_CTRL_IOCCSZ, (NVME_ENTRY_BYTES + CAPSULE_BYTES) / 16);
    put_le64(fake.namespace + NVME_NS_NSZE, FAKE_DISK_BYTES / FAKE_BLOCK_BYTES);
    fake.namespace[NVME_NS_LBAF + 2] = 9;
}

int fake_set_up(void **state) {
    memset(&fake, 0, sizeof fake);
    unfinished = 0;
    describe_a_plain_target();
    fake.loop = loop_create_simulated();
    /* Without memory windows, the target is given the caller's own memory. */
    struct loopback_provider_options options = {.without_memory_windows = true};
    fake.provider = loopback_provider_create(&options);
    fake.disk = client_create_embedded(fake.loop, fake.provider);
    penstock_on_notice(fake.disk, keep_notice, NULL);
    for (struct fake_path *path = fake.paths; path < fake.paths + 2; path++) {
        struct address address;
        struct error error;
        address_parse(&address, "127.0.0.1", 1 + (path - fake.paths));
        path->ana_state = NVME_ANA_STATE_OPTIMIZED;
        path->uuid = 0x11;
        path->listener =
            fake.provider->listen(fake.provider, fake.loop, &address, accept_pair, path, &error);
    }
    return 0;
}

int fake_tear_down(void **state) {
    client_start_destroy(fake.disk, FAKE_DONE);
    fake_await(0);
    fake_pass_time(SECOND_NS);
    assert_int_equal(loopback_provider_pair_count(fake.provider), 0);
    while (fake.queue_count--) {
        assert_null(fake.queues[fake.queue_count]->pdus.stream);
        free(fake.queues[fake.queue_count]);
    }
    for (struct fake_path *path = fake.paths; path < fake.paths + 2; path++)
        path->listener->close(path->listener);
    fake.provider->destroy(fake.provider);
    loop_destroy(fake.loop);
    return 0;
}
