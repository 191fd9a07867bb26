/* Admits connections to the budget: what each may reserve, what one address may hold, and which
 * must go when too many have not logged in. */
#include "base/memory/budget_state.h"

#include "base/text.h"

#include <errno.h>
#include <stdlib.h>

enum {
    PLANNED_CONNECTIONS = 1024, /* the first ones leave room for this many */
    CLOSES_PER_NOTICE = 64,
    LOGINS_MIN = 8, /* so many may be in progress, however full the server is */
};

/* A plain share holds the smallest connection of any protocol, if that leaves a sixteenth spare,
 * and need be no more than the largest RDMA connection. */
#define PLAIN_SHARE_BYTES_MIN (240 * KIB)
#define PLAIN_SHARE_BYTES_MAX (4 * MIB)

/* One address may hold seven eighths, of the memory for reservations and of the descriptors. */
static size_t address_share(size_t total) {
    return total - total / 8;
}

/* ---- Hosts ---- */

static struct list *bucket_of(struct memory_budget *budget, const struct address *address) {
    bool is_v4 = address->any.sa_family == AF_INET;
    const uint8_t *bytes =
        is_v4 ? (const uint8_t *)&address->v4.sin_addr : address->v6.sin6_addr.s6_addr;
    unsigned hash = 0;
    for (size_t index = 0; index < (is_v4 ? sizeof(struct in_addr) : sizeof(struct in6_addr));
         index++)
        hash = hash * 31 + bytes[index];
    return &budget->hosts[hash % MEMORY_HOST_BUCKETS];
}

/* Returns NULL without memory. */
static struct memory_host *find_or_add_host(struct memory_budget *budget,
                                            const struct address *address) {
    struct list *bucket = bucket_of(budget, address);
    list_each (node, bucket) {
        struct memory_host *host = container_of(node, struct memory_host, node);
        if (address_same_host(&host->address, address))
            return host;
    }
    struct memory_host *host = calloc(1, sizeof *host);
    if (!host)
        return NULL;
    host->address = *address;
    list_init(&host->logins);
    list_append(bucket, &host->node);
    return host;
}

/* ---- Counting ---- */

static void add_to(struct memory_holdings *held, const struct memory_account *account) {
    held->connections++;
    held->descriptors += account->descriptors;
    held->reserved_bytes += account->reserved_bytes;
}

static void remove_from(struct memory_holdings *held, const struct memory_account *account) {
    held->connections--;
    held->descriptors -= account->descriptors;
    held->reserved_bytes -= account->reserved_bytes;
}

static bool is_logging_in(const struct memory_account *account) {
    return !account->is_logged_in && !account->is_dropped;
}

static void set_reservation(struct memory_account *account, size_t total_bytes) {
    struct memory_budget *budget = account->budget;
    size_t change_bytes = total_bytes - account->reserved_bytes; /* a decrease wraps round */
    account->reserved_bytes = total_bytes;
    account->host->held.reserved_bytes += change_bytes;
    budget->held.reserved_bytes += change_bytes;
    if (is_logging_in(account))
        budget->held_by_logins.reserved_bytes += change_bytes;
    memory_note_use(budget);
}

/* ---- Logins in progress ---- */

static void end_login(struct memory_account *account) {
    if (is_logging_in(account)) {
        remove_from(&account->budget->held_by_logins, account);
        account->host->login_count--;
    }
    list_remove(&account->login_node);
    list_remove(&account->host_login_node);
}

/* They may hold half of what the connections that have logged in leave to one address. */
static bool are_too_many_logins(const struct memory_budget *budget) {
    const struct memory_holdings *all = &budget->held, *logins = &budget->held_by_logins;
    size_t left_bytes = less_or_zero(address_share(memory_reserving_ceiling(budget)),
                                     all->reserved_bytes - logins->reserved_bytes);
    size_t left_descriptors = less_or_zero(address_share(budget->descriptors_max),
                                           all->descriptors - logins->descriptors);
    return logins->connections > LOGINS_MIN &&
           (logins->reserved_bytes > left_bytes / 2 || logins->descriptors > left_descriptors / 2);
}

/* Refusing the newest would let idle peers lock everyone out, so the oldest goes. An address that
 * has most of them loses its own. */
