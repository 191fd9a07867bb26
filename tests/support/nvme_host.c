/* The queues and commands of the raw host that nvme_host.h describes. */
#include "support/nvme_host.h"

#include "base/crc32c.h"

#include <stdlib.h>

/* ---- Commands ---- */

struct raw_command *raw_describe(struct raw_command *command, bool is_in_capsule) {
    memset(command->entry + NVME_SGL_ADDRESS, 0, 16);
    command->is_in_capsule = is_in_capsule;
    if (is_in_capsule) {
        put_le32(command->entry + NVME_SGL_LENGTH, command->data_bytes);
        command->entry[NVME_SGL_TYPE] = NVME_SGL_IN_CAPSULE;
    } else {
        command->queue->mover->describe(command);
    }
    return command;
}

struct raw_command *raw_command(struct raw_queue *queue, uint8_t opcode, uint32_t nsid, void *data,
                                uint32_t data_bytes) {
    struct raw_command *command;
    uint16_t id;
    do {
        id = (uint16_t)(queue->command_count++ * 0x1001); /* as Linux has a generation on top */
        command = &queue->commands[id % RAW_COMMANDS];
    } while (command->is_posted && !command->is_done);
    *command = (struct raw_command){.entry = {opcode, NVME_POINTER_IS_SGL},
                                    .queue = queue,
                                    .data = data,
                                    .data_bytes = data_bytes,
                                    .status = RAW_UNANSWERED};
    put_le16(command->entry + NVME_COMMAND_ID, id);
    put_le32(command->entry + NVME_NSID, nsid);
    bool is_control = opcode == NVME_FABRICS || !queue->id;
    uint32_t capsule_bytes = is_control && queue->mover == &raw_tcp_mover
                                 ? NVME_TCP_CONTROL_DATA_BYTES
                                 : queue->capsule_bytes;
    queue->last = command;
    return raw_describe(command, nvme_direction(command->entry) == NVME_DATA_OUT && data_bytes &&
                                     data_bytes <= capsule_bytes &&
                                     (is_control || !queue->options.avoids_capsule_data));
}

struct raw_command *raw_fabrics(struct raw_queue *queue, uint8_t type, void *data,
                                uint32_t data_bytes) {
    return raw_command(queue, NVME_FABRICS, type, data, data_bytes);
}

struct raw_command *raw_dword(struct raw_command *command, unsigned number, uint32_t value) {
    put_le32(command->entry + 4 * number, value);
    return command;
}

struct raw_command *raw_io(struct raw_queue *queue, uint8_t opcode, uint32_t nsid, uint64_t lba,
                           void *data, uint32_t length_bytes) {
    struct raw_command *command = raw_command(queue, opcode, nsid, data, data ? length_bytes : 0);
    put_le64(command->entry + NVME_IO_LBA, lba);
    put_le16(command->entry + NVME_IO_BLOCKS, length_bytes / RAW_BLOCK_BYTES - 1);
    return command;
}

struct raw_command *raw_log(struct raw_queue *admin, uint8_t log, uint64_t offset_bytes, void *data,
                            uint32_t data_bytes) {
    struct raw_command *command =
        raw_command(admin, NVME_GET_LOG_PAGE, NVME_ALL_NAMESPACES, data, data_bytes);
    command->entry[NVME_LOG_ID] = log;
    put_le32(command->entry + NVME_LOG_DWORDS, data_bytes / 4 - 1);
    put_le64(command->entry + NVME_LOG_OFFSET, offset_bytes);
    return command;
}

struct raw_command *raw_post(struct raw_command *command) {
    command->is_posted = true;
    if (!command->queue->has_ended)
        command->queue->mover->post(command);
    return command;
}

uint16_t raw_finish(struct raw_command *command) {
    nvme_await(command->is_done || command->queue->has_ended);
    return command->status;
}

uint16_t raw_run(struct raw_command *command) {
    return raw_finish(raw_post(command));
}

bool raw_is_pending(struct raw_command *command) {
    nvme_settle();
    return !command->is_done && !command->queue->has_ended;
}

/* ---- Whole commands ---- */

