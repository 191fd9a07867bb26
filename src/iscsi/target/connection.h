/* The inside of the iSCSI target: one engine over two data movers, TCP and iSER.
 *
 * A session has one connection and error recovery level 0, so one structure stands for both. The
 * engine owns login, sequencing, tasks and management. A mover owns the socket or channel, and
 * carries out the device server's steps: receive data, send data, send a status.
 *
 * Each file calls only those whose functions are declared above its own here. The movers are on
 * top, and the engine reaches them only through `struct iscsi_mover`.
 *
 * A connection is freed when its mover has closed, its SCSI session has closed, and it has left the
 * host table.
 */
#pragma once

#include "block/host.h"
#include "block/session.h"
#include "iscsi/chap.h"
#include "iscsi/target/service.h"
#include "iscsi/wire.h"

enum {
    ISCSI_COMMANDS_MAX = 128,
    ISCSI_IMMEDIATE_COMMANDS_MAX = 4,
    /* Tasks beyond the command window. Four are for immediate commands. The rest are needed because
     * over TCP a host can see MaxCmdSN grow while the task that made it grow is still sending. */
    ISCSI_SPARE_TASKS = ISCSI_IMMEDIATE_COMMANDS_MAX + 4,
    ISCSI_MANAGEMENTS_MAX = 16,
    ISCSI_PING_TAG = 1, /* the Target Transfer Tag of our own NOP-In */
    ISCSI_SENSE_SEGMENT_BYTES_MAX = 2 + SCSI_SENSE_BYTES_MAX,
};

#define ISCSI_TEXT_BYTES_MAX (64 * KIB) /* of one login or text request, over all its PDUs */
/* Its own structures, and those of its stream, channel and session. */
#define ISCSI_CONNECTION_BYTES (20 * KIB + BLOCK_SESSION_HEAP_BYTES)
#define ISCSI_LOGIN_BYTES (ISCSI_CONNECTION_BYTES + ISCSI_TEXT_BYTES_MAX + KEYS_LOGIN_SEGMENT_BYTES)
#define ISCSI_TICK_NS (5 * SECOND_NS) /* how often a busy session checks its deadline */
#define ISCSI_LOGIN_TIMEOUT_NS (15 * SECOND_NS)
#define ISCSI_DISCOVERY_IDLE_NS (120 * SECOND_NS)
#define ISCSI_DATA_TIMEOUT_NS (20 * SECOND_NS) /* for a burst of write data to end */

struct iscsi_service {
    struct block_server *server;
    struct host_table hosts;
    _Atomic uint64_t session_count; /* ever begun */
};

/* A mover's own task starts with this. */
struct iscsi_task {
    struct scsi_command command;
    struct iscsi_connection *connection;
    struct list_node node; /* in `spare_tasks` or `held_tasks` */
    bool is_immediate;
    bool is_counted;  /* against the command window, or as immediate, until its status leaves */
    uint32_t data_sn; /* Data-In or R2T PDUs sent */

    /* For a held task, which has not been submitted because its first data, or that of an earlier
     * command, is still arriving. First data is the immediate data and the unsolicited Data-Out. */
    uint8_t *first_buffer;
    uint32_t first_bytes;
    bool first_data_is_whole;
};

struct iscsi_mover {
    enum scsi_protocol protocol;
    size_t task_bytes;
    uint32_t receive_segment_bytes; /* the longest data segment that it can receive */
    struct scsi_transport transport;

    /* Copies a PDU that is not a SCSI command's, and calls iscsi_connection_stamp as it goes out.
     */
    void (*send)(struct iscsi_connection *connection, const uint8_t *header, const void *data,
                 uint32_t data_bytes);
    struct pool *(*pool)(struct iscsi_connection *connection); /* returns NULL without memory */

    /* A mover leaves NULL those of the next five that it has no use for. */
    const struct channel *(*channel)(struct iscsi_connection *connection);
    void (*enter_full_feature)(struct iscsi_connection *connection);
    void (*drop_task)(struct iscsi_task *task); /* a held task is being dropped */
    void (*ping_answered)(struct iscsi_connection *connection);
    void (*trim)(struct iscsi_connection *connection); /* gives spare memory back */

    /* Ends now, or once what was sent has left. iscsi_connection_mover_closed follows. */
    void (*close)(struct iscsi_connection *connection, bool gracefully);
    void (*destroy)(struct iscsi_connection *connection);
};

enum iscsi_phase {
    PHASE_LOGIN,
    PHASE_REINSTATING, /* the login's last reply waits for the session that it replaces to end */
    PHASE_FULL_FEATURE,
    PHASE_LOGGING_OUT,
    PHASE_CLOSING,
};

