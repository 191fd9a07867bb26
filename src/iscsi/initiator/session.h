/* The inside of the iSCSI initiator: one engine over two data movers, TCP and iSER. A session has
 * one connection and error recovery level 0, so any fault ends it.
 *
 * Each file calls only those whose functions are declared above its own here. The engine reaches
 * the movers only through `struct iscsi_initiator_mover`. */
#pragma once

#include "iscsi/chap.h"
#include "iscsi/initiator/connect.h"
#include "iscsi/wire.h"

/* The PDUs that are not SCSI commands. At most one of each kind is in progress. */
enum control_kind {
    CONTROL_SESSION, /* login, text and logout, which never overlap */
    CONTROL_MANAGEMENT,
    CONTROL_PING,
    CONTROL_PING_REPLY,
    CONTROL_KINDS,
};
/* The low byte of an Initiator Task Tag is its task's index, and the rest counts the task's uses,
 * so that a late response cannot be taken for that of its next command. Control PDUs take the
 * values after the last index. */
#define CONTROL_TAG(kind) ((uint32_t)INITIATOR_COMMANDS_MAX + (kind))

struct iscsi_initiator_task {
    struct list_node node;
    struct initiator_command *command;
    enum {
        TASK_FREE,
        TASK_WAITING, /* for MaxCmdSN to allow it */
        TASK_STARTED, /* the mover has it, and it has no CmdSN yet */
        TASK_SENT,
        TASK_ENDING, /* the mover is releasing its buffers */
    } state;
    enum initiator_outcome outcome;
    uint32_t index, tag, cmd_sn;
    uint32_t moved_bytes; /* by Data-In and Data-Out, which must go in order */
};

struct iscsi_initiator_login {
    enum iscsi_stage stage;
    enum { AWAITS_METHOD, AWAITS_CHALLENGE, AWAITS_RESULT, AUTHENTICATED } security;
    bool rdma_extensions;
    unsigned rounds;
    struct chap chap;
    struct keys_text request, response;
};

struct iscsi_session {
    struct initiator initiator;
    const struct iscsi_initiator_mover *mover;
    struct initiator_request request;
    struct iscsi_initiator_options options;
    enum { SESSION_LOGIN, SESSION_DISCOVERY, SESSION_READY, SESSION_LOGOUT, SESSION_CLOSING } state;
    struct error error; /* from SESSION_CLOSING */
    struct iscsi_parameters parameters;

    uint32_t cmd_sn, max_cmd_sn, exp_stat_sn;
    uint32_t reserved_cmd_sn; /* `cmd_sn` once every started task has been sent */
    struct list free_tasks, waiting_tasks;

    bool managing, pinging;
    uint32_t aborted_tag; /* or ISCSI_NO_TAG */
    struct deferred local_abort;

    struct iscsi_initiator_login login;
    struct iscsi_initiator_task tasks[INITIATOR_COMMANDS_MAX];
};

struct iscsi_initiator_mover {
    bool is_iser;
    /* Sends an immediate PDU, and calls iscsi_session_stamp as it goes out. The data must stay
     * valid until the next call for the same kind, which replaces a PDU that has not gone yet. */
    void (*send_control)(struct iscsi_session *session, enum control_kind kind, uint8_t *header,
                         const void *data, uint32_t data_bytes);
    void (*logged_in)(struct iscsi_session *session); /* fills in the initiator's limits */
    /* Calls iscsi_session_compose_command, now or later. */
    void (*start_task)(struct iscsi_session *session, struct iscsi_initiator_task *task);
    /* Takes a started task's buffers out of the peer's reach. True if that is done, as it always is
     * once the connection has closed. Otherwise iscsi_session_finish_task follows. */
    bool (*release_task)(struct iscsi_session *session, struct iscsi_initiator_task *task);
    void (*close)(struct iscsi_session *session); /* iscsi_session_closed follows */
    void (*destroy)(struct iscsi_session *session);
};

