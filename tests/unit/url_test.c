#include "base/random.h"
#include "client/common/url.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct url url;
static struct error error;

static bool parse(const char *text) {
    struct client_options defaults;
    client_options_init(&defaults);
    return url_parse(&url, text, &defaults, &error);
}

static void each_form_is_read(void **state) {
    static const char *const forms[][2] = {
        {"iscsi://host/iqn.a:b/0", "iscsi://host:3260/iqn.a:b/0"},
        {"ISER://me%hush@[::1]:99/iqn.a%3Ab/16383/?Timeout=1", "iser://[::1]:99/iqn.a:b/16383"},
        {"iscsi://192.0.2.1/", "iscsi://192.0.2.1:3260"},
        {"iscsi://host/iqn.a", "iscsi://host:3260/iqn.a"},
        {"srp://host:5555/0002C90300a1b2c3/1", "srp://host:5555/0002C90300a1b2c3/1"},
        {"nfs://host/srv/a%20b@c", "nfs://host:2049/srv/a b@c"},
        {"nfs://host/f?proto=rdma&version=4.1", "nfs://host:20049/f"},
        {"nfs://host/%1b[2J", "nfs://host:2049/\\x1b[2J"},
    };
    for (size_t i = 0; i < array_length(forms); i++) {
        if (!parse(forms[i][0]))
            fail_msg("%s: %s", forms[i][0], error.message);
        assert_string_equal(url.text, forms[i][1]);
    }
}

static void a_printed_url_keeps_what_opens_it_and_no_secret(void **state) {
    static const char *const forms[][2] = {
        {"nfs://h/a%20b%3F%25/c?nfsport=7&proto=rdma&create=1M&version=3&mountport=8",
         "nfs://h:7/a%20b%3F%25/c?proto=rdma&version=3&mountport=8"},
        {"iscsi://me%hush@h/iqn.a%2Fb/1?initiator_name=x%26y&timeout=1",
         "iscsi://h:3260/iqn.a%2Fb/1?initiator_name=x%26y"},
        {"iscsi://h/t/1?user=a&secret=hush&target_user=b&target_secret=hush2",
         "iscsi://h:3260/t/1"},
        {"iscsi://h/t/1?user=a&secret_file=/proc/sys/kernel/ostype",
         "iscsi://h:3260/t/1?user=a&secret_file=/proc/sys/kernel/ostype"},
    };
    for (size_t i = 0; i < array_length(forms); i++) {
        if (!parse(forms[i][0]))
            fail_msg("%s: %s", forms[i][0], error.message);
        assert_string_equal(url_whole(&url).text, forms[i][1]);
    }
}

static void secrets_and_options_arrive_whole(void **state) {
    assert_true(parse("iscsi://me%a/b@c?d%41@host/t/0?timeout=1.25&mpa-crc=OFF&target_user=u&"
                      "target_password=x%26y@z&chap_algorithm=sha3-256"));
    assert_string_equal(url.host, "host");
    assert_string_equal(url.options.user, "me");
    assert_string_equal(url.options.secret, "a/b@c?d%41");
    assert_string_equal(url.options.target_secret, "x&y@z");
    assert_int_equal(url.options.timeout_ns, 1250 * MILLISECOND_NS);
    assert_int_equal(url.options.chap_algorithm, 8);
    assert_false(url.options.mpa_crc);
}

static void each_mistake_is_named_without_the_secret(void **state) {
    static const char *const mistakes[][2] = {
        {"", "must start with"},
        {"iscsi:/me%hush@host/t/0", "must start with"},
        {"http://me%hush@host/", "must start with"},
        {"iscsi:///t/0", "no host"},
        {"iscsi://me%hush/t/0", "neither a name"},
        {"iscsi://me:hush/t/0", "port"},
        {"iscsi://host:0/t/0", "port"},
        {"iscsi://host:65536/t/0", "port"},
        {"iscsi://::1/t/0", "brackets"},
        {"iscsi://[::1/t/0", "IPv6"},
        {"iscsi://host//0", "no target"},
        {"iscsi://host/t%00/0", "zero"},
        {"iscsi://host/t/16384", "LUN"},
        {"iscsi://host/t/-1", "LUN"},
        {"iscsi://host/t/0/1", "follows"},
        {"iscsi://me@host/t/0", "both a user and a secret"},
        {"iscsi://%hush@host/t/0", "empty"},
        {"iscsi://host/t/0?secret=a&hush=b", "unknown option"},
        {"iscsi://host/t/0?hush", "NAME=VALUE"},
        {"iscsi://host/t/0?timeout=0.09", "timeout"},
        {"iscsi://host/t/0?timeout=86401", "timeout"},
        {"iscsi://host/t/0?timeout=99999999999999999999999", "timeout"},
        {"iscsi://host/t/0?port_id=12", "32 hex"},
        {"iscsi://host/t/0?target_user=a&target_secret=hush", "own user"},
        {"iscsi://a%hush@host/t/0?target_user=b&target_secret=hush", "different secret"},
        {"srp://host/0002c90300a1b2c3/0", "no default port"},
        {"srp://host:1/0002c903/0", "16 hex"},
        {"srp://me%hush@host:1/0002c90300a1b2c3/0", "no user"},
        {"iscsi://me%a?hush=b", "unknown option"},
        {"nfs://host/f?colour=red", "unknown option 'colour'"},
        {"nfs://host:1/f?nfsport=2", "differs"},
        {"nfs://host/f?mountport=0", "port"},
        {"nfs://host/f?version=2", "3, 4, 4.1 or 4.2"},
    };
    for (size_t i = 0; i < array_length(mistakes); i++)
        if (parse(mistakes[i][0]) || !strstr(error.message, mistakes[i][1]) ||
            strstr(error.message, "hush"))
            fail_msg("%s: %s", mistakes[i][0], error.message);
}

