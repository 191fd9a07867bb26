/* offload extended|token PORTAL TARGET FROM_LUN FROM_BYTES TO_LUN TO_BYTES LENGTH_BYTES: has the
 * server copy a range with libiscsi, as a host that never flushes. The two disks must have the same
 * block size. It prints the status and sense of a command that fails, and then exits with 1. */
#include <iscsi/iscsi.h>
#include <iscsi/scsi-lowlevel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SEGMENT_BLOCKS_MAX = 32768,
    SEGMENTS_MAX = 64,
    TOKEN_BYTES = 512,
    COPY_OUT = 0x83,
    COPY_IN = 0x84,
    POPULATE_TOKEN = 0x10,
    WRITE_USING_TOKEN = 0x11,
    ROD_TOKEN_INFORMATION = 0x07,
};

struct end {
    int lun;
    uint64_t lba;
};

static struct iscsi_context *iscsi;

/* libiscsi frees too little for the leak checker, so nothing is freed, and that never runs. */
static struct scsi_task *checked(struct scsi_task *task) {
    if (task && task->status == SCSI_STATUS_GOOD)
        return task;
    if (task)
        dprintf(1, "%02x/%02x/%04x\n", task->status, task->sense.key, task->sense.ascq);
    else
        dprintf(2, "%s\n", iscsi_get_error(iscsi));
    _Exit(1);
}

static void describe_disk(unsigned char *descriptor, int lun) {
    struct scsi_task *task = checked(iscsi_inquiry_sync(iscsi, lun, 1, 0x83, 1024));
    const unsigned char *designator = task->datain.data + 4;
    while ((designator[1] & 0x3f) != SCSI_DESIGNATOR_TYPE_NAA)
        designator += 4 + designator[3];
    descriptor[0] = 0xe4;
    memcpy(descriptor + 4, designator, 4U + designator[3]);
}

static void copy_extended(struct end from, struct end to, uint32_t block_count) {
    unsigned char list[80 + SEGMENTS_MAX * 28] = {[1] = 0x18, [3] = 64}, *segment = list + 80;
    describe_disk(list + 16, from.lun);
    describe_disk(list + 48, to.lun);
    if (block_count > SEGMENTS_MAX * SEGMENT_BLOCKS_MAX)
        _Exit(2);
    for (uint32_t done = 0; done < block_count; done += SEGMENT_BLOCKS_MAX, segment += 28) {
        uint32_t left = block_count - done;
        memcpy(segment, (unsigned char[]){2, 0, 0, 24, 0, 0, 0, 1}, 8);
        scsi_set_uint32(segment + 8, left < SEGMENT_BLOCKS_MAX ? left : SEGMENT_BLOCKS_MAX);
        scsi_set_uint64(segment + 12, from.lba + done);
        scsi_set_uint64(segment + 20, to.lba + done);
    }
    scsi_set_uint32(list + 8, (uint32_t)(segment - list - 80));
    checked(iscsi_extended_copy_sync(
        iscsi, to.lun, &(struct iscsi_data){.size = (size_t)(segment - list), .data = list}));
}

/* Without a list, it receives a reply of that length. */
static struct scsi_task *send_token_command(int lun, unsigned char action, unsigned char *list,
                                            uint16_t length_bytes) {
    unsigned char cdb[16] = {list ? COPY_OUT : COPY_IN, action};
    scsi_set_uint32(cdb + 10, length_bytes);
    struct scsi_task *task =
        scsi_create_task(sizeof cdb, cdb, list ? SCSI_XFER_WRITE : SCSI_XFER_READ, length_bytes);
    struct iscsi_data data = {.size = length_bytes, .data = list};
    return checked(iscsi_scsi_command_sync(iscsi, lun, task, list ? &data : NULL));
}

/* Both kinds of list end with their ranges. */
static void send_range(struct end end, unsigned char action, unsigned char *list,
                       uint16_t length_bytes, uint32_t block_count) {
    unsigned char *range = list + length_bytes - 16;
    scsi_set_uint16(list, length_bytes - 2);
    scsi_set_uint16(range - 2, 16);
    scsi_set_uint64(range, end.lba);
    scsi_set_uint32(range + 8, block_count);
    send_token_command(end.lun, action, list, length_bytes);
}

static void copy_with_token(struct end from, struct end to, uint32_t block_count) {
    unsigned char populate[32] = {0}, write[552] = {0};
    send_range(from, POPULATE_TOKEN, populate, sizeof populate, block_count);
    struct scsi_task *task = send_token_command(from.lun, ROD_TOKEN_INFORMATION, NULL, 1024);
    memcpy(write + 16, task->datain.data + task->datain.size - TOKEN_BYTES, TOKEN_BYTES);
    send_range(to, WRITE_USING_TOKEN, write, sizeof write, block_count);
}

static uint64_t number(const char *text) {
    return strtoull(text, NULL, 10);
}

/* The first command also takes the disk's unit attention. */
static uint32_t block_bytes_of(int lun) {
    iscsi_testunitready_sync(iscsi, lun);
    return scsi_get_uint32(checked(iscsi_readcapacity16_sync(iscsi, lun))->datain.data + 8);
}

int main(int argc, char **argv) {
    if (argc != 9)
        return 2;
    struct end from = {.lun = (int)number(argv[4])}, to = {.lun = (int)number(argv[6])};
    iscsi = iscsi_create_context("iqn.2026-12.com.example:offload");
    iscsi_set_targetname(iscsi, argv[3]);
    iscsi_set_session_type(iscsi, ISCSI_SESSION_NORMAL);
    iscsi_set_noautoreconnect(iscsi, 1);
    if (iscsi_full_connect_sync(iscsi, argv[2], to.lun) != 0)
        checked(NULL);
    uint32_t block_bytes = block_bytes_of(from.lun);
    from.lba = number(argv[5]) / block_bytes;
    to.lba = number(argv[7]) / block_bytes;
    uint32_t block_count = (uint32_t)(number(argv[8]) / block_bytes);
    if (strcmp(argv[1], "token") == 0)
        copy_with_token(from, to, block_count);
    else
        copy_extended(from, to, block_count);
    _Exit(0);
}
