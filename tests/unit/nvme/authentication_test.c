/* DH-HMAC-CHAP against the target. The host's side is the client's own state machine, which
 * dhchap_test.c checks against vectors, and the tests change its messages on their way. */
#include "base/log.h"
#include "nvme/dhchap_host.h"
#include "support/nvme_host.h"

#define SECRET "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define NEW_SECRET "DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define CONTROLLER_SECRET \
    "DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:"

static struct dhchap_host host;
static uint8_t message[DHCHAP_BUFFER_BYTES];
static uint32_t length_bytes;
static struct error error;
static char logged[16 * KIB]; /* since the last exchange began */

static void keep_line(enum log_level level, const char *line) {
    assert_null(strstr(line, "AAECAw"));
    strncat(logged, line, sizeof logged - strlen(logged) - 1);
}

static void set_secrets(const char *secret, const char *controller_secret) {
    struct host_rule *rule = &nvme_rig->rules[0];
    rule->account = (struct catalog_account){.user = secret ? "" : NULL, .secret = secret};
    rule->mutual_account = (struct catalog_account){.user = controller_secret ? "" : NULL,
                                                    .secret = controller_secret};
    nvme_rig_apply(nvme_rig);
}

static struct raw_queue *connect_queue(struct raw_queue *queue) {
    expect_success(raw_connect(queue));
    assert_true(queue->last->result & NVME_CONNECT_MUST_AUTHENTICATE);
    return queue;
}

static struct raw_queue *connect_admin(void) {
    return connect_queue(raw_dial(NULL, 0));
}

static struct raw_command *make_command(struct raw_queue *queue, uint8_t type,
                                        uint32_t size_bytes) {
    struct raw_command *command = raw_fabrics(queue, type, message, size_bytes);
    return raw_dword(raw_dword(command, 10, 0xe9010100), 11, size_bytes);
}

static void send_message(struct raw_queue *queue) {
    expect_success(raw_run(make_command(queue, NVME_AUTHENTICATION_SEND, length_bytes)));
}

static void receive_message(struct raw_queue *queue) {
    expect_success(raw_run(make_command(queue, NVME_AUTHENTICATION_RECEIVE, sizeof message)));
}

static enum dhchap_action step(void) {
    return dhchap_host_step(&host, message, &length_bytes, &error);
}

/* Leaves Negotiate in `message`. */
static void begin(const char *secret, const char *controller_secret) {
    *logged = 0;
    host = (struct dhchap_host){.host_nqn = RAW_HOST,
                                .subsystem_nqn = NVME_RIG_SUBSYSTEM,
                                .secret = secret,
                                .controller_secret = controller_secret};
    assert_int_equal(step(), DHCHAP_SEND);
}

/* Sends `message`, and leaves the controller's answer there. */
static void round_trip(struct raw_queue *queue) {
    send_message(queue);
    assert_int_equal(step(), DHCHAP_RECEIVE);
    receive_message(queue);
}

/* Leaves Reply in `message`. */
static void go_to_reply(struct raw_queue *queue) {
    round_trip(queue);
    assert_int_equal(step(), DHCHAP_SEND);
}

static bool finish(struct raw_queue *queue, enum dhchap_action action) {
    for (; action == DHCHAP_SEND || action == DHCHAP_RECEIVE; action = step())
        (action == DHCHAP_SEND ? send_message : receive_message)(queue);
    return action == DHCHAP_SUCCEEDED;
}

static bool authenticate(struct raw_queue *queue, const char *secret,
                         const char *controller_secret) {
    begin(secret, controller_secret);
    return finish(queue, DHCHAP_SEND);
}

static struct raw_queue *log_in(const char *controller_secret, struct raw_queue **admin) {
    assert_true(authenticate(*admin = connect_admin(), SECRET, controller_secret));
    raw_enable(*admin);
    struct raw_queue *queue = connect_queue(raw_dial_io(*admin, 1, 1));
    assert_true(authenticate(queue, SECRET, controller_secret));
    return queue;
}

static void expect_dropped(struct raw_queue *queue, const char *words) {
    /* A refused queue stays open for a second, but serves nothing. */
    assert_int_not_equal(queue->id ? raw_write_block(queue, 1, 0, 1)
                                   : raw_run(raw_command(queue, NVME_KEEP_ALIVE, 0, NULL, 0)),
                         NVME_SUCCESS);
    nvme_pass(2 * SECOND_NS);
    assert_true(raw_was_dropped(queue));
    if (!strstr(logged, words))
        fail_msg("'%s' is not in: %s", words, logged);
}

