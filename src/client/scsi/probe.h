/* Finds out what a logical unit is and what it can do. It sends one command at a time, on a
 * connection that carries nothing else. */
#pragma once

#include "client/block/driver.h"
#include "client/scsi/lun_list.h"
#include "scsi/wire.h"

enum { PROBED_BLOCK_BYTES_MAX = 65536 };

struct probed_unit {
    struct driver_description description;
    uint64_t lun;   /* on the wire */
    bool has_unmap; /* otherwise a discard is a WRITE SAME with the UNMAP bit */
};

/* The fields from which the description's limits follow, once all are known. 0 is "not stated". */
struct probed_limits {
    bool lbpme; /* the unit is thinly provisioned */
    bool lbprz; /* its unmapped blocks read as zeros */
    bool lbpu;  /* it has UNMAP */
    bool lbpws; /* it has WRITE SAME (16) with the UNMAP bit */
    uint32_t transfer_blocks_max, unmap_blocks_max, write_same_blocks_max;
};

struct scsi_probe;

/* The error is NULL for success. Not called if the connection ends first. */
typedef void scsi_probe_done(struct scsi_probe *probe, const struct error *error);

struct scsi_probe {
    /* Results. */
    struct probed_unit unit;
    bool saw_power_on;

    scsi_probe_done *done;
    struct loop *loop;
    struct initiator *initiator;
    uint16_t lun_number; /* as in the URL */
    bool has_listed_luns;
    unsigned step, attention_count;
    struct probed_limits limits;
    struct timer busy_pause;
    struct initiator_command command;
    struct iovec vector;
    uint8_t data[1024];
    struct lun_list luns;
};

void scsi_probe_init(struct scsi_probe *probe, struct loop *loop, scsi_probe_done *done);
void scsi_probe_start(struct scsi_probe *probe, struct initiator *initiator, uint16_t lun_number);
void scsi_probe_stop(struct scsi_probe *probe); /* once the connection has closed */
