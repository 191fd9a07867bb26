/* NLM under a simulated clock, with the test in the place of every client's lockd and statd. */
#include "base/net/socket.h"
#include "nfs/files/shard/offline.h"
#include "nfs/nlm/private.h"
#include "nfs/server.h"
#include "support/export_rig.h"
#include "support/rpc_rig.h"

#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define test(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
#define expect(call, status) assert_int_equal(call, status)

/* Turns the loop without moving its clock. */
#define await(condition)                                                       \
    for (uint64_t deadline_ns = monotonic_ns() + END_WAIT_NS; !(condition);) { \
        assert_true(monotonic_ns() < deadline_ns && "in time: " #condition);   \
        if (!loop_turn(loop, 0))                                               \
            usleep(100);                                                       \
    }

enum { GRACE_SECONDS = 90, STATE = 3, SENT_MAX = 4096 };

struct client {
    const char *address, *name;
    int fd;
    uint32_t state;       /* in its LOCKs */
    uint32_t statd_state; /* what its statd answers, or 0 if that cannot be reached */
    bool is_unreachable, is_silent;
};

struct ask {
    uint32_t svid;
    uint64_t offset_bytes, length_bytes;
    bool is_shared, blocks, is_reclaim;
};

struct sent_call {
    struct client *client; /* NULL for the server's own statd */
    uint32_t program, procedure, xid;
    bool is_taken;
    uint32_t length_bytes;
    uint8_t arguments[256];
};

static struct loop *loop;
static struct nfs_server *nfs;
static struct nlm_server *nlm;
static struct client one, two, three;
static struct client *const clients[] = {&one, &two, &three};
static struct nfs_handle file;
static struct xdr_reader results;
static struct sent_call sent[SENT_MAX];
static size_t sent_count, handled_count;
static bool has_statd;

static bool take_callout(void *context, const struct rpc_callout *callout) {
    struct sent_call *call = &sent[sent_count];
    assert_in_range(sent_count, 0, SENT_MAX - 1);
    *call = (struct sent_call){NULL, callout->callee->program, callout->procedure, callout->xid,
                               .length_bytes = callout->arguments.length_bytes};
    for (size_t index = 0; index < array_length(clients); index++)
        if (!strcmp(clients[index]->address, address_host_text(&callout->callee->address).text))
            call->client = clients[index];
    if (call->length_bytes)
        memcpy(call->arguments, callout->arguments.bytes, call->length_bytes);
    if (!call->client ? !has_statd
                      : call->client->is_unreachable ||
                            (call->program == NSM_PROGRAM && !call->client->statd_state))
        return false;
    sent_count++;
    return true;
}

static void answer(const struct sent_call *call, uint32_t status) {
    uint8_t bytes[8] = {0}; /* an empty cookie, or statd's success */
    put_be32(bytes + 4, status);
    rpc_dialer_answer(nlm_dialer(nlm), call->xid, (struct xdr_bytes){bytes, sizeof bytes});
}

/* Answers everything but a grant. It is a condition for `await`, and always true. */
static bool answer_routine_calls(void) {
    while (handled_count < sent_count) {
        const struct sent_call *call = &sent[handled_count++];
        if (call->client && call->client->is_silent)
            continue;
        if (call->program == NSM_PROGRAM || call->procedure == NLM_NULL)
            answer(call, call->client ? call->client->statd_state : 1);
    }
    return true;
}

static struct sent_call *find_sent(struct client *client, uint32_t program, uint32_t procedure) {
    answer_routine_calls();
    for (size_t index = 0; index < sent_count; index++)
        if (!sent[index].is_taken && sent[index].client == client &&
            sent[index].program == program && sent[index].procedure == procedure)
            return &sent[index];
    return NULL;
}

static struct sent_call *await_sent(struct client *client, uint32_t program, uint32_t procedure) {
    struct sent_call *call;
    await((call = find_sent(client, program, procedure)));
    call->is_taken = true;
    return call;
}

/* Gives the workers a moment after each timer. */
static void pass_time(uint64_t time_ns) {
    for (uint64_t end_ns = loop_now_ns(loop) + time_ns; loop_now_ns(loop) < end_ns;) {
        for (unsigned quiet_count = 0; quiet_count < 5; quiet_count++) {
            while (answer_routine_calls() && loop_turn(loop, 0))
                quiet_count = 0;
            usleep(200);
        }
        loop_turn(loop, end_ns - loop_now_ns(loop));
    }
}

static bool is_readable(int fd) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
}

static struct xdr_writer begin(const struct client *client, uint32_t procedure, struct ask ask) {
    struct xdr_writer call = rpc_rig_begin(NLM_PROGRAM, NLM_VERSION, procedure);
    uint32_t plain = procedure >= NLM_TEST_MSG && procedure <= NLM_UNLOCK_MSG
                         ? procedure - NLM_TEST_MSG + NLM_TEST
                         : procedure;
    xdr_put_string(&call, "cookie");
    if (plain != NLM_TEST && plain != NLM_UNLOCK)
        xdr_put_bool(&call, ask.blocks || plain == NLM_CANCEL);
    if (plain != NLM_UNLOCK)
        xdr_put_bool(&call, !ask.is_shared);
    xdr_put_string(&call, client->name);
    xdr_put_opaque(&call, file.bytes, file.length_bytes);
    xdr_put_string(&call, "owner");
    xdr_put32(&call, ask.svid);
    xdr_put64(&call, ask.offset_bytes);
    xdr_put64(&call, ask.length_bytes);
    if (plain == NLM_LOCK || plain == NLM_NM_LOCK)
        put_words(&call, ask.is_reclaim, ask.is_reclaim ? 0 : client->state);
    return call;
}

