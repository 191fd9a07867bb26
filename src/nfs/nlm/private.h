/* What the files of NLM use from each other. All of it belongs to the server's loop, except where a
 * field or a function says otherwise. */
#pragma once

#include "nfs/nlm/server.h"
#include "nfs/wire/nlm.h"

#include <pthread.h>
#include <stdatomic.h>

enum {
    NLM_HOST_BUCKETS = 1024,
    NLM_SHARE_BUCKETS = 4096,
    NLM_BOOT_ID_BYTES = 36,
    NLM_RESULTS_BYTES_MAX = NLM_OBJECT_BYTES_MAX + 64,
    NSM_ARGUMENT_BYTES_MAX = 160,
};

/* Something that a host asked for. A host's tasks on one file run one at a time, in order. */
struct nlm_task {
    struct nlm_host *host;
    const struct nfs_handle *handle;
    void (*start)(struct nlm_task *task); /* it leads to nlm_end_task */
    struct list_node node;
    struct deferred turn;
    bool has_started;
    struct job job;
};

/* The arguments of any procedure. They point into the call. */
struct nlm_arguments {
    struct xdr_bytes cookie, caller_name, handle, owner_handle;
    uint32_t svid; /* the owner among those of its host */
    uint64_t offset_bytes, length_bytes;
    bool is_exclusive, blocks, is_reclaim;
    uint32_t state;  /* the host's number, which changes when it reboots; 0 if unknown */
    uint32_t status; /* of GRANTED_RES */
    uint32_t share_deny, share_access;
};

/* The owner's name for the lock manager is its svid in decimal. */
struct nlm_owner {
    struct lock_owner owner;
    char name[sizeof "4294967295"];
};

struct nlm_call {
    struct nlm_server *server;
    const struct rpc_origin *origin; /* its serial is 0 on UDP */
    const struct rpc_header *header;
    void (*reply)(struct nlm_call *call); /* ends it */
    uint64_t number;                      /* among the calls of its connection */

    enum nlm_procedure procedure; /* for a _MSG, the plain one */
    bool is_message;
    struct nlm_arguments arguments;
    struct file file;
    int code; /* of its admission, and then of its work */

    struct nlm_task task;
    struct nlm_owner owner;
    struct lock_request request;
    struct nlm_wait *wait;
    bool has_checked_state;
    bool is_late_reclaim; /* outside its host's grace period */

    /* The results. A call that is dropped gets no reply, so that its client sends it again. */
    bool is_dropped;
    enum rpc_status rpc_status;
    enum nlm_status status;
    struct lock_range holder_range;
    uint32_t holder_svid;
};

/* A call that changed a host's locks, or a LOCK that was refused. */
struct nlm_past_call {
    uint64_t file, connection_serial, number, offset_bytes, length_bytes;
    uint32_t xid, svid;
    uint8_t procedure, status;
    bool is_exclusive;
};

/* The file that says that a host may hold locks. The mutex covers all of it. */
struct nlm_record {
    pthread_mutex_t mutex;
    uint64_t id;
    bool is_stored;
    uint32_t digest, state; /* as stored */
};

/* A client, known by its address, the server's address that it calls, and the name that it gives.
 */
struct nlm_host {
    /* Constant. */
    struct nlm_server *server;
    struct address address, local;
    struct xdr_bytes name;

    /* Workers read these three. */
    _Atomic uint64_t client_id; /* a new one after it has lost its locks */
    _Atomic uint32_t state;
    atomic_bool is_earlier; /* it held locks before the restart, and the grace period is not over */

    struct list_node node;
    struct list tasks, waits, shares;
    size_t call_count, wait_count, share_count;
    struct timer idle_timer;
    bool has_used_tcp, has_used_privileged_port;
    uint64_t connection_serial; /* the latest that gave its state */
    uint64_t reboot_serial;     /* the latest of all when its last reboot was learnt of */
    struct nlm_past_call past_calls[NLM_REMEMBERED_CALLS];
    uint64_t past_call_count;
    struct rpc_callee lockd, statd;
    bool is_reported_unreachable;

    struct nlm_record record;
    struct nlm_task saving;

    /* For grace.c. */
    struct list_node in_earlier;
    uint32_t earlier_digest;        /* UINT32_MAX if it is not known */
    bool must_be_told, was_waiting; /* at the start, and at the stop */
    bool may_reclaim, has_reclaimed, is_awaited;
    struct rpc_callout notification;
    struct timer notification_timer;
    uint8_t notification_arguments[NSM_ARGUMENT_BYTES_MAX];

