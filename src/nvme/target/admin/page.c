/* What several of the admin commands' replies have in common. */
#include "nvme/target/admin/admin.h"

void nvme_page_put(const struct nvme_page *page, uint64_t offset_bytes, const void *bytes,
                   size_t length_bytes) {
    uint64_t start_bytes = max64(offset_bytes, page->offset_bytes);
    uint64_t end_bytes =
        min64(offset_bytes + length_bytes, page->offset_bytes + page->length_bytes);
    if (start_bytes < end_bytes)
        memcpy(page->bytes + (start_bytes - page->offset_bytes),
               (const uint8_t *)bytes + (start_bytes - offset_bytes), end_bytes - start_bytes);
}

void nvme_put_padded(uint8_t *field, size_t field_bytes, const char *text) {
    memset(field, ' ', field_bytes);
    memcpy(field, text, strnlen(text, field_bytes));
}

struct nvme_subsystem nvme_subsystem_of(const struct nvme_queue *queue) {
    const struct nvme_subsystem *settings =
        queue->is_discovery ? NULL : queue->host.access.target->settings;
    struct nvme_subsystem subsystem = settings ? *settings : (struct nvme_subsystem){0};
    if (!subsystem.model)
        subsystem.model = "Penstock";
    if (!subsystem.firmware)
        subsystem.firmware = PENSTOCK_VERSION;
    return subsystem;
}