/* For when the answer is in `message`. */
static void expect_failure(struct raw_queue *queue, unsigned reason, const char *words) {
    assert_int_equal(get_be16(message), 0x00f1);
    assert_int_equal(get_be16(message + 6), 0x100 | reason);
    expect_dropped(queue, words);
}

/* ---- Connecting ---- */

static void each_queue_serves_nothing_until_it_has_authenticated(void **state) {
    set_secrets(SECRET, CONTROLLER_SECRET);
    for (int is_mutual = 0; is_mutual < 2; is_mutual++) {
        const char *controller_secret = is_mutual ? CONTROLLER_SECRET : NULL;
        struct raw_queue *admin = connect_admin();
        expect_status(raw_set_property(admin, NVME_CC, NVME_CC_ENTRY_SIZES | NVME_CC_ENABLE),
                      NVME_AUTHENTICATION_REQUIRED);
        assert_true(authenticate(admin, SECRET, controller_secret));
        raw_enable(admin);

        struct raw_queue *queue = connect_queue(raw_dial_io(admin, 1, 1));
        begin(SECRET, controller_secret);
        go_to_reply(queue);
        expect_status(raw_write_block(queue, 1, is_mutual, 7), NVME_AUTHENTICATION_REQUIRED);
        assert_int_equal(nvme_rig->stores[0].bytes[is_mutual * RAW_BLOCK_BYTES], 0);
        assert_true(finish(queue, DHCHAP_SEND));
        expect_success(raw_write_block(queue, 1, is_mutual, 7));
        nvme_pass(100 * SECOND_NS);
        raw_expect_alive(queue);
    }
}

static void every_hash_works_with_every_group(void **state) {
    set_secrets(SECRET, CONTROLLER_SECRET);
    for (uint8_t hash = 1; hash <= 3; hash++) {
        for (uint8_t group = 0; group <= 5; group++) {
            struct raw_queue *admin = connect_admin();
            begin(SECRET, CONTROLLER_SECRET);
            memcpy(message + 10, (uint8_t[]){2, 1, 0x7f, hash}, 4);
            message[42] = group;
            round_trip(admin);
            assert_int_equal(get_be16(message + 8), hash << 8 | group);
            assert_true(finish(admin, step()));
            raw_enable(admin);
        }
    }
}

static void the_smallest_group_is_preferred_to_none(void **state) {
    set_secrets(SECRET, NULL);
    begin(SECRET, NULL);
    memcpy(message + 42, (uint8_t[]){0, 9, 5, 2, 4, 0}, 6);
    round_trip(connect_admin());
    assert_int_equal(message[9], 2);
}

static void a_wrong_secret_at_either_end_ends_the_queue(void **state) {
    set_secrets(SECRET, CONTROLLER_SECRET);
    struct raw_queue *admin = connect_admin();
    assert_false(authenticate(admin, NEW_SECRET, NULL));
    expect_failure(admin, 1, "secret is wrong");
    assert_false(authenticate(admin = connect_admin(), CONTROLLER_SECRET, NULL));
    expect_failure(admin, 1, "secret is wrong");
    assert_false(authenticate(admin = connect_admin(), SECRET, NEW_SECRET));
    expect_dropped(admin, "expects another DH-HMAC-CHAP secret");

    set_secrets(SECRET, NULL);
    assert_false(authenticate(admin = connect_admin(), SECRET, CONTROLLER_SECRET));
    expect_failure(admin, 1, "no controller secret is configured");
}

static void a_host_that_has_not_authenticated_cannot_evict_one_that_has(void **state) {
    struct raw_queue *admin;
    set_secrets(SECRET, NULL);
    struct raw_queue *queue = log_in(NULL, &admin);
    assert_false(authenticate(connect_admin(), NEW_SECRET, NULL));
    assert_false(authenticate(connect_queue(raw_dial_io(admin, 2, 0)), NEW_SECRET, NULL));
    raw_expect_alive(admin);
    raw_expect_alive(queue);
}