    /* For monitor.c. */
    bool needs_monitor, is_monitored;
    struct rpc_callout monitoring, check;
    uint8_t monitoring_arguments[NSM_ARGUMENT_BYTES_MAX];
    uint8_t probe_arguments[NSM_ARGUMENT_BYTES_MAX];
    uint32_t statd_state; /* what its own statd said while it held its locks */
    uint16_t statd_port;  /* 0 if that statd has not answered */
    bool is_suspect;      /* it may have rebooted, and its tasks wait until that is known */
    uint32_t suspect_state, other_state; /* the last is one that turned out to be no reboot */

    bool is_probed; /* it is suspect, and has been told to reclaim */
    struct timer probe_timer;

    uint8_t name_storage[];
};

struct nlm_server {
    /* Constant. */
    struct file_layer *layer;
    struct lock_manager *locks;
    struct loop *loop;
    uint64_t grace_ns;
    char boot_id[NLM_BOOT_ID_BYTES];
    char directory[PATH_MAX - NAME_MAX];

    struct rpc_dialer dialer;
    struct work_queue work_queue;
    struct list hosts[NLM_HOST_BUCKETS]; /* by address */
    void *host_index;                    /* by client id */
    size_t host_count;
    uint64_t last_client_id, last_cookie;
    void (*host_is_idle)(struct timer *timer);
    struct list shares[NLM_SHARE_BUCKETS]; /* by inode */
    size_t share_count;
    atomic_size_t busy_count; /* the tasks, jobs and messages that must end before it is freed */
    bool is_stopping;
    struct message exports_changed;
    atomic_bool is_change_posted;

    atomic_bool is_in_grace;
    bool is_ending_grace, is_notifying;
    struct list earlier_hosts;
    size_t awaited_count;
    uint32_t state;        /* what clients are told */
    uint64_t grace_end_ns; /* at the latest */
    struct timer grace_timer;
    struct message grace_start;
    struct job grace_end;

    struct rpc_callee statd;
    struct timer statd_timer;
    unsigned statd_failure_count;
    bool is_statd_reported;

    struct list udp_sockets;
    size_t udp_call_count;
};

/* xdr.c, on any thread */

/* Fills in the procedure and the arguments. */
enum rpc_status nlm_get_call(struct nlm_call *call, struct xdr_reader *reader);
void nlm_put_results(struct xdr_writer *writer, const struct nlm_call *call);
void nlm_put_grant(struct xdr_writer *writer, const struct nlm_arguments *lock);

/* False if it reaches past the largest file. */
bool nlm_range_of(const struct nlm_arguments *arguments, struct lock_range *range);
void nlm_name_owner(struct nlm_owner *owner, uint64_t client_id, uint32_t svid);
uint32_t nlm_svid_of(struct xdr_bytes owner_name);

/* The arguments of an SM_NOTIFY to this host, in `storage`. */
struct xdr_bytes nlm_put_notification(uint8_t storage[NSM_ARGUMENT_BYTES_MAX],
                                      const struct nlm_host *host, uint32_t state);
uint32_t nlm_new_state(void);

static inline struct xdr_bytes nlm_written(const struct xdr_writer *writer) {
    return (struct xdr_bytes){writer->start, (uint32_t)xdr_written_bytes(writer)};
}

/* hosts.c */

struct list *nlm_host_bucket(struct nlm_server *server, const struct address *address);
struct nlm_host *nlm_host_by_id(struct nlm_server *server, uint64_t client_id);
struct nlm_host *nlm_host_find(struct nlm_server *server, const struct address *address,
                               const struct address *local, struct xdr_bytes name);
/* NULL, and logged, beyond a limit. It starts no timer. */
struct nlm_host *nlm_host_create(struct nlm_server *server, const struct address *address,
                                 const struct address *local, struct xdr_bytes name);
void nlm_host_release_locks(struct nlm_host *host);
void nlm_host_close(struct nlm_host *host); /* ends its timers and its outgoing calls */
void nlm_host_unlist(struct nlm_host *host);
void nlm_host_free(struct nlm_host *host);
void nlm_each_host(struct nlm_server *server, void (*visit)(struct nlm_host *host));
void nlm_host_touch(struct nlm_host *host); /* restarts its idle time */