static inline struct iscsi_session *iscsi_session_of(struct initiator *initiator) {
    return container_of(initiator, struct iscsi_session, initiator);
}

/* ---- session.c ---- */

/* Each begins to end the session, and keeps the first reason given. `what` names what the target
 * sent. */
void iscsi_session_fail(struct iscsi_session *session, int code, const char *format, ...)
    PRINTF_LIKE(3);
void iscsi_session_fail_protocol(struct iscsi_session *session, const char *what);
/* Fills in CmdSN and ExpStatSN. */
void iscsi_session_stamp(const struct iscsi_session *session, uint8_t *header);

/* ---- task.c ---- */

void iscsi_session_submit(struct initiator *initiator, struct initiator_command *command);
void iscsi_session_start_waiting_tasks(struct iscsi_session *session);
/* Writes the SCSI Command PDU, and gives the task the next CmdSN. */
void iscsi_session_compose_command(struct iscsi_session *session, struct iscsi_initiator_task *task,
                                   uint8_t *header);

/* The task with this tag, or NULL if it is free or ending. */
struct iscsi_initiator_task *iscsi_session_live_task(struct iscsi_session *session, uint32_t tag);
/* The sent task that a PDU names. If there is none, the session fails. */
struct iscsi_initiator_task *iscsi_session_find_task(struct iscsi_session *session,
                                                     const uint8_t *header);

void iscsi_session_receive_response(struct iscsi_session *session, const uint8_t *header,
                                    const uint8_t *data, uint32_t data_bytes);
void iscsi_session_take_status(struct iscsi_session *session, struct iscsi_initiator_task *task,
                               const uint8_t *header);

/* A task is ended first, and finished once the mover has released its buffers. */
void iscsi_session_end_task(struct iscsi_session *session, struct iscsi_initiator_task *task,
                            enum initiator_outcome outcome);
void iscsi_session_end_all_tasks(struct iscsi_session *session);
void iscsi_session_finish_task(struct iscsi_session *session, struct iscsi_initiator_task *task);

/* ---- management.c ---- */

void iscsi_session_manage(struct initiator *initiator, enum scsi_function function, uint64_t lun,
                          struct initiator_command *command);
void iscsi_session_start_abort(struct deferred *deferred);
void iscsi_session_receive_management_response(struct iscsi_session *session,
                                               const uint8_t *header);

/* ---- discovery.c ---- */

void iscsi_session_start_discovery(struct iscsi_session *session);
void iscsi_session_receive_text(struct iscsi_session *session, const uint8_t *header,
                                const uint8_t *data, uint32_t data_bytes);

/* ---- login.c ---- */

void iscsi_session_start_login(struct iscsi_session *session);
void iscsi_session_receive_login(struct iscsi_session *session, const uint8_t *header,
                                 const uint8_t *data, uint32_t data_bytes);

/* ---- dispatch.c ---- */

/* Every PDU's header goes here first. False if the PDU is to be ignored. */
bool iscsi_session_accept_header(struct iscsi_session *session, const uint8_t *header);
/* For all accepted PDUs but Data-In and R2T, which the mover handles itself. */
void iscsi_session_receive(struct iscsi_session *session, const uint8_t *header,
                           const uint8_t *data, uint32_t data_bytes);

/* ---- lifetime.c ---- */

void iscsi_session_init(struct iscsi_session *session, const struct iscsi_initiator_mover *mover,
                        const struct initiator_request *request,
                        const struct iscsi_initiator_options *options);
void iscsi_session_closed(struct iscsi_session *session, int code, const char *reason);

/* ---- tcp.c and iser.c ---- */

struct initiator *iscsi_connect_tcp(const struct initiator_request *request,
                                    const struct iscsi_initiator_options *options,
                                    struct error *error);
struct initiator *iscsi_connect_iser(const struct initiator_request *request,
                                     const struct iscsi_initiator_options *options,
                                     struct error *error);