enum iscsi_authentication {
    AUTH_UNDECIDED,
    AUTH_AWAITS_ALGORITHM,
    AUTH_AWAITS_RESPONSE,
    AUTH_DONE
};

/* The account of a host that logged in without CHAP. */
extern const struct catalog_account iscsi_no_chap_account;

struct iscsi_login {
    unsigned request_count, stage;
    bool identified;       /* the first keys, which name the host and target, have been read */
    bool declared_segment; /* we have sent our MaxRecvDataSegmentLength */
    enum iscsi_authentication authentication;
    const struct catalog_account *account, *mutual_account; /* NULL until the host is admitted */
    struct chap chap;
    uint8_t request[ISCSI_HEADER_BYTES]; /* the latest */
    const char *refusal;
};

struct iscsi_connection {
    const struct iscsi_mover *mover;
    struct shard *shard;
    struct block_session *session;
    enum iscsi_phase phase;
    struct iscsi_parameters parameters;

    uint32_t stat_sn, exp_cmd_sn;
    uint32_t command_window;        /* how many numbered commands the host may have outstanding */
    uint32_t command_window_used;   /* how many it has */
    uint32_t immediate_commands;    /* outstanding, outside the command window */
    uint32_t task_count;            /* allocated, whether spare or not */
    uint32_t first_burst_bytes_max; /* the most that it may negotiate; 0 for no first data */
    size_t fixed_pool_bytes;        /* over TCP */
    struct list spare_tasks, held_tasks;
    struct list managements; /* in progress; at most ISCSI_MANAGEMENTS_MAX */

    struct timer timer;
    bool was_active;           /* since the timer last fired */
    uint64_t data_deadline_ns; /* 0 unless the host owes write data */
    uint64_t command_count, abort_count;
    uint32_t largest_command_bytes;

    struct iscsi_service *service;
    struct peer peer;
    struct memory_account account;
    struct host_connection host; /* its `port_id` is the ISID */
    char description[160];       /* the transport and what limits it, for the log */
    uint16_t tsih, cid;
    bool is_discovery, logged_in, ping_is_out;
    bool is_dismissed, was_pinged_since_dismissal;

    struct iscsi_login login;

    struct keys_text text_in, text_out; /* of the login or text exchange in progress */
    size_t text_sent_bytes;
    uint32_t logout_tag;

    bool session_is_closing, mover_has_closed, closed_by_fault;
    char close_reason[200];
    struct deferred leave;
};

static inline struct iscsi_connection *iscsi_connection_of(struct host_connection *host) {
    return container_of(host, struct iscsi_connection, host);
}

static inline bool iscsi_connection_takes_commands(const struct iscsi_connection *connection) {
    return connection->phase == PHASE_FULL_FEATURE && !connection->is_discovery;
}

/* ---- service.c ---- */

uint16_t iscsi_service_next_tsih(struct iscsi_service *service);

/* ---- connection.c ---- */

/* Each begins to end the connection, and frees nothing yet. `close` ends it now, and `finish` once
 * what was sent has left. `fail` is `close` for something that the host did wrong. */
void iscsi_connection_close(struct iscsi_connection *connection, const char *reason);
void iscsi_connection_finish(struct iscsi_connection *connection, const char *reason);
void iscsi_connection_fail(struct iscsi_connection *connection, const char *fault);

void iscsi_connection_note_activity(struct iscsi_connection *connection);
void iscsi_connection_reject(struct iscsi_connection *connection, const uint8_t *header,
                             enum iscsi_reject_reason reason);

/* Adds a PDU's data to `text_in`. False if that is too long, or is whole and malformed. */
bool iscsi_connection_gather_text(struct iscsi_connection *connection, const uint8_t *header,
                                  const uint8_t *data, uint32_t data_bytes);

static inline const char *iscsi_connection_find_key(const struct iscsi_connection *connection,
                                                    const char *name) {
    return keys_find(connection->text_in.bytes, connection->text_in.length_bytes, name);
}

/* ---- sequence.c ---- */

/* Whether the PDU's CmdSN lets it run. If so, ExpCmdSN moves past it. */
bool iscsi_accept_cmd_sn(struct iscsi_connection *connection, const uint8_t *header);
/* Fills in StatSN, ExpCmdSN and MaxCmdSN. PDUs must be stamped in the order in which they leave. */
void iscsi_connection_stamp(struct iscsi_connection *connection, uint8_t *header);
/* Sends a NOP-In, for when MaxCmdSN has grown and no response is due that would carry it. */
void iscsi_announce_command_window(struct iscsi_connection *connection);

/* ---- task.c ---- */

static inline struct iscsi_task *iscsi_task_of(struct scsi_command *command) {
    return container_of(command, struct iscsi_task, command);
}

static inline bool iscsi_task_is_available(const struct iscsi_connection *connection) {
    return !list_is_empty(&connection->spare_tasks) ||
           connection->task_count < connection->command_window + ISCSI_SPARE_TASKS;
}

