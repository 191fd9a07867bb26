/* The server's memory for connections: one total, counted in bytes. docs/internals/memory.md gives
 * the rules and their reasons.
 *
 * Each connection has an account. It *reserves* what it has promised its host, such as room for the
 * commands that its credits allow, and keeps that until it ends. It *borrows* transfer buffers
 * while it is busy, and may have to wait for them.
 *
 * An account belongs to its shard's thread. On a shard with no budget, everything is granted. */
#pragma once

#include "base/event/shard.h"
#include "base/net/address.h"

#define MEMORY_LIMIT_BYTES_MIN (16 * MIB)
#define MEMORY_REQUEST_BYTES_MAX (4 * MIB) /* the most that a request may wait for */

/* The words for a connection that was given less than it asked for. */
#define MEMORY_SHORTAGE "the server's memory (--memory)"

/* Gives each shard the budget. `descriptors` is how many the connections may have open. */
struct memory_budget *memory_budget_create(struct shard *const *shards, unsigned shard_count,
                                           size_t limit_bytes, size_t descriptors);
void memory_budget_destroy(struct memory_budget *budget); /* once the shards have stopped */

/* These three are for any thread. A lower limit takes nothing that is reserved. */
void memory_budget_set_limit(struct memory_budget *budget, size_t limit_bytes);

/* Posts `notice` once, when some dozens of connections have closed. */
void memory_budget_await_closes(struct memory_budget *budget, struct loop *loop,
                                struct message *notice);

struct memory_report {
    size_t limit_bytes, reserved_bytes, borrowed_bytes, most_used_bytes;
    size_t waiting_requests, logins_in_progress;
    uint64_t refused_logins, dropped_logins;
};

struct memory_report memory_budget_report(struct memory_budget *budget);

/* ---- Accounts ---- */

/* A call can hold a buffer of the first kind while it waits for one of the second. */
enum memory_use { MEMORY_FOR_CALLS, MEMORY_FOR_TRANSFERS, MEMORY_USE_COUNT };

/* Its fields are the budget's, and other threads use them under its lock. */
struct memory_account {
    struct memory_budget *budget; /* NULL unless it is open and counted */
    struct shard *shard;
    struct peer *peer;
    struct memory_host *host;
    size_t reserved_bytes, borrowed_bytes[MEMORY_USE_COUNT];
    size_t heap_bytes; /* a part of what it has borrowed for transfers */
    unsigned descriptors;
    bool is_logged_in, is_dropped;
    struct list_node login_node, host_login_node;
};

/* Opens a zeroed account, which has `login_bytes` reserved. Until it has logged in, the budget may
 * close `peer` to make room for newer connections. On failure the account can still be closed. */
bool memory_open(struct memory_account *account, struct shard *shard, struct peer *peer,
                 const struct address *remote, unsigned descriptors, size_t login_bytes,
                 struct error *error);
void memory_close(struct memory_account *account); /* once all that it borrowed is back */
void memory_log_in(struct memory_account *account);

/* How much the connection should reserve in all, so that those which follow it fit too. It may
 * reserve more if it cannot run in that. */
size_t memory_allowance_bytes(const struct memory_account *account);

/* Changes the reservation to `total_bytes`. The error names the limit that refused it. */
bool memory_reserve(struct memory_account *account, size_t total_bytes, struct error *error);

/* Whether its address could reserve this much more now. The error is as above. */
bool memory_has_room(const struct memory_account *account, size_t more_bytes, struct error *error);

size_t memory_account_bytes(const struct memory_account *account); /* reserved and borrowed */

/* ---- Borrowing ---- */

struct memory_request {
    void (*granted)(struct memory_request *request); /* on the account's shard */
    struct memory_account *account;
    enum memory_use use;
    size_t size_bytes;
    bool is_essential; /* with nothing borrowed, its I/O stops, and does not merely slow down */
    /* The budget's own. */
    struct list_node node;
    uint64_t round;
    bool is_granted, holds_nothing;
};

/* True if the account has it now. Otherwise `granted` follows, unless the request is cancelled.
 * `holds_nothing` says that the borrower has nothing else of that use to work with meanwhile. */
bool memory_borrow(struct memory_request *request, bool holds_nothing);

/* These two are for a request that has had no `granted` yet. The first sets its `holds_nothing`. */
void memory_note_need(struct memory_request *request);
void memory_cancel(struct memory_request *request);

void memory_return(struct memory_account *account, enum memory_use use, size_t size_bytes);

/* For a buffer that cannot wait. It goes ahead of the requests, and pools then make way for it. */
bool memory_borrow_heap(struct memory_account *account, size_t size_bytes);
void memory_return_heap(struct memory_account *account, size_t size_bytes);

/* While memory is short, a borrower asks this often whether it must return some. Otherwise 0. */
uint64_t memory_turn_ns(const struct memory_account *account);
bool memory_must_return(const struct memory_account *account, size_t size_bytes);

/* How many requests for that use the server has granted. It tells whether the queue is moving. */
uint64_t memory_grant_count(const struct memory_account *account, enum memory_use use);
