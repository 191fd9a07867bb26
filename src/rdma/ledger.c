#include "rdma/ledger.h"

#include <stdlib.h>

/* An unsignalled request keeps its slot and its buffer until a later, signalled one completes.
 * These limit how long such a run may be. */
enum { UNSIGNALLED_REQUESTS_MAX = 16 };
#define UNSIGNALLED_BYTES_MAX (256 * KIB)

bool ledger_init(struct ledger *ledger, uint32_t send_slots, size_t ring_bytes,
                 uint32_t message_bytes_max) {
    uint32_t entry_count = LEDGER_SEND_SLOTS_MIN;
    while (entry_count < send_slots)
        entry_count *= 2;
    ledger->entries = calloc(entry_count, sizeof *ledger->entries);
    ledger->entry_mask = entry_count - 1;
    ledger->send_slots = send_slots;
    ledger->ring_bytes = ring_bytes;
    ledger->message_bytes_max = (uint32_t)round_up(message_bytes_max, CACHE_LINE_BYTES);
    return ledger->entries != NULL;
}

void ledger_free(struct ledger *ledger) {
    free(ledger->entries);
}

bool ledger_find_message_room(struct ledger *ledger, bool is_control, size_t *offset_bytes) {
    /* Starting again at the front keeps a lightly used ring in the cache. */
    if (!ledger_slots_out(ledger))
        ledger->ring_taken = ledger->ring_returned = 0;
    size_t offset = ledger->ring_taken % ledger->ring_bytes;
    size_t skipped_bytes =
        offset + ledger->message_bytes_max > ledger->ring_bytes ? ledger->ring_bytes - offset : 0;
    /* An ordinary message leaves room for the control slots' messages, and one more message's worth
     * in case one of those has to skip the end of the ring. */
    size_t messages = is_control ? 1 : 2 + LEDGER_CONTROL_SLOTS;
    uint64_t used_bytes = ledger->ring_taken - ledger->ring_returned + skipped_bytes;
    if (used_bytes + messages * ledger->message_bytes_max > ledger->ring_bytes)
        return false;
    ledger->ring_taken += skipped_bytes;
    *offset_bytes = skipped_bytes ? 0 : offset;
    return true;
}

void ledger_take_message(struct ledger *ledger, uint32_t length_bytes) {
    ledger->ring_taken += round_up(length_bytes, CACHE_LINE_BYTES);
}

bool ledger_take_slot(struct ledger *ledger, struct channel_work *work, uint32_t write_bytes,
                      bool is_read) {
    ledger->entries[ledger->posted++ & ledger->entry_mask] =
        (struct ledger_entry){work, ledger->ring_taken, write_bytes, is_read};
    ledger->write_bytes_out += write_bytes;
    ledger->reads_out += is_read;
    ledger->most_slots = max32(ledger->most_slots, ledger_slots_out(ledger));
    ledger->most_reads = max32(ledger->most_reads, ledger->reads_out);
    ledger->unsignalled_requests++;
    ledger->unsignalled_bytes += write_bytes;
    return is_read || ledger->unsignalled_bytes >= UNSIGNALLED_BYTES_MAX ||
           ledger->unsignalled_requests >= min32(UNSIGNALLED_REQUESTS_MAX, ledger->send_slots / 4);
}

void ledger_note_signalled(struct ledger *ledger) {
    ledger->unsignalled_requests = ledger->unsignalled_bytes = 0;
}

struct channel_work *ledger_return_slot(struct ledger *ledger) {
    const struct ledger_entry *entry = &ledger->entries[ledger->returned++ & ledger->entry_mask];
    ledger->ring_returned = entry->message_end;
    ledger->write_bytes_out -= entry->write_bytes;
    ledger->reads_out -= entry->is_read;
    return entry->work;
}

bool ledger_take_regions(struct ledger *ledger, uint32_t count) {
    if (count > ledger->regions_max - ledger->regions_out)
        return false;
    ledger->regions_out += count;
    ledger->most_regions = max32(ledger->most_regions, ledger->regions_out);
    return true;
}

void ledger_return_regions(struct ledger *ledger, uint32_t count) {
    ledger->regions_out -= count;
}