static void drop_oldest_login(struct memory_account *newest) {
    struct memory_budget *budget = newest->budget;
    struct memory_account *oldest =
        newest->host->login_count > budget->held_by_logins.connections / 2
            ? container_of(newest->host->logins.ends.next, struct memory_account, host_login_node)
            : container_of(budget->logins.ends.next, struct memory_account, login_node);
    struct memory_inbox *inbox = &budget->inboxes[oldest->shard->index];
    end_login(oldest);
    oldest->is_dropped = true;
    budget->dropped_logins++;
    list_append(&inbox->dropped_accounts, &oldest->login_node);
    memory_notify(inbox);
}

/* A dropped account counts among the others until it has closed, so dropping until the limit is met
 * would drop too many. Each newcomer drops as much as it adds, and one more. */
static void make_room_for_login(struct memory_account *account, size_t added_bytes) {
    struct memory_budget *budget = account->budget;
    size_t goal_bytes = less_or_zero(budget->held_by_logins.reserved_bytes, added_bytes);
    while (budget->held_by_logins.reserved_bytes >= goal_bytes && are_too_many_logins(budget))
        drop_oldest_login(account);
}

/* ---- Opening and closing ---- */

static bool admit(struct memory_budget *budget, struct memory_account *account,
                  const struct address *remote, struct error *error) {
    struct memory_host *host = find_or_add_host(budget, remote);
    if (!host)
        return fail(error, ENOMEM, "the server is out of memory");
    size_t host_max = max_size(address_share(budget->descriptors_max), account->descriptors);
    if (host->held.descriptors + account->descriptors > host_max) {
        budget->refused_logins++;
        return fail(error, EMFILE,
                    "its address has %zu connections, which is the most that one may have; raise "
                    "the limit on open files (ulimit -Hn, LimitNOFILE)",
                    host->held.connections);
    }
    account->budget = budget;
    account->host = host;
    add_to(&budget->held, account);
    add_to(&budget->held_by_logins, account);
    add_to(&host->held, account);
    host->login_count++;
    list_append(&budget->logins, &account->login_node);
    list_append(&host->logins, &account->host_login_node);
    memory_note_use(budget);
    make_room_for_login(account, account->reserved_bytes);
    return true;
}

bool memory_open(struct memory_account *account, struct shard *shard, struct peer *peer,
                 const struct address *remote, unsigned descriptors, size_t login_bytes,
                 struct error *error) {
    struct memory_budget *budget = shard->budget;
    *account = (struct memory_account){
        .shard = shard, .peer = peer, .descriptors = descriptors, .reserved_bytes = login_bytes};
    if (!budget)
        return true;
    pthread_mutex_lock(&budget->lock);
    bool is_admitted = admit(budget, account, remote, error);
    pthread_mutex_unlock(&budget->lock);
    return is_admitted;
}

void memory_close(struct memory_account *account) {
    struct memory_budget *budget = account->budget;
    if (!budget)
        return;
    pthread_mutex_lock(&budget->lock);
    end_login(account);
    remove_from(&budget->held, account);
    remove_from(&account->host->held, account);
    if (!account->host->held.connections) {
        list_remove(&account->host->node);
        free(account->host);
    }
    account->budget = NULL;
    if (++budget->closed_count == CLOSES_PER_NOTICE && budget->notice)
        loop_post(budget->notice_loop, budget->notice);
    memory_serve_requests(budget);
    pthread_mutex_unlock(&budget->lock);
}

void memory_budget_await_closes(struct memory_budget *budget, struct loop *loop,
                                struct message *notice) {
    pthread_mutex_lock(&budget->lock);
    budget->notice_loop = loop;
    budget->notice = notice;
    budget->closed_count = 0;
    pthread_mutex_unlock(&budget->lock);
}

/* This also reprieves one that was dropped, and has not been told yet. */
void memory_log_in(struct memory_account *account) {
    struct memory_budget *budget = account->budget;
    if (!budget) {
        account->is_logged_in = true;
    } else if (!account->is_logged_in) {
        pthread_mutex_lock(&budget->lock);
        end_login(account);
        account->is_logged_in = true;
        for (unsigned use = 0; use < MEMORY_USE_COUNT; use++)
            budget->anonymous_borrowed_bytes[use] -= account->borrowed_bytes[use];
        memory_serve_requests(budget);
        pthread_mutex_unlock(&budget->lock);
    }
}

/* ---- Reserving ---- */

/* Three quarters of what one address may hold are kept as plain shares for the planned number of
 * connections. Each also gets a part of what is spare, and that part falls as they grow in number.
 */
