/* The inside of the SRP initiator. A session is one channel, and any fault ends it.
 *
 * Each file calls only those whose functions are declared above its own here, and connect.c is on
 * top. */
#pragma once

#include "srp/initiator/login.h"

/* A tag's low byte is its task's index, or one of these. The rest counts the task's uses, so that a
 * late response cannot be taken for that of the task's next command. */
enum { MANAGEMENT_TAG = INITIATOR_COMMANDS_MAX, NO_TASK_TAG };

struct srp_initiator_task {
    struct list_node node;
    struct srp_session *session;
    struct initiator_command *command;
    uint64_t tag;
    enum {
        TASK_FREE,
        TASK_WAITING, /* for a credit */
        TASK_STARTED, /* it has one, and waits for regions or a send slot */
        TASK_SENT,
        TASK_ENDING, /* the channel is releasing its buffers */
    } state;
    enum initiator_outcome outcome;
    bool is_registered, is_sending;
    struct channel_work work;
    struct memory_registration registration;
};

/* An IU that is no command. It may be wanted again before its last Send has completed. */
struct srp_control_iu {
    struct srp_session *session;
    struct channel_work work;
    bool is_wanted, is_sending;
    uint32_t length_bytes;
    uint8_t iu[SRP_MANAGEMENT_BYTES];
};

struct srp_session {
    struct initiator initiator;
    struct initiator_request request;
    struct channel *channel;
    enum { SESSION_LOGIN, SESSION_READY, SESSION_CLOSING } state;
    struct error error; /* from SESSION_CLOSING */
    uint32_t iu_bytes;
    struct srp_grant grant;
    uint32_t credits;
    uint64_t lun; /* the last one addressed */

    /* Management requests and pings have one credit between them, so they take turns. */
    enum { PENDING_NOTHING, PENDING_PING, PENDING_FUNCTION } pending_request;
    bool wants_function;
    uint64_t aborted_tag; /* NO_TASK_TAG for a LUN RESET */
    struct deferred start_function;

    struct srp_control_iu management, credit_response, logout;
    struct list free_tasks, waiting_tasks;
    struct srp_initiator_task tasks[INITIATOR_COMMANDS_MAX];
};

static inline struct srp_session *srp_session_of(struct initiator *initiator) {
    return container_of(initiator, struct srp_session, initiator);
}

/* ---- session.c ---- */

void srp_session_close(struct initiator *initiator, int code, const char *reason);
void srp_session_fail_protocol(struct srp_session *session, const char *what);
/* Returns the IU for the caller to complete. The channel does not read it before the end of the
 * loop's turn. */
uint8_t *srp_session_send_control(struct srp_session *session, struct srp_control_iu *control,
                                  enum srp_opcode opcode, uint64_t tag);

/* ---- task.c ---- */

void srp_session_init_tasks(struct srp_session *session);
void srp_session_submit(struct initiator *initiator, struct initiator_command *command);
void srp_session_start_waiting_tasks(struct srp_session *session);
/* The task with this tag, or NULL if it is free or ending. */
struct srp_initiator_task *srp_session_live_task(struct srp_session *session, uint64_t tag);
void srp_session_end_task(struct srp_session *session, struct srp_initiator_task *task,
                          enum initiator_outcome outcome);
void srp_session_end_all_tasks(struct srp_session *session);

/* ---- management.c ---- */

void srp_session_manage(struct initiator *initiator, enum scsi_function function, uint64_t lun,
                        struct initiator_command *command);
void srp_session_ping(struct initiator *initiator);
void srp_session_start_function(struct deferred *deferred);
void srp_session_end_function(struct srp_session *session, bool succeeded);

/* ---- dispatch.c ---- */

bool srp_session_receive(void *owner, const struct channel_message *message);
