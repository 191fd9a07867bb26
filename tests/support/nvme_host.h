/* A raw NVMe host, which can send any capsule or PDU to a rig. It shares no code with the target
 * but the field offsets, and it fails the test if the target breaks a rule of the transport. */
#pragma once

#include "nvme/wire.h"
#include "support/nvme_rig.h"
#include "support/pair_rig.h"

#define RAW_HOST "nqn.2026-12.test:host"
#define RAW_OTHER_HOST "nqn.2026-12.test:other"

enum {
    RAW_BLOCK_BYTES = 512,
    RAW_COMMANDS = 512,      /* a command's structure is reused after this many newer ones */
    RAW_UNANSWERED = 0xffff, /* in place of a status */
};

enum raw_transport { RAW_RIG_TRANSPORT, RAW_TCP, RAW_RDMA };

/* A field that is zero takes its default. */
struct raw_options {
    struct nvme_rig *rig;  /* nvme_rig */
    const char *host;      /* RAW_HOST */
    const char *subsystem; /* NVME_RIG_SUBSYSTEM */
    const char *address;   /* to come from; the portal's */
    uint8_t host_id;       /* fills the id; a digest of the host's name */
    enum raw_transport transport;
    unsigned shard, portal;
    uint16_t entries;       /* of an I/O queue; the most that the controller offers */
    uint32_t keep_alive_ms; /* none */
    bool without_flow_control, avoids_capsule_data;

    bool header_digest, data_digest;
    uint8_t alignment;        /* HPDA */
    uint32_t host_data_bytes; /* in one H2CData; the most that the controller takes */

    uint32_t reads_in; /* the IRD that it offers; the device's most */
    bool invalidates;  /* asks for Send with Invalidate */
};

#define RAW(...) (&(struct raw_options){__VA_ARGS__})

struct raw_command {
    uint8_t entry[NVME_ENTRY_BYTES];
    struct raw_queue *queue;
    uint8_t *data;
    uint32_t data_bytes;
    bool is_in_capsule; /* set by raw_describe */
    bool withholds;     /* on TCP: an R2T waits for raw_answer */

    bool is_posted, is_done;
    uint16_t status; /* its type and code, or RAW_UNANSWERED */
    bool may_retry;
    uint64_t result;
    uint16_t head;
    bool has_no_response; /* its last C2HData had SUCCESS */
    bool was_invalidated;

    uint32_t moved_bytes, asked_bytes; /* on TCP: so far, and up to the end of the last R2T */
    uint16_t transfer_tag;
    bool has_last_data;
    struct region *region;
};

struct raw_bytes {
    uint8_t *bytes;
    size_t start, end, capacity;
};

struct raw_queue {
    struct nvme_rig_client client;
    struct raw_options options;
    const struct raw_mover *mover;
    uint16_t id, entries, controller_id;
    uint32_t capsule_bytes; /* of in-capsule data, as Linux would use it */
    /* On an admin queue that is enabled: what the controller offers its I/O queues. */
    uint16_t io_entries, io_queue_count;
    uint32_t io_capsule_bytes;
    bool has_ended;
    uint64_t command_count, completion_count;
    struct raw_command *last; /* the newest */
    struct raw_command commands[RAW_COMMANDS];

    /* TCP. A test may set the first three at any time. */
    size_t fragment_bytes; /* sends this much at a time */
    size_t damaged_byte;   /* flips a bit of this byte of the next PDU, unless it is 0 */
    bool is_deaf;          /* reads nothing */
    int fd;
    struct raw_bytes input, output;
    bool is_initialized, has_header_digest, has_data_digest;
    uint32_t host_data_bytes_max;
    uint16_t fatal_status; /* of the controller's C2HTermReq, or 0 */
    uint32_t fatal_detail;

    /* RDMA. */
    struct pair_end end;
    uint64_t send_count;
};

/* ---- Queues, which last until their rig closes. Options may be NULL. ---- */

/* A controller that is connected and enabled, with as many I/O queues allowed as it will give. */
struct raw_queue *raw_admin(const struct raw_options *options);
struct raw_queue *raw_io_queue(struct raw_queue *admin, uint16_t id, unsigned shard);
/* Both at once, on one shard. `admin` may be NULL. */
struct raw_queue *raw_host(const struct raw_options *options, struct raw_queue **admin);

/* The steps of those. The first makes only the structure, and the second also sets up its
 * transport, which may refuse it: see `has_ended`. */
