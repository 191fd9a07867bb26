/* Two logged-in iSCSI hosts. Each step is a byte of choices, a length, the last 16 bytes of a
 * header (for a command, its CDB) and the data. */
#include "fuzz/targets.h"
#include "iscsi/wire.h"

#include <unistd.h>

enum { SECOND_HOST = 1, SECOND_LUN = 2, WRITES = 4, ORDERED = 8, KIND_SHIFT = 5, PADDED = 16 };

struct fuzz_host {
    int fd;
    uint32_t cmd_sn;
};

static void exchange(struct fuzz_host *host, uint8_t *pdu, uint32_t data_bytes) {
    uint8_t reply[ISCSI_HEADER_BYTES];
    put_be24(pdu + ISCSI_DATA_LENGTH, data_bytes);
    put_be32(pdu + ISCSI_TASK_TAG, host->cmd_sn);
    put_be32(pdu + ISCSI_CMD_SN, host->cmd_sn++);
    harness_write(host->fd, pdu, ISCSI_HEADER_BYTES + round_up(data_bytes, 4));
    harness_read(host->fd, reply, sizeof reply);
}

static struct fuzz_host log_in(uint8_t isid) {
    static const char keys[] = "InitiatorName=iqn.2026-12.test:host\0TargetName=" HARNESS_TARGET;
    uint8_t pdu[256] = {ISCSI_LOGIN | ISCSI_IMMEDIATE, 0x87, [ISCSI_ISID] = isid};
    struct fuzz_host host = {harness_connect(PORT_ISCSI)};
    memcpy(pdu + ISCSI_HEADER_BYTES, keys, sizeof keys);
    exchange(&host, pdu, sizeof keys);
    host.cmd_sn = 0;
    for (uint8_t lun = 0; lun < 2; lun++) /* unit attentions */
        exchange(&host, (uint8_t[ISCSI_HEADER_BYTES]){ISCSI_COMMAND, ISCSI_FINAL, [9] = lun}, 0);
    return host;
}

static void take_step(struct fuzz_host *hosts, struct input *input) {
    uint8_t pdu[ISCSI_HEADER_BYTES + 2048] = {ISCSI_COMMAND};
    uint8_t choices = input_byte(input);
    uint32_t data_bytes = input_byte(input);
    unsigned kind = choices >> KIND_SHIFT;
    input_take(input, pdu + ISCSI_CDB, 16);
    pdu[ISCSI_LUN + 1] = !!(choices & SECOND_LUN);
    if (kind == 7) {
        pdu[ISCSI_OPCODE] = ISCSI_MANAGEMENT;
        pdu[ISCSI_FLAGS] = ISCSI_FINAL | data_bytes % 16;
        data_bytes = 0;
    } else if (kind == 6) {
        pdu[ISCSI_OPCODE] = ISCSI_TEXT;
        pdu[ISCSI_FLAGS] = choices & WRITES ? ISCSI_CONTINUE : ISCSI_FINAL;
        put_be32(pdu + ISCSI_TRANSFER_TAG, ISCSI_NO_TAG);
        input_take(input, pdu + ISCSI_HEADER_BYTES, data_bytes);
    } else {
        pdu[ISCSI_FLAGS] = ISCSI_FINAL | (choices & WRITES ? ISCSI_WRITES : ISCSI_READS) |
                           (choices & ORDERED ? ISCSI_ORDERED : ISCSI_SIMPLE);
        uint32_t expected_bytes = choices & PADDED ? 512 * (1 + kind % 4) : data_bytes;
        input_take(input, pdu + ISCSI_HEADER_BYTES, choices & WRITES ? data_bytes : 0);
        data_bytes = choices & WRITES ? expected_bytes : 0;
        put_be32(pdu + ISCSI_EXPECTED_LENGTH, expected_bytes);
    }
    exchange(&hosts[choices & SECOND_HOST], pdu, data_bytes);
}

void fuzz_scsi(struct input input) {
    harness_open(false);
    struct fuzz_host hosts[] = {log_in(1), log_in(2)};
    while (input.length_bytes)
        take_step(hosts, &input);
    close(hosts[0].fd);
    close(hosts[1].fd);
    harness_close();
}
