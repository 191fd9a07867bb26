/* held_session PORTAL TARGET HOST: a libiscsi session that never reconnects. It answers each line
 * of its input, "ready LUN", "write LUN", "unmap LUN" (the first 64 MiB), "reserve LUN" or
 * "reserve-without-aptpl LUN", with "good", the status and sense, or "lost". "hold LUN" is RESERVE.
 */
#include <iscsi/iscsi.h>
#include <iscsi/scsi-lowlevel.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct scsi_task *reserve(struct iscsi_context *iscsi, int lun, bool persists) {
    struct scsi_persistent_reserve_out_basic keys = {.service_action_reservation_key = 0xabc,
                                                     .aptpl = persists};
    struct scsi_task *task = iscsi_persistent_reserve_out_sync(
        iscsi, lun, SCSI_PERSISTENT_RESERVE_REGISTER, 0, 0, &keys);
    if (!task || task->status != SCSI_STATUS_GOOD)
        return task;
    scsi_free_scsi_task(task);
    keys = (struct scsi_persistent_reserve_out_basic){.reservation_key = 0xabc};
    return iscsi_persistent_reserve_out_sync(iscsi, lun, SCSI_PERSISTENT_RESERVE_RESERVE, 0,
                                             SCSI_PERSISTENT_RESERVE_TYPE_WRITE_EXCLUSIVE, &keys);
}

static struct scsi_task *perform(struct iscsi_context *iscsi, const char *line) {
    static unsigned char block[512] = {1};
    int lun = (int)strtol(line + strcspn(line, " "), NULL, 10);
    if (strncmp(line, "write", 5) == 0)
        return iscsi_write10_sync(iscsi, lun, 7, block, sizeof block, sizeof block, 0, 0, 0, 0, 0);
    if (strncmp(line, "unmap", 5) == 0)
        return iscsi_unmap_sync(iscsi, lun, 0, 0, &(struct unmap_list){0, 64 * 2048}, 1);
    if (strncmp(line, "reserve", 7) == 0)
        return reserve(iscsi, lun, !strstr(line, "without-aptpl"));
    if (strncmp(line, "hold", 4) == 0)
        return iscsi_reserve6_sync(iscsi, lun);
    return iscsi_testunitready_sync(iscsi, lun);
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    struct iscsi_context *iscsi = iscsi_create_context(argv[3]);
    iscsi_set_targetname(iscsi, argv[2]);
    iscsi_set_session_type(iscsi, ISCSI_SESSION_NORMAL);
    iscsi_set_noautoreconnect(iscsi, 1);
    if (getenv("CHAP_USER"))
        iscsi_set_initiator_username_pwd(iscsi, getenv("CHAP_USER"), getenv("CHAP_SECRET"));
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    puts(iscsi_full_connect_sync(iscsi, argv[1], 0) == 0 ? "good" : iscsi_get_error(iscsi));
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        struct scsi_task *task = perform(iscsi, line);
        if (!task || task->status > 0xff)
            puts("lost");
        else if (task->status == SCSI_STATUS_GOOD)
            puts("good");
        else
            printf("%02x/%02x/%04x\n", task->status, task->sense.key, task->sense.ascq);
        if (task)
            scsi_free_scsi_task(task);
    }
    _Exit(0); /* libiscsi frees too little of a lost session for the leak checker */
}