/* Checks a command PDU. NULL if it was dropped or refused; otherwise submit or hold the task. */
struct iscsi_task *iscsi_task_accept(struct iscsi_connection *connection, const uint8_t *header,
                                     uint32_t data_bytes);
void iscsi_task_submit(struct iscsi_task *task, const uint8_t *data, uint32_t data_bytes);
/* Gives the task a buffer for its first data, and keeps it and all later commands from the device
 * server until iscsi_task_first_data_arrived. */
void iscsi_task_hold(struct iscsi_task *task, uint32_t buffer_bytes);
void iscsi_task_first_data_arrived(struct iscsi_task *task);
/* Drops the held tasks that a management function affects, or all for NULL. True if any. */
bool iscsi_task_drop_held(struct iscsi_connection *connection,
                          const struct scsi_management *management);
/* Puts the status and residual in a SCSI Response or Data-In header, and lets MaxCmdSN grow. */
void iscsi_task_add_status(struct iscsi_task *task, uint8_t *header);
/* Writes a stamped SCSI Response, and returns the length of its sense segment. */
uint32_t iscsi_task_write_response(struct iscsi_task *task, uint8_t *header,
                                   uint8_t *sense_segment);
/* Ends the step and returns true if the connection can no longer carry it. */
bool iscsi_task_step_is_lost(struct iscsi_task *task);
void iscsi_task_release(struct scsi_command *command);

/* ---- management.c ---- */

void iscsi_management_receive(struct iscsi_connection *connection, const uint8_t *header);

/* ---- memory.c ---- */

size_t iscsi_session_bytes(const struct iscsi_mover *mover, uint32_t command_window,
                           uint32_t first_data_bytes);
uint32_t iscsi_first_data_bytes_max(const struct iscsi_parameters *parameters);
void iscsi_plan_first_data(struct iscsi_connection *connection); /* before keys are negotiated */
/* Once the keys are settled. Over TCP it sets the command window. */
bool iscsi_reserve_session(struct iscsi_connection *connection, struct error *error);

/* ---- negotiation.c ---- */

/* Answers the operational keys of `text_in` in `text_out`. */
void iscsi_negotiate(struct iscsi_connection *connection);
bool iscsi_negotiation_knows(const char *name);
/* Takes the host's MaxRecvDataSegmentLength. False if the value is not valid. */
bool iscsi_take_host_segment_size(struct iscsi_connection *connection, const char *value);

/* ---- security.c ---- */

static inline enum iscsi_login_status
login_refusal(struct iscsi_login *login, enum iscsi_login_status status, const char *reason) {
    login->refusal = reason;
    return status;
}

/* Both return a login status, with `login.refusal` set for a failure. */
enum iscsi_login_status iscsi_security_identify(struct iscsi_connection *connection);
enum iscsi_login_status iscsi_security_authenticate(struct iscsi_connection *connection,
                                                    bool wants_transit);

/* ---- login.c ---- */

void iscsi_login_receive(struct iscsi_connection *connection, const uint8_t *header,
                         const uint8_t *data, uint32_t data_bytes);
/* Refuses the login, because a PDU of another kind has come in the middle of it. */
void iscsi_login_interrupt(struct iscsi_connection *connection);
/* Sends the last login response, and enters the full feature phase. */
void iscsi_login_complete(struct iscsi_connection *connection);

/* ---- discovery.c ---- */

void iscsi_text_receive(struct iscsi_connection *connection, const uint8_t *header,
                        const uint8_t *data, uint32_t data_bytes);

/* ---- reconfigure.c: callbacks of `struct peer` and `struct host_operations` ---- */

bool iscsi_connection_describe(const struct peer *peer, struct peer_report *report);
bool iscsi_connection_reconfigure(struct peer *peer);
bool iscsi_is_same_port(const struct host_access *current, const struct host_access *next);
const char *iscsi_recheck_account(struct host_connection *host, const struct host_rule *rule);

/* ---- lifetime.c ---- */

/* The mover has opened the account, and set the addresses, `command_window` and `description`.
 * Its `destroy` closes the account. */
void iscsi_connection_start(struct iscsi_connection *connection, const struct iscsi_mover *mover,
                            struct iscsi_service *service, struct shard *shard);
void iscsi_logout_receive(struct iscsi_connection *connection, const uint8_t *header);
void iscsi_connection_mover_closed(struct iscsi_connection *connection, int code,
                                   const char *reason);

/* ---- dispatch.c ---- */

/* For every PDU but a SCSI command or Data-Out in the full feature phase. */
void iscsi_connection_receive(struct iscsi_connection *connection, const uint8_t *header,
                              const uint8_t *data, uint32_t data_bytes);
