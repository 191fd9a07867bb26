/* Connected NVMe hosts, on either data mover, while the disks and the catalog change. The first
 * byte has the hosts' options. Each step then has a byte that picks a queue and a byte that picks
 * an action. A command goes on with its opcode, flags, NSID, two bytes of length, dwords 10 to 12,
 * and a count of the data bytes that follow. */
#include "fuzz/targets.h"
#include "support/nvme_host.h"

#include <errno.h>

enum { ON_RDMA = 1, ON_RAM = 2, WITH_DIGESTS = 4, WITHOUT_FLOW_CONTROL = 8 };
enum { QUEUE_MASK = 7, OUTSIDE_CAPSULE = 8, WITHHOLDS = 16, IS_BATCHED = 32, IS_CUT = 64 };
enum { HOLD = 8, FAIL, WAIT, CLOSE, REMAP, SET_STATE, ANSWER, DETACH, ACTION_COUNT };
enum { STEPS_MAX = 30, QUEUE_COUNT = 7, DATA_BYTES_MAX = 64 * KIB };

static struct raw_queue *queues[QUEUE_COUNT];

static void guard_one_host(struct nvme_rig *rig) {
    static const char *names[] = {HARNESS_GUARDED_NQN};
    rig->rules[1] = (struct host_rule){.names = names,
                                       .name_count = 1,
                                       .account = {"host", HARNESS_DHCHAP_SECRET},
                                       .mutual_account = {"store", HARNESS_DHCHAP_MUTUAL_SECRET},
                                       .map = rig->rules[0].map};
    rig->targets[0].rule_count = 2;
}

/* Each queue is made when a step first needs it. An odd one is an I/O queue of the one before. */
static struct raw_queue *queue_at(unsigned index, uint8_t choices) {
    struct raw_options options = {
        .host = (const char *[]){RAW_HOST, RAW_OTHER_HOST, HARNESS_GUARDED_NQN}[index / 2 % 3],
        .subsystem = index == 6 ? NVME_DISCOVERY_NQN : NULL,
        .shard = index / 2 % 2,
        .entries = 16,
        .keep_alive_ms = index == 2 ? 5000 : 0,
        .header_digest = choices & WITH_DIGESTS,
        .data_digest = choices & WITH_DIGESTS,
        .invalidates = choices & WITH_DIGESTS,
        .without_flow_control = choices & WITHOUT_FLOW_CONTROL};
    if (queues[index])
        return queues[index];
    if (index % 2)
        queues[index] = raw_dial_io(queue_at(index - 1, choices), 1, 1);
    else if (index == 4)
        queues[index] = raw_dial(&options, 0);
    else
        return queues[index] = raw_admin(&options);
    raw_connect(queues[index]);
    return queues[index];
}

static void send_command(struct raw_queue *queue, uint8_t choices, struct input *input,
                         uint8_t *data) {
    uint8_t fields[5];
    input_take(input, fields, sizeof fields);
    uint32_t data_bytes = get_le16(fields + 3);
    uint32_t nsid = fields[2] == UINT8_MAX ? NVME_ALL_NAMESPACES : fields[2];
    struct raw_command *command =
        raw_command(queue, fields[0], nsid, memset(data, 0, data_bytes), data_bytes);
    command->entry[NVME_FLAGS] ^= fields[1];
    input_take(input, command->entry + NVME_DWORD_10, 12);
    input_take(input, data, input_byte(input));
    if (choices & OUTSIDE_CAPSULE)
        raw_describe(command, false);
    command->withholds = choices & WITHHOLDS;
    queue->fragment_bytes = choices & IS_CUT ? 300 : 0;
    raw_post(command);
}

static void answer_all(struct raw_queue *queue) {
    for (size_t i = 0; i < RAW_COMMANDS; i++)
        if (queue->commands[i].withholds && !queue->commands[i].is_done && !queue->has_ended)
            raw_answer(&queue->commands[i]);
}

static void release_store(void) {
    watched_store_release(&nvme_rig->stores[0]);
}

static void disturb(struct raw_queue *queue, unsigned action, uint8_t value) {
    static const enum port_state states[] = {PORT_ACTIVE_OPTIMIZED, PORT_ACTIVE_NON_OPTIMIZED,
                                             PORT_STANDBY, PORT_TRANSITIONING};
    struct watched_store *store = &nvme_rig->stores[0];
    switch (action) {
    case HOLD:
        release_store();
        store->is_held = value & 1;
        break;
    case FAIL:
        store->failure = (int[]){0, EIO, ENOSPC}[value % 3];
        break;
    case WAIT:
        nvme_pass(value * SECOND_NS / 2);
        break;
    case CLOSE:
        raw_close(queue);
        break;
    case REMAP:
        nvme_rig->rules[0].map.count = value % (NVME_RIG_DISKS + 1);
        nvme_rig->namespaces[0].read_only = value & 4;
        nvme_rig->namespaces[0].disk = nvme_rig->disks[value >> 3 & 1];
        nvme_rig_begin_apply(nvme_rig);
        release_store();
        for (size_t i = 0; i < QUEUE_COUNT; i++)
            if (queues[i])
                answer_all(queues[i]);
        nvme_pass(SECOND_NS); /* a connection that was refused lingers for that long */
        nvme_rig_finish_apply(nvme_rig);
        break;
    case SET_STATE:
        block_disk_set_port_group(nvme_rig->disks[0],
                                  &(struct port_group_options){1, states[value % 4]});
        break;
    case ANSWER:
        answer_all(queue);
        break;
    default:
        release_store();
        nvme_rig_detach(nvme_rig, 0);
        nvme_rig_attach(nvme_rig, 0);
    }
}

void fuzz_nvme(struct input input) {
    static uint8_t buffers[STEPS_MAX][DATA_BYTES_MAX];
    uint8_t options = input_byte(&input);
    struct nvme_rig *rig = nvme_rig_open(
        &(struct nvme_rig_options){.is_rdma = options & ON_RDMA,
                                   .store = options & ON_RAM ? WATCHED_RAM : WATCHED_BUFFERED,
                                   .memory_limit_bytes = 64 * MIB,
                                   .prepare_catalog = guard_one_host});
    memset(queues, 0, sizeof queues);
    for (size_t step = 0; step < STEPS_MAX && input.length_bytes; step++) {
        uint8_t choices = input_byte(&input), action = input_byte(&input) % ACTION_COUNT;
        struct raw_queue *queue = queue_at((choices & QUEUE_MASK) % QUEUE_COUNT, options);
        if (action >= HOLD)
            disturb(queue, action, input_byte(&input));
        else if (queue->command_count - queue->completion_count < queue->entries - 1U)
            send_command(queue, choices, &input, buffers[step]);
        if (!(choices & IS_BATCHED))
            nvme_settle();
    }
    nvme_rig_close(rig);
}
