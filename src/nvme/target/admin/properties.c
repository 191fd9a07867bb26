/* The properties, which stand for a controller's registers: enabling it, and its reset and
 * shutdown. */
#include "nvme/target/admin/admin.h"

static uint64_t capabilities(const struct nvme_controller *controller) {
    enum { CONTIGUOUS_QUEUES = 1 << 16, READY_IN_15_SECONDS = 30 << 24 };
    const uint64_t nvm_command_set = UINT64_C(1) << 37;
    return (controller->plan.entries - 1U) | CONTIGUOUS_QUEUES | READY_IN_15_SECONDS |
           nvm_command_set;
}

/* There is one command set, one size of page and one way to arbitrate, each numbered 0. */
static void enable(struct nvme_queue *queue, uint32_t configuration) {
    enum { CHOICES_MASK = 0x3ff0 };
    bool is_possible = !(configuration & CHOICES_MASK);
    nvme_admin_of(queue)->status = is_possible ? NVME_CSTS_READY : NVME_CSTS_FATAL;
    if (is_possible)
        nvme_controller_enable(queue);
    nvme_queue_keep_alive(queue);
}

static void reset(struct nvme_queue *queue) {
    nvme_controller_end_io_queues(queue, "its host reset the controller");
    nvme_events_reset(queue);
    nvme_admin_of(queue)->status = 0;
    queue->controller->is_cache_disabled = queue->controller->takes_retry_delays = false;
    queue->controller->has_read_ana_log = false;
}

/* False if a task will answer the command. */
static bool shut_down(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    struct nvme_admin *admin = nvme_admin_of(queue);
    nvme_controller_end_io_queues(queue, "its host shut the controller down");
    if (queue->is_discovery || admin->status & NVME_CSTS_SHUT_DOWN) {
        admin->status |= NVME_CSTS_SHUT_DOWN;
        return true;
    }
    admin->status |= NVME_CSTS_SHUTTING_DOWN;
    nvme_task_start(command, NULL);
    return false;
}

static bool configure(struct nvme_command *command, uint32_t configuration) {
    struct nvme_queue *queue = command->queue;
    struct nvme_admin *admin = nvme_admin_of(queue);
    uint32_t changes = admin->configuration ^ configuration;
    admin->configuration = configuration;
    if (changes & configuration & NVME_CC_ENABLE)
        enable(queue, configuration);
    else if (changes & NVME_CC_ENABLE)
        reset(queue);
    return !(configuration & NVME_CC_SHUTDOWN_MASK) || shut_down(command);
}

bool nvme_serve_property(struct nvme_command *command) {
    struct nvme_queue *queue = command->queue;
    uint32_t property = nvme_dword(command, NVME_PROPERTY_OFFSET);
    bool is_set = command->entry[NVME_FABRICS_TYPE] == NVME_PROPERTY_SET;
    if ((command->entry[NVME_PROPERTY_IS_WIDE] & 0x07) != (property == NVME_CAP) ||
        (is_set && property != NVME_CC))
        return nvme_refuse(command, NVME_INVALID_FIELD);
    if (is_set)
        return configure(command, nvme_dword(command, NVME_PROPERTY_VALUE));
    if (property == NVME_CAP)
        command->result = capabilities(queue->controller);
    else if (property == NVME_VS)
        command->result = NVME_VERSION;
    else if (property == NVME_CC)
        command->result = nvme_admin_of(queue)->configuration;
    else if (property == NVME_CSTS)
        command->result = nvme_admin_of(queue)->status;
    else
        nvme_refuse(command, NVME_INVALID_FIELD);
    return true;
}
