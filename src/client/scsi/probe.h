/* Asks a LUN what it is, one command at a time, on a connection that carries nothing else. */
#pragma once

#include "client/common/backend.h"
#include "client/scsi/lun_list.h"
#include "scsi/wire.h"

struct disk_description {
    struct backend_facts facts;        /* but for the transport and the URL */
    uint64_t lun;                      /* on the wire */
    uint8_t origin[SCSI_ORIGIN_BYTES]; /* zeros, unless the target is Penstock */
    bool honours_fua, has_unmap, write_same_unmaps, unmapped_reads_zero;
    uint32_t unmap_blocks_max, write_same_blocks_max;
};

struct scsi_probe {
    /* NULL for success. Not called if the connection ends first. */
    void (*done)(struct scsi_probe *probe, const struct error *error);
    struct disk_description description;

    struct loop *loop;
    struct initiator *initiator;
    uint16_t number;
    bool has_listed, saw_power_on;
    unsigned step, attempts;
    uint32_t transfer_blocks_max;
    struct timer pause;
    struct initiator_command command;
    struct iovec vector;
    uint8_t data[1024];
    struct lun_list luns;
};

void scsi_probe_start(struct scsi_probe *probe, struct loop *loop, struct initiator *initiator,
                      uint16_t lun);
void scsi_probe_stop(struct scsi_probe *probe); /* once the connection has closed */