static enum rpc_status receive(int fd) {
    await(answer_routine_calls() && is_readable(fd));
    return rpc_rig_receive(fd, &results);
}

static uint32_t receive_status(int fd) {
    expect(receive(fd), RPC_SUCCESS);
    expect(xdr_compare(xdr_get_opaque(&results, 64), bytes_of("cookie")), 0);
    return xdr_get32(&results);
}

static uint32_t ask_for(const struct client *client, uint32_t procedure, struct ask ask) {
    struct xdr_writer call = begin(client, procedure, ask);
    rpc_rig_send(client->fd, &call);
    return receive_status(client->fd);
}

#define lock(client, ...) ask_for(&(client), NLM_LOCK, (struct ask){__VA_ARGS__})
#define unlock(client, ...) ask_for(&(client), NLM_UNLOCK, (struct ask){__VA_ARGS__})
#define cancel(client, ...) ask_for(&(client), NLM_CANCEL, (struct ask){__VA_ARGS__})
#define test_lock(client, ...) ask_for(&(client), NLM_TEST, (struct ask){__VA_ARGS__})

static enum rpc_status send_name(int fd, uint32_t procedure, const char *name, uint32_t state) {
    struct xdr_writer call = rpc_rig_begin(NLM_PROGRAM, NLM_VERSION, procedure);
    xdr_put_string(&call, name);
    put_words(&call, state, 0, 0, 0, 0);
    rpc_rig_send(fd, &call);
    return receive(fd);
}

static void statd_reports(const struct client *client, uint32_t state) {
    int fd = rpc_rig_connect("127.0.0.1");
    expect(send_name(fd, NLM_STATD_CALLBACK, client->address, state), RPC_SUCCESS);
    close(fd);
}

static void reconnect(struct client *client) {
    close(client->fd);
    client->fd = rpc_rig_connect(client->address);
}

static size_t lock_total(void) {
    return lock_count(nfs_server_locks(nfs), LOCK_NLM, 0).range_count;
}

