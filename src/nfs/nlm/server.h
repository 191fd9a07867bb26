/* NLM, the lock protocol of NFS version 3, on the lock manager. Its state belongs to one loop, to
 * which the shards pass its calls. Unless it says otherwise, a function is for that loop's thread.
 */
#pragma once

#include "nfs/locks/manager.h"
#include "rpc/callout.h"

enum {
    NLM_HOSTS_MAX = 16384,
    NLM_ADDRESS_HOSTS_MAX = 256, /* names behind one address */
    NLM_HOST_CALLS_MAX = 1024,   /* in progress, counting the _RES calls that wait to be sent */
    NLM_HOST_WAITS_MAX = 4096,
    NLM_HOST_SHARES_MAX = 16384,
    NLM_SHARES_MAX = 65536,
    NLM_REMEMBERED_CALLS = 256, /* of each host */
    NLM_UDP_CALLS_MAX = 1024,   /* in progress; more are dropped, and their clients resend them */
};

#define NLM_ANSWER_NS (3 * SECOND_NS)     /* for a client to answer a call that others wait for */
#define NLM_IDLE_HOST_NS (60 * SECOND_NS) /* until a host that holds nothing is forgotten */

struct nlm_server;

struct nlm_options {
    struct file_layer *layer;
    struct lock_manager *locks;
    struct workers *workers;
    struct loop *loop;
    const char *state_directory;
    uint32_t grace_seconds;
};

/* On any thread, and blocks. It reads who held locks before a restart, and so begins any grace
 * period. */
struct nlm_server *nlm_create(const struct nlm_options *options, struct error *error);

/* Whether nlm_create could read this folder of records. It blocks, and changes nothing. */
bool nlm_records_check(const char *directory, struct error *error);

struct rpc_program nlm_program(struct nlm_server *server);
struct rpc_dialer *nlm_dialer(struct nlm_server *server);

/* Serves UDP on these addresses, in place of any earlier ones. A failure is logged. */
void nlm_listen_on_udp(struct nlm_server *server, const struct address *addresses, size_t count);

/* Says that clients can find the program through rpcbind, and that statd may have started. Earlier
 * clients are told to reclaim only now, because Linux gives up a lock that it cannot reclaim. */
void nlm_note_listed(struct nlm_server *server);

/* On any thread, after the manager has released the locks of removed exports. */
void nlm_note_exports(struct nlm_server *server);

/* Stop it before the lock manager, once the shards have no calls. Destroy it after the manager has
 * stopped, and before that is destroyed. Both turn the loop. */
void nlm_stop(struct nlm_server *server);
void nlm_destroy(struct nlm_server *server);
