/* The host table, under a protocol that only records what it is told. Each connection has a loop of
 * its own, so a test decides when each message arrives. */
#include "block/host.h"

#include "base/text.h"
#include "support/test.h"

#include <string.h>

enum { PROTOCOL = 8, CONNECTIONS_MAX = 8 };

struct recorded_connection {
    struct host_connection host;
    struct peer peer;
    const char *close_reason, *account_refusal;
    unsigned close_count, resume_count, left_count;
};

/* Two targets, each with one portal and one rule for anyone. */
struct test_catalog {
    struct catalog catalog;
    struct catalog_target targets[2];
    struct catalog_portal portal;
    struct host_rule rule;
};

static struct test_catalog old_catalog, new_catalog;
static struct host_table table;
static struct recorded_connection connections[CONNECTIONS_MAX];
static size_t connection_count;

static struct recorded_connection *record_of(struct host_connection *host) {
    return container_of(host, struct recorded_connection, host);
}

static void record_close(struct peer *peer, const char *reason) {
    struct recorded_connection *connection = container_of(peer, struct recorded_connection, peer);
    connection->close_count++;
    connection->close_reason = reason;
}

static void record_resume(struct host_connection *host) {
    record_of(host)->resume_count++;
}

static void record_left(struct host_connection *host) {
    record_of(host)->left_count++;
}

static bool has_same_tag(const struct host_access *current, const struct host_access *next) {
    return current->portal->tag == next->portal->tag;
}

static const char *recheck_account(struct host_connection *host, const struct host_rule *rule) {
    assert_ptr_equal(rule, &new_catalog.rule);
    return record_of(host)->account_refusal;
}

static void build_catalog(struct test_catalog *own) {
    static const char *anyone[] = {"*"};
    *own = (struct test_catalog){
        .catalog = {.targets = own->targets, .target_count = 2},
        .portal = {.protocols = PROTOCOL, .tag = 1, .relative_port = 1},
        .rule = {.names = anyone, .name_count = 1},
    };
    for (unsigned i = 0; i < 2; i++)
        own->targets[i] = (struct catalog_target){.name = i ? "second" : "first",
                                                  .guid = i + 1,
                                                  .portals = &own->portal,
                                                  .portal_count = 1,
                                                  .rules = &own->rule,
                                                  .rule_count = 1};
    address_parse(&own->portal.address, "127.0.0.1", 1000);
}

static int set_up(void **state) {
    build_catalog(&old_catalog);
    build_catalog(&new_catalog);
    host_table_init(&table, &old_catalog.catalog);
    return 0;
}

static void deliver_messages(void) {
    for (size_t i = 0; i < connection_count; i++)
        while (loop_turn(connections[i].host.loop, 0))
            continue;
}

static int tear_down(void **state) {
    deliver_messages();
    for (size_t i = 0; i < connection_count; i++)
        if (!connections[i].left_count)
            host_leave(&connections[i].host);
    deliver_messages();
    for (; connection_count; connection_count--) {
        assert_int_equal(connections[connection_count - 1].left_count, 1);
        loop_destroy(connections[connection_count - 1].host.loop);
    }
    assert_true(list_is_empty(&table.hosts));
    host_table_destroy(&table);
    return 0;
}

/* A connection to the first target that has been admitted and has not joined. */
static struct recorded_connection *admitted(const char *name) {
    static const struct host_operations operations = {record_resume, record_left, has_same_tag,
                                                      recheck_account};
    struct recorded_connection *connection = &connections[connection_count++];
    *connection = (struct recorded_connection){
        .host = {.operations = &operations,
                 .table = &table,
                 .loop = loop_create_simulated(),
                 .peer = &connection->peer,
                 .protocol = PROTOCOL,
                 .local = old_catalog.portal.address,
                 .remote = old_catalog.portal.address,
                 .access = {&old_catalog.targets[0], &old_catalog.portal}},
        .peer.close = record_close,
    };
    text_copy(connection->host.name, sizeof connection->host.name, name);
    assert_null(host_admit(&connection->host));
    return connection;
}

