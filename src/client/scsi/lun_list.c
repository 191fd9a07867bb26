#include "client/scsi/lun_list.h"

#include "client/scsi/status.h"
#include "scsi/wire.h"

/* istgt never answers a request that is larger than its buffer, so the first is short. */
enum { FIRST_LIST_BYTES = 1024, ATTEMPTS_MAX = 8 };

static uint64_t entry_at(const struct lun_list *list, size_t index) {
    return get_be64(list->data + LUN_ENTRY_BYTES * (index + 1));
}

bool lun_list_number(const struct lun_list *list, size_t index, uint16_t *number) {
    return scsi_lun_decode(entry_at(list, index), number);
}

/* LIO lists 300 as 01 2C, and takes the standard's 41 2C to be LUN 16684. If a target lists both,
 * the first is the one that Linux and libiscsi call 300. */
uint64_t lun_list_find(const struct lun_list *list, uint16_t number) {
    uint64_t lun = scsi_lun_encode(number);
    for (size_t index = 0; index < list->count; index++) {
        uint16_t listed;
        if (!lun_list_number(list, index, &listed) || listed != number)
            continue;
        lun = entry_at(list, index);
        if (lun >> 48 == number)
            break;
    }
    return lun;
}

static void send_report_luns(struct lun_list *list, uint32_t length_bytes) {
    list->command.length_bytes = length_bytes;
    put_be32(list->command.cdb + 6, length_bytes);
    put_be32(list->data, 0);
    list->initiator->operations->submit(list->initiator, &list->command);
}

static void command_done(struct initiator_command *command, enum initiator_outcome outcome) {
    struct lun_list *list = container_of(command, struct lun_list, command);
    if (outcome != OUTCOME_ANSWERED)
        return;
    struct error error;
    enum driver_status status = status_classify(command, &error);
    list->saw_power_on |= sense_is_power_on(status_sense(command));
    bool may_repeat = ++list->attempts < ATTEMPTS_MAX;
    uint32_t whole_bytes =
        (uint32_t)min64((uint64_t)get_be32(list->data) + LUN_ENTRY_BYTES, sizeof list->data);
    if (may_repeat && status == DRIVER_RETRY) {
        send_report_luns(list, command->length_bytes);
    } else if (may_repeat && status == DRIVER_GOOD && whole_bytes > command->length_bytes) {
        send_report_luns(list, whole_bytes);
    } else if (status == DRIVER_GOOD) {
        /* The header is as long as an entry. */
        uint32_t entry_count = min32(whole_bytes, command->transferred_bytes) / LUN_ENTRY_BYTES;
        list->count = entry_count ? entry_count - 1 : 0;
        list->done(list, NULL);
    } else {
        list->done(list, &error);
    }
}

void lun_list_request(struct lun_list *list, struct initiator *initiator) {
    list->initiator = initiator;
    list->attempts = 0;
    list->saw_power_on = false;
    list->count = 0;
    list->vector = (struct iovec){list->data, sizeof list->data};
    list->command = (struct initiator_command){
        .cdb = {SCSI_OP_REPORT_LUNS},
        .direction = SCSI_DATA_IN,
        .vector = &list->vector,
        .done = command_done,
    };
    send_report_luns(list, FIRST_LIST_BYTES);
}