void nlm_queue_task(struct nlm_host *host, struct nlm_task *task);
void nlm_end_task(struct nlm_task *task);     /* started or not */
void nlm_resume_tasks(struct nlm_host *host); /* once the host is no longer suspect */
void nlm_submit(struct nlm_task *task, struct work_queue *queue, void (*run)(struct job *job),
                void (*done)(struct job *job));

/* Whether a call may take locks away from this host. The source of a datagram proves nothing, and
 * nor does a port that any user can have, so neither will do for a host that has shown better. */
static inline bool nlm_speaks_for(const struct rpc_origin *origin, const struct nlm_host *host) {
    return (origin->serial || !host->has_used_tcp) &&
           (origin->is_privileged || !host->has_used_privileged_port);
}

/* history.c */

void nlm_remember(struct nlm_host *host, const struct nlm_past_call *call);
struct nlm_past_call nlm_past_call_of(const struct nlm_call *call);

/* Whether a later call of the same owner has overtaken this one. If so, it has its results. */
bool nlm_is_overtaken(struct nlm_call *call);

/* Whether the last thing that happened to this owner on this file is that it got this lock. */
bool nlm_was_just_granted(const struct nlm_call *call);

/* records.c. These block. */

bool nlm_records_load(struct nlm_server *server, struct error *error); /* fills `earlier_hosts` */

/* Of what the host holds: 0 for nothing, and never UINT32_MAX. It does not block. */
uint32_t nlm_lock_digest(const struct nlm_host *host);

/* Brings the host's record up to date. If it has none, one is made durable if `must_exist`. */
bool nlm_record_save(struct nlm_host *host, bool must_exist);
void nlm_record_finish(struct nlm_host *host); /* once its locks can no longer change */
void nlm_record_remove(struct nlm_host *host);
void nlm_records_sync(struct nlm_server *server); /* makes the removals durable */

/* shares.c */

enum nlm_status nlm_share(struct nlm_call *call);
void nlm_unshare(struct nlm_call *call);
void nlm_drop_shares(struct nlm_host *host);
void nlm_drop_unexported_shares(struct nlm_host *host);

/* grants.c */

/* The wait of a blocking LOCK or of a CANCEL, or NULL. The second makes it if it is new. */
struct nlm_wait *nlm_wait_find(const struct nlm_call *call);
struct nlm_wait *nlm_wait_for(const struct nlm_call *call);

/* On a worker, for CANCEL: takes back a grant that the client has not confirmed. */
void nlm_wait_take_back(struct nlm_wait *wait, struct file *file);

/* Ends the call's use of its wait. */
void nlm_wait_put(struct nlm_wait *wait, bool goes_on);

/* The call has locked or unlocked, so the owner's grants in its range can no longer be undone. */
void nlm_settle_grants(const struct nlm_call *call);
void nlm_take_grant_result(const struct nlm_call *call);
void nlm_drop_waits(struct nlm_host *host);
void nlm_drop_unexported_waits(struct nlm_host *host);
void nlm_wake(void *context, const struct lock_owner *owner, const struct nfs_handle *handle,
              const struct lock_range *range); /* on a worker */

/* grace.c */

void nlm_grace_begin(struct nlm_server *server); /* on any thread, once the records are loaded */
void nlm_grace_notify(struct nlm_server *server);
void nlm_grace_note_reclaim(struct nlm_host *host);
void nlm_grace_forget(struct nlm_host *host); /* it has rebooted, and will not reclaim */

/* monitor.c */

void nlm_monitor_init(struct nlm_server *server);
void nlm_monitor(struct nlm_host *host);
void nlm_monitor_again(struct nlm_server *server);
void nlm_unmonitor(struct nlm_host *host); /* once it is unlisted */
void nlm_suspect_reboot(struct nlm_host *host, uint32_t state);
void nlm_note_alive(struct nlm_host *host); /* a reclaim has arrived */
void nlm_save_host(struct nlm_host *host);  /* soon, after a change that no call made */
void nlm_take_statd_callback(struct nlm_call *call);
void nlm_release_host(struct nlm_host *host, const char *reason);

/* calls.c */

/* Where the call arrived: decodes it and admits its file. False if it already has its results. */
bool nlm_accept(struct nlm_call *call, struct xdr_reader *arguments);
void nlm_serve(struct nlm_call *call);