static struct recorded_connection *replace(struct recorded_connection *connection,
                                           enum host_join_status status, unsigned other_count) {
    unsigned count;
    assert_int_equal(host_replace_nexus(&connection->host, &count), status);
    assert_int_equal(count, other_count);
    return connection;
}

static struct recorded_connection *add(struct recorded_connection *connection,
                                       enum host_join_status status, unsigned other_count) {
    unsigned count;
    assert_int_equal(host_join_nexus(&connection->host, 2, &count), status);
    assert_int_equal(count, other_count);
    return connection;
}

static void leave(struct recorded_connection *connection) {
    host_leave(&connection->host);
    deliver_messages();
}

static void a_replacement_waits_until_every_older_connection_has_left(void **state) {
    struct recorded_connection *first = replace(admitted("a"), HOST_JOINED, 0);
    struct recorded_connection *second = add(admitted("a"), HOST_JOINED, 1);
    struct recorded_connection *newest = replace(admitted("A"), HOST_MUST_WAIT, 2);
    deliver_messages();
    assert_string_equal(first->close_reason, "a new login replaced it");
    assert_int_equal(second->close_count, 1);
    leave(first);
    assert_int_equal(newest->resume_count, 0);
    leave(second);
    assert_int_equal(newest->resume_count, 1);
    assert_int_equal(newest->close_count, 0);
}

static void a_replacement_that_gives_up_does_not_release_the_next(void **state) {
    struct recorded_connection *writing = replace(admitted("a"), HOST_JOINED, 0);
    struct recorded_connection *impatient = replace(admitted("a"), HOST_MUST_WAIT, 1);
    struct recorded_connection *replaced = replace(admitted("a"), HOST_MUST_WAIT, 1);
    struct recorded_connection *newest = replace(admitted("a"), HOST_MUST_WAIT, 1);
    deliver_messages();
    leave(impatient);
    assert_int_equal(impatient->left_count, 1);
    assert_int_equal(newest->resume_count + replaced->resume_count, 0);
    assert_int_equal(writing->close_count, 1);
    leave(writing);
    assert_int_equal(newest->resume_count + replaced->resume_count, 0);
    leave(replaced);
    assert_int_equal(newest->resume_count, 1);
}

static void an_added_connection_waits_too_and_only_live_ones_fill_a_nexus(void **state) {
    struct recorded_connection *old = replace(admitted("a"), HOST_JOINED, 0);
    struct recorded_connection *first = replace(admitted("a"), HOST_MUST_WAIT, 1);
    struct recorded_connection *second = add(admitted("a"), HOST_MUST_WAIT, 1);
    struct recorded_connection *refused = add(admitted("a"), HOST_NEXUS_IS_FULL, 2);
    leave(old);
    assert_int_equal(first->resume_count, 1);
    assert_int_equal(second->resume_count, 1);
    assert_int_equal(refused->resume_count, 0);
}

static void another_host_port_or_target_is_another_nexus(void **state) {
    struct recorded_connection *first = replace(admitted("a"), HOST_JOINED, 0);
    struct recorded_connection *others[] = {admitted("a"), admitted("a"), admitted("a"),
                                            admitted("b")};
    others[0]->host.port_id[REGISTRANT_ID_BYTES - 1] = 1;
    others[1]->host.target_port = 1;
    others[2]->host.access.target = &old_catalog.targets[1];
    for (size_t i = 0; i < array_length(others); i++) {
        replace(others[i], HOST_JOINED, 0);
        assert_int_equal(others[i]->host.host == first->host.host, i < 3);
    }
    deliver_messages();
    assert_int_equal(first->close_count, 0);
}

