/* The iSCSI target on a simulated clock, with a store that can be held, and a host that speaks raw
 * PDUs to it. The host shares no code with the target but the field offsets. */
#pragma once

#include "iscsi/target/service.h"
#include "iscsi/wire.h"
#include "store/store.h"

#define RIG_TARGET "iqn.2026-12.test:store"
#define RIG_HOST "iqn.2026-12.test:host"
#define RIG_CHAP_HOST "iqn.2026-12.test:guarded"
#define RIG_SECRET "the-host-secret"
#define RIG_MUTUAL_SECRET "the-target-secret"
#define RIG_NAMES "InitiatorName=" RIG_HOST "\nTargetName=" RIG_TARGET "\n"
#define RIG_DISK_BYTES (16 * MIB)

extern struct iscsi_rig {
    struct loop *loop;
    struct shard shard;
    struct block_server *server;
    struct disk_mapping lun;
    struct iscsi_service *service;
    struct address address;
    uint8_t medium[RIG_DISK_BYTES];
    uint8_t stable[64 * KIB]; /* what would be left of the medium's start after a loss of power */
    unsigned order_seed;      /* if not 0, each release serves one request, chosen at random */
    bool store_is_held;
    unsigned misaligned_requests;
} rig;

int rig_start(void **state);
int rig_start_with_ram(void **state); /* a RAM disk, with zero-copy sends */
int rig_stop(void **state);
void rig_run_until_idle(void); /* runs everything that is due, without moving the clock */
void rig_wait(uint64_t duration_ns);
void rig_release_store(void);

struct pdu {
    uint8_t header[ISCSI_HEADER_BYTES];
    uint32_t data_bytes;
    uint8_t data[256 * KIB + 8];
};

struct iscsi_host {
    int fd;
    bool header_digest, data_digest;
    uint8_t isid;
    uint32_t cmd_sn, tag;
    size_t fragment_bytes; /* sends in fragments of this size; 0 for whole PDUs */
    size_t damaged_byte;   /* flips this byte of the next PDU; 0 for none */
    uint32_t next_stat_sn;
};

struct iscsi_host host_connect(void);
void host_close(struct iscsi_host *host);
bool host_was_dropped(struct iscsi_host *host);

void host_send(struct iscsi_host *host, uint8_t *header, const void *data, uint32_t data_bytes);
/* Checks digests, padding and StatSN. NULL if nothing came; valid until the next call. */
struct pdu *host_receive(struct iscsi_host *host);
struct pdu *host_expect(struct iscsi_host *host, enum iscsi_opcode opcode);

/* Keys are written with newlines for terminators. */
uint32_t keys_from_lines(uint8_t *data, const char *lines);
const char *pdu_key(const struct pdu *pdu, const char *name);
void login_header(const struct iscsi_host *host, uint8_t *header, unsigned flags);
struct pdu *host_login_step(struct iscsi_host *host, unsigned flags, const char *keys);
/* Connects, logs in with these further keys, and clears the first unit attention. */
struct iscsi_host host_log_in(const char *keys);

enum {
    LOGIN_SECURITY = ISCSI_TRANSIT | ISCSI_STAGE_OPERATIONAL,
    LOGIN_FINISH = ISCSI_TRANSIT | ISCSI_STAGE_OPERATIONAL << 2 | ISCSI_STAGE_FULL_FEATURE,
};

/* Each numbers and tags a header. The second is for READ (10) and WRITE (10). */
void request_header(struct iscsi_host *host, uint8_t *header, unsigned opcode, unsigned flags);
void transfer_header(struct iscsi_host *host, uint8_t *header, unsigned flags,
                     uint32_t offset_bytes, uint32_t length_bytes);
void host_expect_alive(struct iscsi_host *host);