static size_t allowance_bytes(const struct memory_account *account) {
    const struct memory_budget *budget = account->budget;
    size_t room_bytes = address_share(memory_reserving_ceiling(budget));
    size_t even_bytes = room_bytes / PLANNED_CONNECTIONS;
    size_t plain_bytes = min_size(even_bytes / 4 * 3, PLAIN_SHARE_BYTES_MAX);
    if (plain_bytes < PLAIN_SHARE_BYTES_MIN && even_bytes / 16 * 15 >= PLAIN_SHARE_BYTES_MIN)
        plain_bytes = PLAIN_SHARE_BYTES_MIN;
    size_t logged_in = budget->held.connections - budget->held_by_logins.connections;
    size_t kept_bytes = (less_or_zero(PLANNED_CONNECTIONS, logged_in + 1) + 1) * plain_bytes;
    size_t others_bytes = budget->held.reserved_bytes - account->reserved_bytes;
    return plain_bytes + less_or_zero(room_bytes, others_bytes + kept_bytes) / (logged_in + 2);
}

size_t memory_allowance_bytes(const struct memory_account *account) {
    if (!account->budget)
        return SIZE_MAX;
    pthread_mutex_lock(&account->budget->lock);
    size_t size_bytes = allowance_bytes(account);
    pthread_mutex_unlock(&account->budget->lock);
    return size_bytes;
}

/* Whether these connections could reserve more beside what they have borrowed. */
static bool fits_beside_loans(const struct memory_budget *budget,
                              const struct memory_holdings *held, size_t more_bytes) {
    return held->reserved_bytes + held->borrowed_bytes[MEMORY_FOR_CALLS] + more_bytes <=
               memory_borrowing_ceiling(budget, MEMORY_FOR_CALLS) &&
           held_bytes(held) + more_bytes <= memory_borrowing_ceiling(budget, MEMORY_FOR_TRANSFERS);
}

static bool check_room(const struct memory_account *account, size_t more_bytes,
                       struct error *error) {
    const struct memory_budget *budget = account->budget;
    const struct memory_holdings *held = &budget->held;
    size_t ceiling_bytes = memory_reserving_ceiling(budget);
    if (held->reserved_bytes + more_bytes > ceiling_bytes)
        return fail(error, ENOMEM,
                    "the server's memory is at its limit of %s, with %zu connections; raise it "
                    "(--memory, or the key 'memory')",
                    size_text(budget->limit_bytes).text, held->connections - 1);
    if (account->host->held.reserved_bytes + more_bytes > address_share(ceiling_bytes))
        return fail(error, ENOMEM,
                    "its address has %zu connections, which hold all that one address may have of "
                    "the server's memory limit of %s; raise it (--memory, or the key 'memory')",
                    account->host->held.connections - 1, size_text(budget->limit_bytes).text);
    /* An address whose buffers are stuck must still leave the others room to log in. */
    if (!fits_beside_loans(budget, held, more_bytes) ||
        !fits_beside_loans(budget, &account->host->held, more_bytes + budget->limit_bytes / 32))
        return fail(error, ENOMEM,
                    "transfers are using the rest of the server's memory limit of %s; they will "
                    "make room for the host's next attempt",
                    size_text(budget->limit_bytes).text);
    return true;
}

bool memory_reserve(struct memory_account *account, size_t total_bytes, struct error *error) {
    struct memory_budget *budget = account->budget;
    if (!budget) {
        account->reserved_bytes = total_bytes;
        return true;
    }
    pthread_mutex_lock(&budget->lock);
    size_t more_bytes = less_or_zero(total_bytes, account->reserved_bytes);
    bool fits = (!more_bytes && account->is_logged_in) || check_room(account, more_bytes, error);
    budget->refused_logins += !fits;
    if (fits)
        set_reservation(account, total_bytes);
    if (more_bytes && is_logging_in(account))
        make_room_for_login(account, more_bytes);
    if (!more_bytes)
        memory_serve_requests(budget);
    pthread_mutex_unlock(&budget->lock);
    return fits;
}

bool memory_has_room(const struct memory_account *account, size_t more_bytes, struct error *error) {
    struct memory_budget *budget = account->budget;
    if (!budget)
        return true;
    pthread_mutex_lock(&budget->lock);
    bool fits = check_room(account, more_bytes, error);
    budget->refused_logins += !fits;
    pthread_mutex_unlock(&budget->lock);
    return fits;
}

size_t memory_account_bytes(const struct memory_account *account) {
    if (!account->budget)
        return account->reserved_bytes;
    pthread_mutex_lock(&account->budget->lock);
    size_t size_bytes = account->reserved_bytes + borrowed_by(account);
    pthread_mutex_unlock(&account->budget->lock);
    return size_bytes;
}