uint64_t raw_get_property(struct raw_queue *admin, uint32_t offset) {
    struct raw_command *command = raw_fabrics(admin, NVME_PROPERTY_GET, NULL, 0);
    expect_success(raw_run(raw_dword(raw_dword(command, 10, offset == NVME_CAP), 11, offset)));
    return command->result;
}

uint16_t raw_set_property(struct raw_queue *admin, uint32_t offset, uint32_t value) {
    struct raw_command *command = raw_fabrics(admin, NVME_PROPERTY_SET, NULL, 0);
    return raw_run(raw_dword(raw_dword(command, 11, offset), 12, value));
}

const uint8_t *raw_identify(struct raw_queue *admin, uint8_t kind, uint32_t nsid) {
    static uint8_t page[NVME_IDENTIFY_BYTES];
    memset(page, 0xee, sizeof page);
    expect_success(
        raw_run(raw_dword(raw_command(admin, NVME_IDENTIFY, nsid, page, sizeof page), 10, kind)));
    return page;
}

uint16_t raw_set_feature(struct raw_queue *admin, uint8_t feature, uint32_t value) {
    struct raw_command *command = raw_command(admin, NVME_SET_FEATURES, 0, NULL, 0);
    return raw_run(raw_dword(raw_dword(command, 10, feature), 11, value));
}

uint32_t raw_get_feature(struct raw_queue *admin, uint8_t feature) {
    expect_success(
        raw_run(raw_dword(raw_command(admin, NVME_GET_FEATURES, 0, NULL, 0), 10, feature)));
    return (uint32_t)admin->last->result;
}

uint16_t raw_write_block(struct raw_queue *queue, uint32_t nsid, uint64_t lba, uint8_t value) {
    static uint8_t block[RAW_BLOCK_BYTES];
    memset(block, value, sizeof block);
    return raw_run(raw_io(queue, NVME_WRITE, nsid, lba, block, sizeof block));
}

uint16_t raw_read_block(struct raw_queue *queue, uint32_t nsid, uint64_t lba) {
    static uint8_t block[RAW_BLOCK_BYTES];
    return raw_run(raw_io(queue, NVME_READ, nsid, lba, block, sizeof block));
}

void raw_expect_alive(struct raw_queue *queue) {
    expect_success(queue->id ? raw_read_block(queue, 1, 0)
                             : raw_run(raw_command(queue, NVME_KEEP_ALIVE, 0, NULL, 0)));
}

/* ---- Queues ---- */

static bool poll_queue(struct nvme_rig_client *client) {
    struct raw_queue *queue = container_of(client, struct raw_queue, client);
    return !queue->has_ended && queue->mover->poll(queue);
}

void raw_close(struct raw_queue *queue) {
    queue->mover->close(queue);
    queue->has_ended = true;
}

static void destroy_queue(struct nvme_rig_client *client) {
    struct raw_queue *queue = container_of(client, struct raw_queue, client);
    raw_close(queue);
    free(queue);
}

bool raw_was_dropped(struct raw_queue *queue) {
    nvme_settle();
    return queue->has_ended;
}

struct raw_queue *raw_create(const struct raw_options *given, uint16_t id) {
    struct raw_options options = given ? *given : (struct raw_options){0};
    options.rig = options.rig ? options.rig : nvme_rig;
    options.host = options.host ? options.host : RAW_HOST;
    options.subsystem = options.subsystem ? options.subsystem : NVME_RIG_SUBSYSTEM;
    if (!options.transport)
        options.transport = options.rig->options.is_rdma ? RAW_RDMA : RAW_TCP;
    struct raw_queue *queue = calloc(1, sizeof *queue);
    queue->client = (struct nvme_rig_client){poll_queue, destroy_queue, options.rig};
    queue->options = options;
    queue->mover = options.transport == RAW_RDMA ? &raw_rdma_mover : &raw_tcp_mover;
    queue->id = id;
    queue->entries = id && options.entries ? options.entries : NVME_ADMIN_ENTRIES;
    queue->controller_id = NVME_ANY_CONTROLLER;
    queue->fd = -1;
    nvme_rig_add_client(&queue->client);
    return queue;
}