static size_t record_count(void) {
    glob_t found;
    size_t count = glob("state/nlm/*", 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static void change_record(off_t offset_bytes, const char *text) {
    glob_t found;
    expect(glob("state/nlm/*", 0, NULL, &found), 0);
    int fd = open(found.gl_pathv[0], O_WRONLY);
    expect(pwrite(fd, text, strlen(text), offset_bytes), strlen(text));
    close(fd);
    globfree(&found);
}

static bool record_has_boot_id(const char *text) {
    glob_t found;
    char boot_id[36];
    expect(glob("state/nlm/*", 0, NULL, &found), 0);
    int fd = open(found.gl_pathv[0], O_RDONLY);
    expect(pread(fd, boot_id, sizeof boot_id, 12), sizeof boot_id);
    close(fd);
    globfree(&found);
    return strncmp(boot_id, text, strlen(text)) == 0;
}

static void apply_export(void) {
    struct error error;
    assert_true(nfs_server_set_exports(nfs, &export_rig.export, 1, &error));
}

static struct nfs_server *create_server(struct error *error) {
    return nfs_server_create(&(struct nfs_server_options){export_rig.options, GRACE_SECONDS, loop},
                             error);
}

static void start_server(void) {
    struct error error;
    assert_non_null(nfs = create_server(&error));
    apply_export();
    nlm = nfs_server_nlm(nfs);
    nlm_dialer(nlm)->replacement = take_callout;
    sent_count = handled_count = 0;
    rpc_rig_start(loop, nfs_server_service(nfs));
    for (size_t index = 0; index < array_length(clients); index++)
        clients[index]->fd = rpc_rig_connect(clients[index]->address);
}

static void stop_server(void) {
    for (size_t index = 0; index < array_length(clients); index++)
        close(clients[index]->fd);
    rpc_rig_stop();
    nfs_server_destroy(nfs);
}

static void restart(void) {
    stop_server();
    start_server();
    nlm_note_listed(nlm);
}

static int set_up(void **state) {
    struct file root, child;
    const char *rest;
    export_rig_start(false);
    write_local("export/file", "text");
    expect(file_admit_path(&root, &export_rig.caller, export_rig.path, &rest), 0);
    expect(file_lookup(&root, bytes_of("file"), &child), 0);
    file = child.handle;
    file_close(&root);
    file_close(&child);
    one = (struct client){"192.0.2.1", "one", .state = STATE, .statd_state = STATE};
    two = (struct client){"192.0.2.2", "two", .state = STATE, .statd_state = STATE};
    three = (struct client){"192.0.2.3", "three", .state = STATE, .statd_state = STATE};
    has_statd = true;
    loop = loop_create_simulated();
    start_server();
    return 0;
}

static int tear_down(void **state) {
    stop_server();
    loop_destroy(loop);
    export_rig_stop();
    return 0;
}

/* ---- Locks ---- */

static void a_test_describes_the_lock_in_the_way(void **state) {
    expect(lock(one, 77, 10, 5), NLM4_GRANTED);
    expect(lock(one, 77, 100, 0, .is_shared = true), NLM4_GRANTED);
    expect(lock(one, 78, 14, 1), NLM4_DENIED);
    expect(lock(two, 77, 15, 85), NLM4_GRANTED);
    expect(test_lock(two, 77, 0, 11), NLM4_DENIED);
    assert_true(xdr_get_bool(&results));
    expect(xdr_get32(&results), 77);
    xdr_get_opaque(&results, 64);
    expect(xdr_get64(&results), 10);
    expect(xdr_get64(&results), 5);
    expect(test_lock(two, 77, INT64_MAX, 1), NLM4_DENIED);
    assert_false(xdr_get_bool(&results));
    xdr_take(&results, 16);
    expect(xdr_get64(&results), 0);
    assert_false(results.failed);
    expect(unlock(one, 77), NLM4_GRANTED);
    expect(test_lock(two, 77), NLM4_GRANTED);
}

static void bad_calls_get_their_errors(void **state) {
    expect(lock(one, 1, INT64_MAX, 2), NLM4_FBIG);
    expect(lock(one, 1, UINT64_MAX, 0), NLM4_FBIG);
    struct xdr_writer call = begin(&one, NLM_LOCK, (struct ask){1});
    call.next -= 4;
    rpc_rig_send(one.fd, &call);
    expect(receive(one.fd), RPC_GARBAGE_ARGUMENTS);
    expect(send_name(one.fd, NLM_GRANTED, "", 0), RPC_PROCEDURE_UNAVAILABLE);
    file.bytes[file.length_bytes - 1] ^= 1;
    expect(lock(one, 1), NLM4_STALE_FH);
    file.length_bytes = 0;
    expect(lock(one, 1), NLM4_STALE_FH);
    expect(lock_total(), 0);
}

static void a_lock_needs_the_export_and_the_right(void **state) {
    export_rig.client.read_only = true;
    apply_export();
    expect(lock(one, 1), NLM4_FAILED);
    expect(test_lock(one, 1), NLM4_GRANTED);
    expect(lock(one, 1, .is_shared = true), NLM4_GRANTED);
    export_rig.client.is_anyone = false;
    assert_true(network_parse(&export_rig.client.from, one.address));
    apply_export();
    expect(lock(two, 1, .is_shared = true), NLM4_FAILED);
    expect(nlm->host_count, 1);
    if (geteuid() != 0)
        return;
    export_rig.client.root_squash = true;
    apply_export();
    expect(chmod("export/file", 0600), 0);
    expect(lock(one, 2, .is_shared = true), NLM4_FAILED);
    expect(test_lock(one, 2), NLM4_FAILED);
    expect(unlock(one, 1), NLM4_GRANTED);
    expect(lock_total(), 0);
}

static void an_offline_export_makes_clients_wait(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    restart();
    file_layer_rpc_export(nfs_server_files(nfs), 0)->is_paused = true;
    expect(unlock(two, 1), NLM4_DENIED_GRACE_PERIOD);
    struct xdr_writer call = begin(&one, NLM_LOCK, (struct ask){1, .is_reclaim = true});
    rpc_rig_send(one.fd, &call);
    await(is_readable(one.fd));
    rpc_rig_expect_hang_up(dup(one.fd));
    file_layer_rpc_export(nfs_server_files(nfs), 0)->is_paused = false;
    reconnect(&one);
    expect(lock(one, 1, .is_reclaim = true), NLM4_GRANTED);
}

static void a_host_cannot_release_locks_by_another_name(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    two.name = one.name;
    two.state = 99;
    expect(unlock(two, 1), NLM4_GRANTED);
    expect(lock(two, 1), NLM4_DENIED);
    expect(send_name(two.fd, NLM_FREE_ALL, one.name, 0), RPC_SUCCESS);
    expect(send_name(two.fd, NLM_STATD_CALLBACK, one.address, 99), RPC_BAD_CREDENTIAL);
    statd_reports(&one, 99); /* as it does when anyone sends it that name */
    expect(test_lock(one, 2), NLM4_DENIED);
    expect(send_name(one.fd, NLM_FREE_ALL, one.name, 0), RPC_SUCCESS);
    expect(lock(two, 1), NLM4_GRANTED);
}

static void an_unmonitored_lock_leaves_no_record(void **state) {
    expect(ask_for(&one, NLM_NM_LOCK, (struct ask){1}), NLM4_GRANTED);
    expect(ask_for(&two, NLM_NM_LOCK, (struct ask){1, .blocks = true}), NLM4_DENIED);
    pass_time(SECOND_NS);
    expect(sent_count + record_count(), 0);
}

static uint32_t share(struct client *client, uint32_t procedure, uint32_t deny, uint32_t access) {
    struct xdr_writer call = rpc_rig_begin(NLM_PROGRAM, NLM_VERSION, procedure);
    xdr_put_string(&call, "cookie");
    xdr_put_string(&call, client->name);
    xdr_put_opaque(&call, file.bytes, file.length_bytes);
    put_words(&call, 0, deny, access, false);
    rpc_rig_send(client->fd, &call);
    return receive_status(client->fd);
}

static void shares_conflict_until_they_are_given_up(void **state) {
    expect(share(&one, NLM_SHARE, NLM_SHARE_WRITE, NLM_SHARE_READ), NLM4_GRANTED);
    expect(share(&two, NLM_SHARE, 0, NLM_SHARE_WRITE), NLM4_DENIED);
    expect(share(&two, NLM_SHARE, NLM_SHARE_READ, NLM_SHARE_READ), NLM4_DENIED);
    expect(share(&two, NLM_SHARE, 0, NLM_SHARE_READ), NLM4_GRANTED);
    expect(share(&one, NLM_UNSHARE, 0, 0), NLM4_GRANTED);
    expect(share(&two, NLM_SHARE, NLM_SHARE_BOTH, NLM_SHARE_BOTH), NLM4_GRANTED);
    expect(send_name(two.fd, NLM_FREE_ALL, two.name, 0), RPC_SUCCESS);
    expect(share(&one, NLM_SHARE, 0, NLM_SHARE_BOTH), NLM4_GRANTED);
}

static void one_address_has_a_limited_number_of_names(void **state) {
    char name[16];
    one.name = name;
    for (unsigned index = 0; index <= NLM_ADDRESS_HOSTS_MAX; index++) {
        snprintf(name, sizeof name, "%u", index);
        expect(test_lock(one, 1),
               index < NLM_ADDRESS_HOSTS_MAX ? NLM4_GRANTED : NLM4_DENIED_NOLOCKS);
    }
    expect(lock(two, 1), NLM4_GRANTED);
}

/* ---- Resent and reordered calls ---- */

static uint32_t resend(uint32_t xid, uint32_t procedure) {
    uint32_t latest_xid = rpc_rig.xid;
    rpc_rig.xid = xid - 1;
    uint32_t status = ask_for(&one, procedure, (struct ask){1});
    rpc_rig.xid = latest_xid;
    return status;
}

static void a_resent_call_undoes_no_later_one(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    uint32_t lock_xid = rpc_rig.xid;
    expect(unlock(one, 1), NLM4_GRANTED);
    expect(resend(lock_xid, NLM_LOCK), NLM4_GRANTED);
    expect(lock_total(), 0);
    expect(lock(one, 1), NLM4_GRANTED);
    expect(resend(lock_xid + 1, NLM_UNLOCK), NLM4_GRANTED);
    expect(lock_total(), 1);
}

static void a_call_from_an_old_connection_does_not_overtake(void **state) {
    int old_fd = one.fd;
    one.fd = rpc_rig_connect(one.address);
    expect(cancel(one, 1), NLM4_GRANTED);
    struct xdr_writer call = begin(&one, NLM_LOCK, (struct ask){1, .blocks = true});
    rpc_rig_send(old_fd, &call);
    await(is_readable(old_fd));
    rpc_rig_expect_hang_up(old_fd);
    expect(lock_total(), 0);
}

static void a_cancel_of_a_granted_lock_is_too_late(void **state) {
    expect(lock(one, 1, .blocks = true), NLM4_GRANTED);
    expect(cancel(one, 1), NLM4_DENIED);
    expect(lock_total(), 1);
}

/* ---- Blocking locks ---- */

/* Leaves `two` with a grant of the whole file that it has not answered. */
static struct sent_call *grant_to_two(void) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    expect(lock(two, 5, .blocks = true), NLM4_BLOCKED);
    expect(unlock(one, 1), NLM4_GRANTED);
    return await_sent(&two, NLM_PROGRAM, NLM_GRANTED);
}

static void a_blocked_lock_is_granted_by_a_call(void **state) {
    struct sent_call *grant = grant_to_two();
    struct xdr_reader arguments = xdr_reader(grant->arguments, grant->length_bytes);
    xdr_get_opaque(&arguments, 64);
    assert_true(xdr_get_bool(&arguments));
    xdr_get_opaque(&arguments, 64);
    assert_memory_equal(xdr_get_opaque(&arguments, 64).bytes, file.bytes, file.length_bytes);
    expect(xdr_compare(xdr_get_opaque(&arguments, 64), bytes_of("owner")), 0);
    expect(xdr_get32(&arguments), 5);
    answer(grant, NLM4_GRANTED);
    pass_time(20 * SECOND_NS);
    assert_null(find_sent(&two, NLM_PROGRAM, NLM_GRANTED));
    expect(lock(one, 1), NLM4_DENIED);
}

static void a_refused_grant_leaves_what_the_owner_had(void **state) {
    expect(lock(two, 5, 10, 10, .is_shared = true), NLM4_GRANTED);
    expect(lock(two, 5, 30, 10), NLM4_GRANTED);
    answer(grant_to_two(), NLM4_DENIED);
    expect(cancel(two, 5), NLM4_GRANTED);
    expect(lock(one, 1, 0, 10), NLM4_GRANTED);
    expect(lock(one, 1, 20, 10), NLM4_GRANTED);
    expect(lock(one, 1, 40, 0), NLM4_GRANTED);
    expect(lock(one, 1, 10, 10), NLM4_DENIED);
    expect(lock(one, 1, 10, 10, .is_shared = true), NLM4_GRANTED);
    expect(lock(one, 1, 39, 1, .is_shared = true), NLM4_DENIED);
}

static void a_wait_that_would_lower_a_write_lock_is_granted_only_when_asked_again(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    expect(lock(two, 5, 1, 1), NLM4_GRANTED);
    expect(lock(two, 5, 0, 2, .is_shared = true, .blocks = true), NLM4_BLOCKED);
    expect(unlock(one, 1), NLM4_GRANTED);
    pass_time(SECOND_NS);
    expect(lock(one, 1, 1, 1, .is_shared = true), NLM4_DENIED);
    expect(lock(two, 5, 0, 2, .is_shared = true, .blocks = true), NLM4_GRANTED);
}

static void a_cancel_that_crosses_a_grant_waits_for_its_answer(void **state) {
    for (uint32_t status = NLM4_GRANTED; status <= NLM4_DENIED; status++) {
        struct sent_call *grant = grant_to_two();
        struct xdr_writer call = begin(&two, NLM_CANCEL, (struct ask){5});
        rpc_rig_send(two.fd, &call);
        pass_time(SECOND_NS);
        assert_false(is_readable(two.fd));
        answer(grant, status);
        expect(receive_status(two.fd), status == NLM4_GRANTED ? NLM4_DENIED : NLM4_GRANTED);
        expect(lock_total(), status == NLM4_GRANTED);
        expect(unlock(two, 5), NLM4_GRANTED);
    }
}

static void a_grant_that_may_have_arrived_stays_until_it_is_cancelled(void **state) {
    grant_to_two();
    pass_time(14 * SECOND_NS);
    answer(await_sent(&two, NLM_PROGRAM, NLM_GRANTED), NLM4_DENIED);
    pass_time(SECOND_NS);
    expect(lock(one, 1), NLM4_DENIED);
    expect(cancel(two, 5), NLM4_GRANTED);
    expect(lock(one, 1), NLM4_GRANTED);
}

static void a_cancelled_wait_is_not_granted(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    expect(lock(two, 5, .blocks = true), NLM4_BLOCKED);
    expect(lock(two, 5, .blocks = true), NLM4_BLOCKED);
    expect(cancel(two, 5), NLM4_GRANTED);
    expect(unlock(one, 1), NLM4_GRANTED);
    pass_time(20 * SECOND_NS);
    assert_null(find_sent(&two, NLM_PROGRAM, NLM_NULL));
    expect(lock_total(), 0);
}

static void a_dead_waiter_delays_nobody(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    expect(lock(two, 5, .blocks = true), NLM4_BLOCKED);
    expect(lock(three, 5, .blocks = true), NLM4_BLOCKED);
    two.is_silent = true;
    expect(unlock(one, 1), NLM4_GRANTED);
    await_sent(&two, NLM_PROGRAM, NLM_NULL);
    pass_time(200 * MILLISECOND_NS);
    answer(await_sent(&three, NLM_PROGRAM, NLM_GRANTED), NLM4_GRANTED);
    expect(unlock(three, 5), NLM4_GRANTED);
    two.is_silent = false;
    pass_time(14 * SECOND_NS);
    answer(await_sent(&two, NLM_PROGRAM, NLM_GRANTED), NLM4_GRANTED);
}

static void a_client_that_cannot_be_called_gets_its_lock_by_asking(void **state) {
    two.is_unreachable = true;
    expect(lock(one, 1), NLM4_GRANTED);
    expect(lock(two, 5, .blocks = true), NLM4_BLOCKED);
    expect(unlock(one, 1), NLM4_GRANTED);
    pass_time(30 * SECOND_NS);
    expect(lock_total(), 0);
    expect(lock(two, 5, .blocks = true), NLM4_GRANTED);
}

static uint32_t ask_by_message(struct client *client, uint32_t procedure, struct ask ask) {
    struct xdr_writer call = begin(client, procedure, ask);
    rpc_rig_send(client->fd, &call);
    expect(receive(client->fd), RPC_SUCCESS);
    expect(xdr_unread_bytes(&results), 0);
    struct sent_call *result =
        await_sent(client, NLM_PROGRAM, procedure + NLM_TEST_RES - NLM_TEST_MSG);
    results = xdr_reader(result->arguments, result->length_bytes);
    expect(xdr_compare(xdr_get_opaque(&results, 64), bytes_of("cookie")), 0);
    return xdr_get32(&results);
}

static void send_grant_result(int fd, const struct sent_call *grant, uint32_t status) {
    struct xdr_writer call = rpc_rig_begin(NLM_PROGRAM, NLM_VERSION, NLM_GRANTED_RES);
    xdr_put_opaque(&call, grant->arguments + 4, get_be32(grant->arguments));
    xdr_put32(&call, status);
    rpc_rig_send(fd, &call);
    expect(receive(fd), RPC_SUCCESS);
}

static void messages_get_their_results_in_calls(void **state) {
    for (uint32_t status = NLM4_GRANTED; status <= NLM4_DENIED; status++) {
        expect(ask_by_message(&one, NLM_LOCK_MSG, (struct ask){1}), NLM4_GRANTED);
        expect(ask_by_message(&two, NLM_TEST_MSG, (struct ask){1}), NLM4_DENIED);
        expect(ask_by_message(&two, NLM_LOCK_MSG, (struct ask){1, .blocks = true}), NLM4_BLOCKED);
        expect(ask_by_message(&one, NLM_UNLOCK_MSG, (struct ask){1}), NLM4_GRANTED);
        struct sent_call *grant = await_sent(&two, NLM_PROGRAM, NLM_GRANTED_MSG);
        send_grant_result(one.fd, grant, NLM4_DENIED); /* which is not its to answer */
        send_grant_result(two.fd, grant, status);
        expect(test_lock(two, 2), status == NLM4_GRANTED ? NLM4_DENIED : NLM4_GRANTED);
        expect(ask_by_message(&two, NLM_UNLOCK_MSG, (struct ask){1}), NLM4_GRANTED);
    }
    file.length_bytes = 0;
    expect(ask_by_message(&one, NLM_CANCEL_MSG, (struct ask){1}), NLM4_STALE_FH);
}

/* ---- A client's reboot ---- */

static void a_rebooted_client_loses_its_locks(void **state) {
    for (unsigned is_reachable = 0; is_reachable < 2; is_reachable++) {
        expect(lock(one, 1), NLM4_GRANTED);
        expect(lock(two, 5, .blocks = true), NLM4_BLOCKED);
        one.state += 2;
        one.statd_state = is_reachable ? one.state : 0;
        statd_reports(&one, one.state);
        answer(await_sent(&two, NLM_PROGRAM, NLM_GRANTED), NLM4_GRANTED);
        expect(unlock(two, 5), NLM4_GRANTED);
    }
}

static void a_new_state_number_releases_only_the_old_locks(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    one.state = one.statd_state = STATE + 2;
    reconnect(&one);
    expect(lock(one, 2, 0, 1), NLM4_GRANTED);
    statd_reports(&one, one.state);
    expect(test_lock(one, 3), NLM4_DENIED);
    expect(lock_total(), 1);
}

static void a_lock_that_was_sent_before_a_reboot_is_not_taken_after_it(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    one.statd_state = STATE + 2;
    statd_reports(&one, one.statd_state);
    await(answer_routine_calls() && lock_total() == 0);
    struct xdr_writer call = begin(&one, NLM_LOCK, (struct ask){2});
    rpc_rig_send(one.fd, &call);
    await(answer_routine_calls() && is_readable(one.fd));
    expect(lock_total(), 0);
}

static void a_new_state_number_of_a_live_client_releases_nothing(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    one.state += 4;
    reconnect(&one);
    expect(lock(one, 2), NLM4_DENIED);
}

static void a_late_statd_is_asked_again(void **state) {
    has_statd = false;
    expect(lock(one, 1), NLM4_GRANTED);
    pass_time(100 * SECOND_NS);
    has_statd = true;
    pass_time(100 * SECOND_NS);
    assert_null(find_sent(NULL, NSM_PROGRAM, NSM_MON));
    nlm_note_listed(nlm);
    pass_time(SECOND_NS);
    await_sent(NULL, NSM_PROGRAM, NSM_MON);
}

static void an_idle_host_is_forgotten_and_nothing_wakes(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    expect(lock(two, 1, 1, 1), NLM4_GRANTED);
    expect(unlock(one, 1), NLM4_GRANTED);
    pass_time(NLM_IDLE_HOST_NS + RPC_IDLE_NS);
    await_sent(NULL, NSM_PROGRAM, NSM_UNMON);
    await(record_count() == 1);
    expect(nlm->host_count, 1);
    uint64_t now_ns = loop_now_ns(loop);
    while (loop_turn(loop, LOOP_FOREVER))
        expect(loop_now_ns(loop), now_ns);
}

/* ---- The server's restart ---- */

static void end_grace_within(uint64_t time_ns) {
    pass_time(time_ns);
    await(!nlm->is_in_grace);
}

static void there_is_no_grace_period_if_nobody_held_a_lock(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    expect(unlock(one, 1), NLM4_GRANTED);
    restart();
    expect(record_count(), 0);
    expect(lock(two, 1), NLM4_GRANTED);
}

static void a_waiter_is_told_of_a_restart_but_not_awaited(void **state) {
    expect(ask_for(&one, NLM_NM_LOCK, (struct ask){1}), NLM4_GRANTED);
    expect(lock(two, 1, .blocks = true), NLM4_BLOCKED);
    restart();
    expect(test_lock(three, 1), NLM4_GRANTED);
    pass_time(SECOND_NS);
    await_sent(&two, NSM_PROGRAM, NSM_NOTIFY);
    pass_time(NLM_IDLE_HOST_NS + SECOND_NS);
    await(record_count() == 0);
}

static void the_grace_period_ends_with_the_last_reclaim(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    expect(lock(one, 1, 5, 1), NLM4_GRANTED);
    stop_server();
    start_server();
    pass_time(SECOND_NS);
    expect(sent_count, 0); /* until rpcbind lists the server */
    nlm_note_listed(nlm);
    pass_time(SECOND_NS);
    await_sent(&one, NSM_PROGRAM, NSM_NOTIFY);
    expect(lock(two, 1, .is_reclaim = true), NLM4_DENIED);
    expect(lock(one, 1, 0, 1, .is_reclaim = true), NLM4_GRANTED);
    restart();
    expect(lock(one, 1, 0, 1, .is_reclaim = true), NLM4_GRANTED);
    pass_time(20 * SECOND_NS);
    expect(lock(two, 1, 5, 1), NLM4_DENIED_GRACE_PERIOD);
    expect(lock(one, 1, 5, 1, .is_reclaim = true), NLM4_GRANTED);
    end_grace_within(2 * SECOND_NS);
    expect(lock(two, 1, 5, 1), NLM4_DENIED);
    expect(lock(one, 1, 5, 1, .is_reclaim = true), NLM4_GRANTED);
    expect(lock(one, 2, 9, 1, .is_reclaim = true), NLM4_DENIED);
}

static void after_a_boot_the_whole_grace_period_passes(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    stop_server();
    change_record(12, "another boot");
    start_server();
    nlm_note_listed(nlm);
    expect(lock(one, 1, 0, 1, .is_reclaim = true), NLM4_GRANTED);
    expect(test_lock(two, 1), NLM4_DENIED_GRACE_PERIOD);
    pass_time((GRACE_SECONDS - 1) * SECOND_NS);
    expect(test_lock(two, 1), NLM4_DENIED_GRACE_PERIOD);
    end_grace_within(2 * SECOND_NS);
    expect(test_lock(two, 1), NLM4_DENIED);
}

static void a_record_is_final_only_while_the_server_is_stopped(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    stop_server();
    assert_true(record_has_boot_id("final"));
    start_server();
    assert_false(record_has_boot_id("final"));
}

static void another_machines_record_is_taken_over_and_stays_in_doubt(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    stop_server();
    change_record(12, "another boot");
    start_server();
    assert_false(record_has_boot_id("another boot"));
    restart();
    expect(lock(one, 1, 0, 1, .is_reclaim = true), NLM4_GRANTED);
    pass_time(20 * SECOND_NS);
    expect(test_lock(two, 1), NLM4_DENIED_GRACE_PERIOD);
}

static void a_client_that_missed_one_grace_period_reclaims_in_no_other(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    one.is_unreachable = true;
    restart();
    end_grace_within((GRACE_SECONDS + 1) * SECOND_NS);
    reconnect(&two);
    expect(lock(two, 1, 0, 1), NLM4_GRANTED);
    restart();
    expect(lock(one, 1, .is_reclaim = true), NLM4_DENIED);
}

static void a_client_that_reboots_ends_the_grace_period(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    one.statd_state += 2;
    restart();
    statd_reports(&one, one.statd_state);
    end_grace_within(2 * SECOND_NS);
    expect(lock(two, 1), NLM4_GRANTED);
}

static void a_new_lock_does_not_let_its_owner_reclaim_a_lost_one(void **state) {
    expect(lock(one, 1, 0, 2, .is_shared = true), NLM4_GRANTED);
    expect(lock(one, 1, 0, 2, .is_shared = true, .is_reclaim = true), NLM4_GRANTED);
    expect(lock(one, 1, 0, 3, .is_shared = true, .is_reclaim = true), NLM4_DENIED);
    expect(lock(one, 1, 0, 2, .is_reclaim = true), NLM4_DENIED);
    expect(lock(one, 1, 5, 1, .is_reclaim = true), NLM4_DENIED);
}

static void a_late_copy_of_a_denied_lock_takes_nothing(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    int old_fd = two.fd;
    two.fd = rpc_rig_connect(two.address);
    expect(lock(two, 5), NLM4_DENIED);
    uint32_t xid = rpc_rig.xid;
    expect(unlock(one, 1), NLM4_GRANTED);
    rpc_rig.xid = xid - 1;
    struct xdr_writer call = begin(&two, NLM_LOCK, (struct ask){5});
    rpc_rig_send(old_fd, &call);
    expect(receive_status(old_fd), NLM4_DENIED);
    expect(lock_total(), 0);
    close(old_fd);
}

static void the_grace_period_goes_on_for_a_range_that_a_lost_unlock_has_split(void **state) {
    expect(lock(one, 1, 0, 10), NLM4_GRANTED);
    restart();
    expect(lock(one, 1, 0, 4, .is_reclaim = true), NLM4_GRANTED);
    pass_time(20 * SECOND_NS);
    expect(lock(one, 1, 5, 5, .is_reclaim = true), NLM4_GRANTED);
}

static void a_lock_that_cannot_be_recorded_is_refused(void **state) {
    write_local("state/nlm", "not a directory");
    expect(lock(one, 1), NLM4_DENIED_NOLOCKS);
    expect(lock_total(), 0);
    expect(unlink("state/nlm"), 0);
    expect(lock(one, 1), NLM4_GRANTED);
}

static void a_record_from_a_later_release_stops_the_start(void **state) {
    struct error error;
    expect(lock(one, 1), NLM4_GRANTED);
    stop_server();
    change_record(3, "\2");
    assert_null(create_server(&error));
    assert_non_null(strstr(error.message, "from a later release"));
    change_record(3, "\1");
    start_server();
}

static void a_statd_that_is_one_reboot_behind_is_not_believed(void **state) {
    expect(lock(one, 1, 0, 1), NLM4_GRANTED);
    expect(lock(two, 1, 1, 1), NLM4_GRANTED);
    statd_reports(&one, STATE + 2);
    statd_reports(&two, STATE + 2);
    await_sent(&one, NSM_PROGRAM, NSM_NOTIFY);
    await_sent(&two, NSM_PROGRAM, NSM_NOTIFY);
    expect(lock(two, 1, 1, 1, .is_reclaim = true), NLM4_GRANTED);
    pass_time(11 * SECOND_NS);
    expect(lock(three, 1, 0, 1), NLM4_GRANTED);
    expect(lock(three, 1, 1, 1), NLM4_DENIED);
}

static void endless_reclaims_do_not_prolong_the_grace_period(void **state) {
    expect(lock(one, 1), NLM4_GRANTED);
    restart();
    for (unsigned count = 0; count <= GRACE_SECONDS * 10 / 9 + 1; count++) {
        expect(lock(one, 1, .is_reclaim = true), NLM4_GRANTED);
        pass_time(900 * MILLISECOND_NS);
    }
    await(!nlm->is_in_grace);
}

static void a_removed_export_leaves_no_host_behind(void **state) {
    struct error error;
    expect(lock(one, 1), NLM4_GRANTED);
    expect(lock(two, 1, .blocks = true), NLM4_BLOCKED);
    pass_time(2 * NLM_IDLE_HOST_NS);
    assert_true(nfs_server_set_exports(nfs, &export_rig.export, 0, &error));
    pass_time(2 * NLM_IDLE_HOST_NS);
    await(record_count() == 0);
}

static void a_datagram_cannot_unlock_for_a_host_that_uses_tcp(void **state) {
    struct address address;
    int fd = socket(AF_INET, SOCK_DGRAM, 0), spare = socket(AF_INET, SOCK_DGRAM, 0);
    assert_true(address_parse(&address, "127.0.0.1", 0));
    expect(bind(spare, &address.any, address_bytes(&address)), 0);
    assert_true(socket_local_address(spare, &address));
    close(spare);
    nlm_listen_on_udp(nlm, &address, 1);
    one.address = "127.0.0.1";
    reconnect(&one);
    expect(lock(one, 1), NLM4_GRANTED);
    expect(connect(fd, &address.any, address_bytes(&address)), 0);
    struct xdr_writer call = begin(&one, NLM_UNLOCK, (struct ask){1});
    assert_true(send(fd, call.start, xdr_written_bytes(&call), 0) > 0);
    call = begin(&one, NLM_TEST, (struct ask){1});
    assert_true(send(fd, call.start, xdr_written_bytes(&call), 0) > 0);
    await(is_readable(fd));
    close(fd);
    expect(lock_total(), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        test(a_test_describes_the_lock_in_the_way),
        test(bad_calls_get_their_errors),
        test(a_lock_needs_the_export_and_the_right),
        test(an_offline_export_makes_clients_wait),
        test(a_host_cannot_release_locks_by_another_name),
        test(an_unmonitored_lock_leaves_no_record),
        test(shares_conflict_until_they_are_given_up),
        test(one_address_has_a_limited_number_of_names),
        test(a_resent_call_undoes_no_later_one),
        test(a_call_from_an_old_connection_does_not_overtake),
        test(a_cancel_of_a_granted_lock_is_too_late),
        test(a_blocked_lock_is_granted_by_a_call),
        test(a_refused_grant_leaves_what_the_owner_had),
        test(a_wait_that_would_lower_a_write_lock_is_granted_only_when_asked_again),
        test(a_cancel_that_crosses_a_grant_waits_for_its_answer),
        test(a_grant_that_may_have_arrived_stays_until_it_is_cancelled),
        test(a_cancelled_wait_is_not_granted),
        test(a_dead_waiter_delays_nobody),
        test(a_client_that_cannot_be_called_gets_its_lock_by_asking),
        test(messages_get_their_results_in_calls),
        test(a_rebooted_client_loses_its_locks),
        test(a_new_state_number_releases_only_the_old_locks),
        test(a_lock_that_was_sent_before_a_reboot_is_not_taken_after_it),
        test(a_new_state_number_of_a_live_client_releases_nothing),
        test(a_late_statd_is_asked_again),
        test(an_idle_host_is_forgotten_and_nothing_wakes),
        test(there_is_no_grace_period_if_nobody_held_a_lock),
        test(a_waiter_is_told_of_a_restart_but_not_awaited),
        test(the_grace_period_ends_with_the_last_reclaim),
        test(after_a_boot_the_whole_grace_period_passes),
        test(a_record_is_final_only_while_the_server_is_stopped),
        test(another_machines_record_is_taken_over_and_stays_in_doubt),
        test(a_client_that_missed_one_grace_period_reclaims_in_no_other),
        test(a_client_that_reboots_ends_the_grace_period),
        test(a_new_lock_does_not_let_its_owner_reclaim_a_lost_one),
        test(a_late_copy_of_a_denied_lock_takes_nothing),
        test(the_grace_period_goes_on_for_a_range_that_a_lost_unlock_has_split),
        test(a_lock_that_cannot_be_recorded_is_refused),
        test(a_record_from_a_later_release_stops_the_start),
        test(a_statd_that_is_one_reboot_behind_is_not_believed),
        test(endless_reclaims_do_not_prolong_the_grace_period),
        test(a_removed_export_leaves_no_host_behind),
        test(a_datagram_cannot_unlock_for_a_host_that_uses_tcp),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