struct raw_queue *raw_create(const struct raw_options *given, uint16_t id);
struct raw_queue *raw_dial(const struct raw_options *options, uint16_t id);
struct raw_queue *raw_dial_io(struct raw_queue *admin, uint16_t id, unsigned shard);
uint16_t raw_connect(struct raw_queue *queue); /* sets `controller_id`; the result is in `last` */
void raw_enable(struct raw_queue *admin);

void raw_close(struct raw_queue *queue); /* without running the target */
bool raw_was_dropped(struct raw_queue *queue);

/* ---- Commands. Each of these makes one, which a test may change before it posts it. ---- */

/* The data must last until the command is done. */
struct raw_command *raw_command(struct raw_queue *queue, uint8_t opcode, uint32_t nsid, void *data,
                                uint32_t data_bytes);
struct raw_command *raw_fabrics(struct raw_queue *queue, uint8_t type, void *data,
                                uint32_t data_bytes);
struct raw_command *raw_connect_command(struct raw_queue *queue,
                                        uint8_t data[NVME_CONNECT_DATA_BYTES]);
/* Read, Write or Compare, or with NULL for `data` Write Zeroes. */
struct raw_command *raw_io(struct raw_queue *queue, uint8_t opcode, uint32_t nsid, uint64_t lba,
                           void *data, uint32_t length_bytes);
struct raw_command *raw_log(struct raw_queue *admin, uint8_t log, uint64_t offset_bytes, void *data,
                            uint32_t data_bytes);

struct raw_command *raw_dword(struct raw_command *command, unsigned number, uint32_t value);
struct raw_command *raw_describe(struct raw_command *command, bool is_in_capsule); /* anew */

struct raw_command *raw_post(struct raw_command *command); /* without running the target */
uint16_t raw_finish(struct raw_command *command); /* RAW_UNANSWERED if the connection ends first */
uint16_t raw_run(struct raw_command *command);    /* both */
bool raw_is_pending(struct raw_command *command); /* after all that is due has run */

/* ---- Whole commands. Those that return no status must succeed. ---- */

uint64_t raw_get_property(struct raw_queue *admin, uint32_t offset);
uint16_t raw_set_property(struct raw_queue *admin, uint32_t offset, uint32_t value);
const uint8_t *raw_identify(struct raw_queue *admin, uint8_t kind, uint32_t nsid); /* one buffer */
uint16_t raw_set_feature(struct raw_queue *admin, uint8_t feature, uint32_t value);
uint32_t raw_get_feature(struct raw_queue *admin, uint8_t feature);
uint16_t raw_write_block(struct raw_queue *queue, uint32_t nsid, uint64_t lba, uint8_t value);
uint16_t raw_read_block(struct raw_queue *queue, uint32_t nsid, uint64_t lba);
void raw_expect_alive(struct raw_queue *queue); /* a Keep Alive, or a read of namespace 1 */

#define expect_status(status, expected) assert_int_equal(status, expected)
#define expect_success(status) assert_int_equal(status, NVME_SUCCESS)

/* ---- Below the commands. None of these but the two that dial runs the target. ---- */

void raw_tcp_open(struct raw_queue *queue); /* the socket alone */
void raw_tcp_send(struct raw_queue *queue, const void *bytes, size_t length_bytes);
/* The header has its type, flags and length. This sets the rest, and adds the agreed digests. */
void raw_tcp_send_pdu(struct raw_queue *queue, const uint8_t *header, const void *data,
                      uint32_t data_bytes);
void raw_tcp_send_data(struct raw_command *command, uint32_t length_bytes); /* one H2CData */
void raw_answer(struct raw_command *command);                               /* stops withholding */

/* Dials with this private data. A rejection's is in `end.pair->peer_data`. */
void raw_rdma_open(struct raw_queue *queue, const uint8_t *request, size_t request_bytes);
void raw_rdma_send(struct raw_queue *queue, const void *bytes, size_t length_bytes);

/* ---- Between the host and its two transports ---- */

struct raw_mover {
    void (*dial)(struct raw_queue *queue);
    void (*describe)(struct raw_command *command); /* data that is not in the capsule */
    void (*post)(struct raw_command *command);
    bool (*poll)(struct raw_queue *queue);
    void (*close)(struct raw_queue *queue);
};

extern const struct raw_mover raw_tcp_mover, raw_rdma_mover;