/* Linux would give up for good if it were told that its queue's id is in use. */
static void a_queue_has_no_id_until_it_has_authenticated(void **state) {
    set_secrets(SECRET, NULL);
    struct raw_queue *admin = connect_admin();
    assert_true(authenticate(admin, SECRET, NULL));
    raw_enable(admin);
    struct raw_queue *silent = connect_queue(raw_dial_io(admin, 1, 0));
    expect_success(raw_set_feature(admin, NVME_FEATURE_QUEUE_COUNT, 0));
    struct raw_queue *queue = connect_queue(raw_dial_io(admin, 1, 1));
    assert_true(authenticate(queue, SECRET, NULL));

    begin(SECRET, NULL);
    go_to_reply(silent);
    send_message(silent);
    expect_status(raw_run(make_command(silent, NVME_AUTHENTICATION_RECEIVE, sizeof message)),
                  NVME_SEQUENCE_ERROR);
    expect_dropped(silent, "already has a queue of that id");
    raw_expect_alive(queue);
}

/* The response covers the name as the host spelled it. */
static void the_subsystem_may_be_named_in_another_letter_case(void **state) {
    set_secrets(SECRET, CONTROLLER_SECRET);
    begin(SECRET, CONTROLLER_SECRET);
    host.subsystem_nqn = "nqn.2026-12.test:STORE";
    struct raw_queue *admin = connect_queue(raw_dial(RAW(.subsystem = host.subsystem_nqn), 0));
    assert_true(finish(admin, DHCHAP_SEND));
}

static void a_reply_is_of_no_use_a_second_time(void **state) {
    uint8_t negotiate[72], reply[80];
    set_secrets(SECRET, NULL);
    begin(SECRET, NULL);
    message[11] = 1; /* only "no group" */
    memcpy(negotiate, message, sizeof negotiate);
    struct raw_queue *admin = connect_admin();
    go_to_reply(admin);
    memcpy(reply, message, sizeof reply);
    assert_true(finish(admin, DHCHAP_SEND));

    begin(SECRET, NULL);
    memcpy(message, negotiate, sizeof negotiate);
    round_trip(admin = connect_admin());
    memcpy(message, reply, length_bytes = sizeof reply);
    send_message(admin);
    receive_message(admin);
    expect_failure(admin, 1, "secret is wrong");
}

static void a_reflected_challenge_is_refused(void **state) {
    uint8_t challenge[32];
    set_secrets(SECRET, SECRET);
    struct raw_queue *admin = connect_admin();
    begin(SECRET, SECRET);
    round_trip(admin);
    memcpy(challenge, message + 16, sizeof challenge);
    assert_int_equal(step(), DHCHAP_SEND);
    memcpy(message + 48, challenge, sizeof challenge);
    round_trip(admin);
    expect_failure(admin, 1, "reflected");
}

/* ---- Bad input ---- */

static void a_malformed_message_gets_failure_1(void **state) {
    static const struct {
        bool is_reply;
        uint16_t offset, count; /* of the bytes that get `value` */
        uint8_t value;
        uint16_t length_bytes; /* 0 to keep it */
        uint8_t reason;
        const char *words;
    } cases[] = {
        {false, 0, 0, 0, 4, 6, "malformed"},       {false, 0, 0, 0, 68, 6, "malformed"},
        {false, 0, 2, 1, 0, 7, "out of turn"},     {false, 6, 1, 1, 0, 3, "TLS"},
        {false, 7, 1, 255, 0, 6, "malformed"},     {false, 7, 1, 0, 0, 2, "did not offer"},
        {false, 8, 1, 2, 0, 2, "did not offer"},   {false, 10, 1, 31, 0, 6, "malformed"},
        {false, 11, 1, 255, 0, 6, "malformed"},    {false, 12, 3, 0, 0, 4, "none of the hashes"},
        {false, 42, 6, 6, 0, 5, "no known"},       {true, 0, 0, 0, 8, 6, "malformed"},
        {true, 0, 0, 0, 332, 6, "malformed"},      {true, 0, 2, 0, 0, 7, "out of turn"},
        {true, 1, 1, 4, 0, 7, "out of turn"},      {true, 6, 1, 0, 0, 6, "malformed"},
        {true, 6, 1, 64, 0, 6, "malformed"},       {true, 8, 1, 2, 0, 6, "malformed"},
        {true, 10, 2, 0, 0, 6, "malformed"},       {true, 12, 4, 0, 0, 6, "malformed"},
        {true, 80, 256, 0, 0, 6, "not valid"},     {true, 80, 256, 255, 0, 6, "not valid"},
        {true, 40, 8, 0, 0, 1, "secret is wrong"},
    };
    set_secrets(SECRET, CONTROLLER_SECRET);
    for (size_t i = 0; i < array_length(cases); i++) {
        struct raw_queue *admin = connect_admin();
        begin(SECRET, CONTROLLER_SECRET);
        if (cases[i].is_reply)
            go_to_reply(admin);
        memset(message + cases[i].offset, cases[i].value, cases[i].count);
        length_bytes = cases[i].length_bytes ? cases[i].length_bytes : length_bytes;
        round_trip(admin);
        expect_failure(admin, cases[i].reason, cases[i].words);
    }
}