static void a_connection_is_not_freed_under_its_messages(void **state) {
    struct recorded_connection *first = replace(admitted("a"), HOST_JOINED, 0);
    struct recorded_connection *second = replace(admitted("a"), HOST_MUST_WAIT, 1);
    host_leave(&first->host);
    replace(admitted("a"), HOST_MUST_WAIT, 1);
    host_leave(&second->host); /* with a resumption and an eviction on their way */
    assert_int_equal(first->left_count + second->left_count, 0);
    deliver_messages();
    assert_int_equal(first->left_count, 1);
    assert_int_equal(second->left_count, 1);
    assert_int_equal(first->close_count + second->close_count + second->resume_count, 0);
}

static void evicting_the_others_spares_the_caller_and_other_targets(void **state) {
    struct recorded_connection *caller = replace(admitted("a"), HOST_JOINED, 0);
    struct recorded_connection *other = replace(admitted("b"), HOST_JOINED, 0);
    struct recorded_connection *elsewhere = admitted("b");
    elsewhere->host.access.target = &old_catalog.targets[1];
    replace(elsewhere, HOST_JOINED, 0);
    host_evict_others(&caller->host, "a reset");
    deliver_messages();
    assert_string_equal(other->close_reason, "a reset");
    assert_int_equal(caller->close_count + elsewhere->close_count, 0);
    struct recorded_connection *returning = replace(admitted("b"), HOST_MUST_WAIT, 0);
    leave(other);
    assert_int_equal(returning->resume_count, 1);
}

static void a_readmitted_connection_points_into_the_new_catalog(void **state) {
    struct recorded_connection *connection = replace(admitted("a"), HOST_JOINED, 0);
    table.catalog = &new_catalog.catalog;
    assert_null(host_readmit(&connection->host));
    assert_ptr_equal(connection->host.access.target, &new_catalog.targets[0]);
    assert_ptr_equal(connection->host.access.portal, &new_catalog.portal);
    assert_ptr_equal(connection->host.access.rule, &new_catalog.rule);
    replace(admitted("a"), HOST_MUST_WAIT, 1); /* one nexus, in spite of two catalogs */
}

static void expect_refusal(struct recorded_connection *connection, const char *refusal) {
    assert_string_equal(host_readmit(&connection->host), refusal);
    assert_ptr_equal(connection->host.access.rule, &old_catalog.rule);
    build_catalog(&new_catalog);
}

static void a_new_catalog_can_refuse_a_connection(void **state) {
    const char *port_changed = "its target or portal was removed or renumbered";
    struct recorded_connection *connection = replace(admitted("a"), HOST_JOINED, 0);
    table.catalog = &new_catalog.catalog;
    new_catalog.targets[0].name = "renamed";
    expect_refusal(connection, port_changed);
    new_catalog.portal.protocols = 2 * PROTOCOL;
    expect_refusal(connection, port_changed);
    new_catalog.portal.relative_port++;
    expect_refusal(connection, port_changed);
    new_catalog.portal.tag++;
    expect_refusal(connection, port_changed);
    new_catalog.rule.name_count = 0;
    expect_refusal(connection, "its name is not among the target's initiators");
    connection->account_refusal = "wrong account";
    expect_refusal(connection, "wrong account");
    connection->host.cannot_authenticate = "no authentication";
    new_catalog.rule.account.user = "user";
    expect_refusal(connection, "no authentication");
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(a_replacement_waits_until_every_older_connection_has_left),
        TEST(a_replacement_that_gives_up_does_not_release_the_next),
        TEST(an_added_connection_waits_too_and_only_live_ones_fill_a_nexus),
        TEST(another_host_port_or_target_is_another_nexus),
        TEST(a_connection_is_not_freed_under_its_messages),
        TEST(evicting_the_others_spares_the_caller_and_other_targets),
        TEST(a_readmitted_connection_points_into_the_new_catalog),
        TEST(a_new_catalog_can_refuse_a_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