static bool parse_filled(const char *before, size_t fill_bytes, const char *after) {
    static char fill[2 * URL_BYTES_MAX], text[3 * URL_BYTES_MAX];
    memset(fill, 'a', fill_bytes);
    (void)snprintf(text, sizeof text, "%s%.*s%s", before, (int)fill_bytes, fill, after);
    return parse(text);
}

static void each_length_stops_at_its_limit(void **state) {
    static const struct {
        const char *before, *after;
        size_t limit_bytes;
    } fields[] = {
        {"iscsi://", "/t/0", 255}, {"iscsi://u%", "@h/t/0", 255},
        {"iscsi://h/", "/0", 223}, {"iscsi://h/t/0?initiator_name=", "", 223},
        {"nfs://h/", "", 4094},
    };
    for (size_t i = 0; i < array_length(fields); i++) {
        assert_true(parse_filled(fields[i].before, fields[i].limit_bytes, fields[i].after));
        assert_false(parse_filled(fields[i].before, fields[i].limit_bytes + 1, fields[i].after));
    }
    assert_false(parse_filled("nfs://h/", URL_BYTES_MAX, ""));
    assert_non_null(strstr(error.message, "longer than"));
}

static bool read_secret(const char *content, size_t content_bytes) {
    char path[] = "/tmp/penstock-secret.XXXXXX";
    int fd = mkstemp(path);
    assert_int_equal(write(fd, content, content_bytes), content_bytes);
    close(fd);
    bool good = client_options_set(&url.options, "secret_file", path, &error);
    unlink(path);
    return good;
}

static void a_secret_file_may_be_saved_by_any_editor(void **state) {
    static const char *const contents[] = {"a b", "a b\n", "a b\r\n\r\n", "\xef\xbb\xbf\na b\r"};
    for (size_t i = 0; i < array_length(contents); i++) {
        url.options.secret[0] = '\0';
        assert_true(read_secret(contents[i], strlen(contents[i])));
        assert_string_equal(url.options.secret, "a b");
    }
    assert_false(read_secret("\n", 1));
    assert_false(read_secret("\xff\xfe"
                             "a\0b\0",
                             6));
    assert_non_null(strstr(error.message, "UTF-8"));
}

static void any_jumble_is_read_or_refused(void **state) {
    static const char *const schemes[] = {"iscsi://", "srp://", "nfs://"};
    static const char *const parts[] = {"/", "/", "%", "@", ":",   "[",    "]",  "?",
                                        "&", "=", "0", "a", "%00", "user", "\n", "\xff"};
    struct seeded generator = {1};
    unsigned accepted = 0;
    for (int round = 0; round < 20000; round++) {
        char text[128], *end = stpcpy(text, schemes[round % 3]);
        for (unsigned count = seeded_below(&generator, 14); count--;)
            end = stpcpy(end, parts[seeded_below(&generator, array_length(parts))]);
        bool good = parse(text);
        accepted += good;
        assert_true(good ? url.host[0] && url.port && !strchr(url.text, '\n') : error.code != 0);
    }
    assert_true(accepted > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_form_is_read),
        cmocka_unit_test(a_printed_url_keeps_what_opens_it_and_no_secret),
        cmocka_unit_test(secrets_and_options_arrive_whole),
        cmocka_unit_test(each_mistake_is_named_without_the_secret),
        cmocka_unit_test(each_length_stops_at_its_limit),
        cmocka_unit_test(a_secret_file_may_be_saved_by_any_editor),
        cmocka_unit_test(any_jumble_is_read_or_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