static void a_step_out_of_turn_gets_failure_1(void **state) {
    set_secrets(SECRET, NULL);
    struct raw_queue *admin = connect_admin();
    receive_message(admin);
    expect_failure(admin, 7, "out of turn");

    begin(SECRET, NULL);
    send_message(admin = connect_admin());
    round_trip(admin); /* Negotiate again, before the challenge was fetched */
    expect_failure(admin, 7, "out of turn");

    begin(SECRET, NULL);
    go_to_reply(admin = connect_admin());
    message[4] ^= 1; /* the transaction */
    round_trip(admin);
    expect_failure(admin, 6, "malformed");

    /* Success2 is no way past a failure that was left unfetched. */
    begin(NEW_SECRET, NULL);
    go_to_reply(admin = connect_admin());
    send_message(admin);
    message[1] = 4;
    send_message(admin);
    expect_dropped(admin, "secret is wrong");
}

static void a_bad_command_gets_a_status_and_changes_nothing(void **state) {
    set_secrets(SECRET, NULL);
    struct raw_queue *admin = connect_admin();
    begin(SECRET, NULL);
    struct raw_command *command = make_command(admin, NVME_AUTHENTICATION_SEND, length_bytes);
    expect_status(raw_run(raw_dword(command, 10, 0xea010100)), NVME_INVALID_FIELD);
    command = make_command(admin, NVME_AUTHENTICATION_SEND, length_bytes);
    expect_status(raw_run(raw_dword(command, 11, 4096)), NVME_SGL_LENGTH_INVALID);
    assert_int_not_equal(raw_run(make_command(admin, NVME_AUTHENTICATION_SEND, 0)), NVME_SUCCESS);
    send_message(admin);
    expect_status(raw_run(make_command(admin, NVME_AUTHENTICATION_RECEIVE, 16)),
                  NVME_INVALID_FIELD);
    assert_true(finish(admin, step()));
}

static void without_a_secret_the_commands_are_refused(void **state) {
    struct raw_queue *admins[] = {raw_admin(NULL), raw_admin(RAW(.subsystem = NVME_DISCOVERY_NQN))};
    for (size_t i = 0; i < array_length(admins); i++) {
        begin(SECRET, NULL);
        expect_status(raw_run(make_command(admins[i], NVME_AUTHENTICATION_SEND, length_bytes)),
                      i ? NVME_INVALID_OPCODE : NVME_SEQUENCE_ERROR);
        raw_expect_alive(admins[i]);
    }
}

/* ---- Authenticating again ---- */

static void a_live_queue_serves_on_while_it_authenticates_again(void **state) {
    struct raw_queue *admin;
    set_secrets(SECRET, CONTROLLER_SECRET);
    struct raw_queue *queue = log_in(CONTROLLER_SECRET, &admin);
    assert_true(authenticate(admin, SECRET, NULL));
    begin(SECRET, CONTROLLER_SECRET);
    go_to_reply(queue);
    raw_expect_alive(queue);
    assert_true(finish(queue, DHCHAP_SEND));
    nvme_pass(100 * SECOND_NS);
    raw_expect_alive(queue);

    assert_false(authenticate(queue, NEW_SECRET, NULL));
    expect_failure(queue, 1, "secret is wrong");
}

static void a_host_cannot_stay_by_leaving_an_exchange_half_done(void **state) {
    set_secrets(SECRET, CONTROLLER_SECRET);
    for (int step_count = 1; step_count <= 5; step_count++) {
        struct raw_queue *admin, *queue = log_in(NULL, &admin);
        bool is_wrong = step_count == 5;
        begin(is_wrong ? NEW_SECRET : SECRET, CONTROLLER_SECRET);
        for (int i = 0; i < (is_wrong ? 3 : step_count); i++, step()) {
            (i % 2 ? receive_message : send_message)(queue);
            nvme_pass(i ? 0 : 29 * SECOND_NS);
        }
        raw_expect_alive(queue);
        nvme_pass(2 * SECOND_NS);
        expect_dropped(queue, is_wrong ? "secret is wrong" : "did not finish");
    }
}