struct raw_queue *raw_dial(const struct raw_options *options, uint16_t id) {
    struct raw_queue *queue = raw_create(options, id);
    queue->mover->dial(queue);
    return queue;
}

struct raw_queue *raw_dial_io(struct raw_queue *admin, uint16_t id, unsigned shard) {
    struct raw_options options = admin->options;
    options.shard = shard;
    options.entries = options.entries ? options.entries : admin->io_entries;
    struct raw_queue *queue = raw_create(&options, id);
    queue->controller_id = admin->controller_id;
    queue->capsule_bytes = admin->io_capsule_bytes;
    queue->mover->dial(queue);
    return queue;
}

struct raw_command *raw_connect_command(struct raw_queue *queue,
                                        uint8_t data[NVME_CONNECT_DATA_BYTES]) {
    const struct raw_options *options = &queue->options;
    memset(data, 0, NVME_CONNECT_DATA_BYTES);
    memset(data + NVME_CONNECT_HOST_ID, options->host_id, NVME_HOST_ID_BYTES);
    if (!options->host_id)
        put_le32(data + NVME_CONNECT_HOST_ID,
                 crc32c_add(CRC32C_START, options->host, strlen(options->host)));
    put_le16(data + NVME_CONNECT_CONTROLLER_ID, queue->controller_id);
    strncpy((char *)data + NVME_CONNECT_SUBSYSTEM_NQN, options->subsystem, NVME_NQN_FIELD_BYTES);
    strncpy((char *)data + NVME_CONNECT_HOST_NQN, options->host, NVME_NQN_FIELD_BYTES);
    struct raw_command *command = raw_fabrics(queue, NVME_CONNECT, data, NVME_CONNECT_DATA_BYTES);
    put_le16(command->entry + NVME_CONNECT_QUEUE_ID, queue->id);
    put_le16(command->entry + NVME_CONNECT_QUEUE_SIZE, queue->entries - 1);
    if (options->without_flow_control)
        command->entry[NVME_CONNECT_ATTRIBUTES] = NVME_CONNECT_NO_FLOW_CONTROL;
    if (!queue->id)
        put_le32(command->entry + NVME_CONNECT_KEEP_ALIVE_MS, options->keep_alive_ms);
    return command;
}

uint16_t raw_connect(struct raw_queue *queue) {
    uint8_t data[NVME_CONNECT_DATA_BYTES];
    uint16_t status = raw_run(raw_connect_command(queue, data));
    if (status == NVME_SUCCESS && !queue->id)
        queue->controller_id = (uint16_t)queue->last->result;
    return status;
}

void raw_enable(struct raw_queue *admin) {
    admin->io_entries = (uint16_t)(raw_get_property(admin, NVME_CAP) + 1);
    expect_success(raw_set_property(admin, NVME_CC, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE));
    nvme_await(raw_get_property(admin, NVME_CSTS) == NVME_CSTS_READY);
    if (strcmp(admin->options.subsystem, NVME_DISCOVERY_NQN) == 0)
        return;
    const uint8_t *page = raw_identify(admin, NVME_IDENTIFY_CONTROLLER, 0);
    admin->io_capsule_bytes = get_le32(page + NVME_CTRL_IOCCSZ) * 16 - NVME_ENTRY_BYTES;
    expect_success(raw_set_feature(admin, NVME_FEATURE_QUEUE_COUNT, 0xfffefffe));
    admin->io_queue_count = (uint16_t)(admin->last->result + 1);
}

struct raw_queue *raw_admin(const struct raw_options *options) {
    struct raw_queue *admin = raw_dial(options, 0);
    expect_success(raw_connect(admin));
    raw_enable(admin);
    return admin;
}

struct raw_queue *raw_io_queue(struct raw_queue *admin, uint16_t id, unsigned shard) {
    struct raw_queue *queue = raw_dial_io(admin, id, shard);
    expect_success(raw_connect(queue));
    return queue;
}

struct raw_queue *raw_host(const struct raw_options *options, struct raw_queue **admin) {
    struct raw_queue *own = raw_admin(options);
    if (admin)
        *admin = own;
    return raw_io_queue(own, 1, own->options.shard);
}
