#include "base/log.h"
#include "base/net/address.h"
#include "base/text.h"
#include "support/test.h"

#include <string.h>

static void sizes_are_binary_in_any_letter_case(void **state) {
    static const struct {
        const char *text;
        uint64_t size_bytes;
    } sizes[] = {{"512", 512},  {"4k", 4096},   {"4K", 4096},     {"1G", GIB},
                 {"1gib", GIB}, {"1 GiB", GIB}, {"3MB", 3 * MIB}, {"2T", 2048 * GIB}};
    for (size_t i = 0; i < array_length(sizes); i++) {
        uint64_t size_bytes = 0;
        assert_true(parse_size(sizes[i].text, &size_bytes));
        assert_int_equal(size_bytes, sizes[i].size_bytes);
    }
}

static void malformed_and_overflowing_sizes_are_refused(void **state) {
    static const char *const texts[] = {
        "", "G", "-1", "1x", "1GG", "0x10", "1,5G", "99999999T", "18446744073709551616"};
    for (size_t i = 0; i < array_length(texts); i++) {
        uint64_t size_bytes;
        assert_false(parse_size(texts[i], &size_bytes));
    }
}

static void control_characters_and_bad_encoding_are_escaped(void **state) {
    char text[64];
    text_escape(text, sizeof text, "a\n\x1b[2J\xff\xc2\x9bé");
    assert_string_equal(text, "a\\x0a\\x1b[2J\\xff\\xc2\\x9bé");
    text_escape(text, 4, "ab\n");
    assert_string_equal(text, "ab");
}

static unsigned logged_lines;

static void count_line(enum log_level level, const char *line) {
    assert_null(strchr(line, '\n'));
    logged_lines++;
}

static void a_repeated_log_line_is_limited(void **state) {
    log_set_sink(count_line);
    for (int i = 0; i < 1000 * LOG_BURST_LINES; i++)
        log_info("peer %s", "one\ntwo");
    assert_in_range(logged_lines, LOG_BURST_LINES, 100 * LOG_BURST_LINES);
}

static bool contains(const char *network_text, const char *host) {
    struct network network;
    struct address address;
    assert_true(network_parse(&network, network_text));
    assert_true(address_parse(&address, host, 0));
    return network_contains(&network, &address);
}

static void networks_hold_exactly_their_addresses(void **state) {
    assert_true(contains("192.0.2.0/25", "192.0.2.127"));
    assert_false(contains("192.0.2.0/25", "192.0.2.128"));
    assert_true(contains("192.0.2.0/24", "::ffff:192.0.2.1"));
    assert_true(contains("2001:db8::/32", "2001:db8:ffff::1"));
    assert_false(contains("2001:db8::/32", "2001:db9::1"));
    assert_false(contains("0.0.0.0/0", "::1"));
    assert_false(contains("192.0.2.1", "192.0.2.2"));
    struct network network;
    assert_false(network_parse(&network, "192.0.2.0/33"));
    assert_false(network_parse(&network, "192.0.2.0/"));
}

static void endpoints_read_back_as_written(void **state) {
    static const char *const cases[][2] = {{"192.0.2.1", "192.0.2.1:3260"},
                                           {"192.0.2.1:1", "192.0.2.1:1"},
                                           {"::1", "[::1]:3260"},
                                           {"[::1]:65535", "[::1]:65535"}};
    struct address address;
    for (size_t i = 0; i < array_length(cases); i++) {
        assert_true(address_parse(&address, cases[i][0], 3260));
        assert_string_equal(address_text(&address).text, cases[i][1]);
    }
    assert_false(address_parse(&address, "192.0.2.1:65536", 3260));
    assert_false(address_parse(&address, "[::1", 3260));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_binary_in_any_letter_case),
        cmocka_unit_test(malformed_and_overflowing_sizes_are_refused),
        cmocka_unit_test(control_characters_and_bad_encoding_are_escaped),
        cmocka_unit_test(a_repeated_log_line_is_limited),
        cmocka_unit_test(networks_hold_exactly_their_addresses),
        cmocka_unit_test(endpoints_read_back_as_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