/* ---- Changes of configuration ---- */

static void a_new_secret_ends_the_queues_that_never_authenticated(void **state) {
    struct raw_queue *admin, *queue = raw_host(NULL, &admin);
    *logged = 0;
    set_secrets(SECRET, NULL);
    expect_dropped(admin, "must now authenticate");
    assert_true(raw_was_dropped(queue));
}

static void a_changed_secret_must_be_proved_within_a_minute(void **state) {
    struct raw_queue *admin;
    set_secrets(SECRET, NULL);
    struct raw_queue *queue = log_in(NULL, &admin);
    set_secrets(NEW_SECRET, NULL);
    nvme_pass(59 * SECOND_NS);
    set_secrets(NEW_SECRET, NULL); /* gives it no more time */
    raw_expect_alive(queue);
    assert_true(authenticate(admin, NEW_SECRET, NULL));
    nvme_pass(2 * SECOND_NS);
    expect_dropped(queue, "did not authenticate again");
    nvme_pass(100 * SECOND_NS);
    raw_expect_alive(admin);
    assert_false(authenticate(admin, SECRET, NULL));
}

static void a_host_stays_while_the_secret_that_it_proved_will_do(void **state) {
    static const struct catalog_account old = {.user = "", .secret = SECRET};
    struct raw_queue *admin;
    set_secrets(SECRET, NULL);
    struct raw_queue *queue = log_in(NULL, &admin);
    const char *const secrets[] = {SECRET "\r\n", NULL, SECRET};
    for (size_t i = 0; i < array_length(secrets); i++) {
        set_secrets(NEW_SECRET, NULL);
        set_secrets(secrets[i], secrets[i] ? CONTROLLER_SECRET : NULL);
        nvme_pass(100 * SECOND_NS);
        raw_expect_alive(queue);
    }
    nvme_rig->rules[0].account = (struct catalog_account){"", NEW_SECRET, &old, false};
    nvme_rig_apply(nvme_rig);
    nvme_pass(100 * SECOND_NS);
    assert_true(authenticate(queue, SECRET, NULL));
    assert_true(authenticate(admin, NEW_SECRET, NULL));
}

static void a_change_during_the_first_exchange_lets_no_old_secret_in(void **state) {
    struct raw_queue *admin;
    set_secrets(SECRET, NULL);
    begin(SECRET, NULL);
    go_to_reply(admin = connect_admin());
    set_secrets(NEW_SECRET, NULL);
    assert_false(finish(admin, DHCHAP_SEND));

    begin(NEW_SECRET, NULL);
    go_to_reply(admin = connect_admin());
    send_message(admin);
    set_secrets(SECRET, NULL);
    assert_true(raw_was_dropped(admin));

    admin = connect_admin();
    set_secrets(NULL, NULL);
    assert_true(raw_was_dropped(admin));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NVME_TESTS(each_queue_serves_nothing_until_it_has_authenticated),
        NVME_TESTS(every_hash_works_with_every_group),
        NVME_TEST(the_smallest_group_is_preferred_to_none),
        NVME_TESTS(a_wrong_secret_at_either_end_ends_the_queue),
        NVME_TEST(a_host_that_has_not_authenticated_cannot_evict_one_that_has),
        NVME_TEST(a_queue_has_no_id_until_it_has_authenticated),
        NVME_TEST(the_subsystem_may_be_named_in_another_letter_case),
        NVME_TEST(a_reply_is_of_no_use_a_second_time),
        NVME_TEST(a_reflected_challenge_is_refused),
        NVME_TEST(a_malformed_message_gets_failure_1),
        NVME_TEST(a_step_out_of_turn_gets_failure_1),
        NVME_TEST(a_bad_command_gets_a_status_and_changes_nothing),
        NVME_TEST(without_a_secret_the_commands_are_refused),
        NVME_TESTS(a_live_queue_serves_on_while_it_authenticates_again),
        NVME_TEST(a_host_cannot_stay_by_leaving_an_exchange_half_done),
        NVME_TEST(a_new_secret_ends_the_queues_that_never_authenticated),
        NVME_TEST(a_changed_secret_must_be_proved_within_a_minute),
        NVME_TEST(a_host_stays_while_the_secret_that_it_proved_will_do),
        NVME_TEST(a_change_during_the_first_exchange_lets_no_old_secret_in),
    };
    log_set_sink(keep_line);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
