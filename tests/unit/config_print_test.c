/* A printed configuration loads as the same configuration, whatever text it holds. */
#include "base/random.h"
#include "config/difference.h"
#include "config/load/load.h"
#include "config/print.h"
#include "support/scratch.h"
#include "support/test.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define DHCHAP_SECRET "DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"

static char directory[] = "/tmp/penstock-print-XXXXXX";
static struct seeded generator;

static bool maybe(void) {
    return seeded_below(&generator, 2);
}

/* Text that would mean something else to YAML if it were written plainly. */
static json_t *hostile_text(const char *start, unsigned number) {
    static const char *const pieces[] = {
        "\"",   "\\",  "'",    "\n",     "\r",     "\t",     "\x1b[2J",    ": ", " #",
        "}, {", "]",   "*a",   "&a",     "!!int ", "%",      "\n---\n",    "~",  "null",
        " ",    "\\n", "\x7f", "\u00e9", "\u2028", "\ufeff", "\U0001f4be", "0",  "\xc2\x85"};
    char text[128];
    char *end = stpcpy(text, start);
    for (unsigned count = seeded_below(&generator, 6); count > 0; count--)
        end = stpcpy(end, pieces[seeded_below(&generator, array_length(pieces))]);
    return json_sprintf("%s%s%u", text, maybe() ? "" : "00", number);
}

static void maybe_set(json_t *object, const char *key, json_t *value) {
    if (maybe())
        json_object_set(object, key, value);
    json_decref(value);
}

static json_t *random_flag(void) {
    static const char *const words[] = {"true", "No", "ON", "false"};
    return json_string(words[seeded_below(&generator, array_length(words))]);
}

static json_t *random_disk(unsigned number) {
    static const char *const serials[] = {"null", "~", "007", "12", " a: \"b\" ", "no"};
    json_t *disk = json_pack("{so}", "name", hostile_text("", number + 1));
    if (maybe())
        json_object_set_new(disk, "path", hostile_text(maybe() ? "/srv/" : "../", number + 1));
    else
        json_object_set_new(disk, "ram", json_string("1 MiB"));
    maybe_set(disk, "read_only", random_flag());
    maybe_set(disk, "serial", json_string(serials[number]));
    maybe_set(disk, "port_groups", json_pack("[{sis[ii]}]", "id", 1, "relative_ports", 1, 2));
    json_t *naa = json_sprintf("500000000000000%u", number);
    if (maybe())
        maybe_set(disk, "naa", naa);
    else
        maybe_set(disk, "designators", json_pack("[{so}{ss}]", "naa", naa, "t10", "a, b"));
    return disk;
}

static json_t *random_luns(const json_t *disks, const char *key) {
    json_t *luns = json_array();
    for (size_t index = json_array_size(disks); index > 0; index--)
        if (maybe())
            json_array_append_new(
                luns, json_pack("{sIsOso}", key, (json_int_t)index, "disk",
                                json_object_get(json_array_get(disks, index - 1), "name"),
                                "read_only", random_flag()));
    return luns;
}

static json_t *random_account(unsigned number) {
    return json_pack("{soso}", "user", hostile_text("", number), "secret",
                     hostile_text("hush-hush-hush", number));
}

static json_t *random_target(const json_t *disks) {
    json_t *host = json_pack("{s[ss]}", "names", "*", "iqn.2026-12.com.example:host");
    maybe_set(host, "from", json_pack("[s]", "2001:db8::/32"));
    maybe_set(host, "luns", random_luns(disks, "lun"));
    if (maybe()) {
        json_object_set_new(host, "chap", random_account(1));
        maybe_set(host, "more_chap", json_pack("[oo]", random_account(2), random_account(3)));
        maybe_set(host, "mutual_chap", random_account(4));
    }
    return json_pack("{sss[{ss}]sos[o]}", "name", "iqn.2026-12.com.example:store", "portals",
                     "listen", "[::1]:3260", "luns", random_luns(disks, "lun"), "initiators", host);
}

static json_t *random_subsystem(const json_t *disks) {
    json_t *host = json_pack("{ss}", "name", "- a: [host]");
    maybe_set(host, "dhchap", json_pack("{ss}", "secret", DHCHAP_SECRET));
    maybe_set(host, "namespaces", random_luns(disks, "nsid"));
    return json_pack("{sss[{ss}]s[o]}", "name", "? \u00e9", "portals", "listen", "127.0.0.1",
                     "hosts", host);
}

static json_t *random_document(void) {
    json_t *disks = json_array();
    for (unsigned number = 0, count = seeded_below(&generator, 7); number < count; number++)
        json_array_append_new(disks, random_disk(number));
    json_t *document = json_pack("{siso}", "version", 1, "disks", disks);
    maybe_set(document, "memory", json_string("1G"));
    maybe_set(document, "targets", json_pack("[o]", random_target(disks)));
    maybe_set(document, "subsystems", json_pack("[o]", random_subsystem(disks)));
    maybe_set(document, "discovery",
              json_pack("{sos[o]}", "chap", random_account(1), "more_chap", random_account(2)));
    maybe_set(document, "nfs", json_object());
    maybe_set(document, "exports",
              json_pack("[{sosos[{ss}]}]", "path", hostile_text("/srv/", 1), "fsid",
                        hostile_text("", 1), "clients", "from", "*.example.com"));
    return document;
}

static struct config *load_text(const char *name, const char *text) {
    char path[PATH_MAX];
    struct error error;
    (void)snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(fputs(text, file) >= 0 && fclose(file) == 0);
    struct config *config = config_load(path, &error);
    if (!config)
        fail_msg("%s\n%.4000s", error.message, text);
    return config;
}

/* JSON is YAML, but for the escapes of characters beyond 16 bits and for a raw DEL. */
static struct config *load_random(void) {
    json_t *document = random_document();
    char *json = json_dumps(document, JSON_ENSURE_ASCII), text[16384], *end = text;
    for (const char *next = json; *next; next++) {
        if (strncmp(next, "\\uD83D\\uDCBE", 12) == 0) {
            end = stpcpy(end, "\\U0001f4be");
            next += 11;
        } else {
            end = stpcpy(end, *next == '\x7f' ? "\\x7f" : (char[]){*next, '\0'});
        }
    }
    free(json);
    json_decref(document);
    return load_text("in/first.yaml", text);
}

static char *print(const struct config *config, enum print_secrets secrets) {
    struct error error;
    char *text = config_print(config, secrets, &error);
    if (!text)
        fail_msg("%s", error.message);
    for (const char *next = text; *next; next++)
        assert_true(*next == '\n' || (*next >= ' ' && *next <= '~'));
    return text;
}

static void a_printed_configuration_loads_as_the_same(void **state) {
    for (uint64_t seed = 0; seed < 500; seed++) {
        generator.state = seed;
        struct config *first = load_random();
        char *text = print(first, SECRETS_INCLUDED);
        struct config *second = load_text("second.yaml", text);
        json_t *difference = config_difference(first, second);
        if (json_array_size(difference) > 0)
            fail_msg("seed %ju: %s", (uintmax_t)seed, json_dumps(difference, 0));
        char *again = print(second, SECRETS_INCLUDED);
        assert_string_equal(text, again);
        json_decref(difference);
        config_text_free(again);
        config_text_free(text);
        config_destroy(second);
        config_destroy(first);
    }
}

static void expect_other_secrets(const struct catalog_account *first,
                                 const struct catalog_account *second) {
    for (; first; first = first->next, second = second->next) {
        assert_non_null(second);
        assert_int_equal(!first->user, !second->user);
        if (first->user)
            assert_string_not_equal(first->secret, second->secret);
    }
}

static void expect_closed(const struct config_target *first, const struct config_target *second) {
    if (!first)
        return;
    expect_other_secrets(&first->initiators->rule.account, &second->initiators->rule.account);
    expect_other_secrets(&first->initiators->rule.mutual_account,
                         &second->initiators->rule.mutual_account);
}

static void a_withheld_secret_is_still_demanded_and_known_to_nobody(void **state) {
    for (uint64_t seed = 0; seed < 200; seed++) {
        generator.state = seed;
        struct config *first = load_random();
        char *text = print(first, SECRETS_WITHHELD);
        assert_null(strstr(text, "hush"));
        assert_null(strstr(text, "DHHC"));
        struct config *second = load_text("second.yaml", text);
        struct config *third = load_text("second.yaml", text);
        expect_closed(first->targets, second->targets);
        expect_closed(first->subsystems, second->subsystems);
        expect_closed(second->targets, third->targets);
        expect_closed(second->subsystems, third->subsystems);
        if (first->discovery)
            expect_other_secrets(&first->discovery->account, &second->discovery->account);
        char *again = print(second, SECRETS_INCLUDED);
        assert_string_equal(text, again);
        config_text_free(again);
        config_text_free(text);
        config_destroy(third);
        config_destroy(second);
        config_destroy(first);
    }
}

static void what_no_file_could_hold_is_refused(void **state) {
    static const char *const malformed[] = {"/\xff", "/\xc3", "/\xed\xa0\x80", "/\xc0\xaf"};
    struct config *config = load_text("second.yaml", "{version: 1, disks: [{name: a, path: a}]}");
    struct error error;
    for (size_t index = 0; index < array_length(malformed); index++) {
        config->disks->path.text = malformed[index];
        assert_null(config_print(config, SECRETS_INCLUDED, &error));
        assert_int_equal(error.code, EILSEQ);
    }
    config->disks->path.text = "/a";
    enum { COUNT = 1 << 20 };
    struct config_port_group group = {.relative_ports =
                                          arena_array(config->arena, COUNT, sizeof(struct setting)),
                                      .relative_ports_count = COUNT};
    for (size_t index = 0; index < COUNT; index++)
        group.relative_ports[index].text = "1";
    config->disks->port_groups = &group;
    config->disks->port_groups_count = 1;
    assert_null(config_print(config, SECRETS_INCLUDED, &error));
    assert_int_equal(error.code, EFBIG);
    config_destroy(config);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_printed_configuration_loads_as_the_same),
        cmocka_unit_test(a_withheld_secret_is_still_demanded_and_known_to_nobody),
        cmocka_unit_test(what_no_file_could_hold_is_refused),
    };
    if (!mkdtemp(directory) || chdir(directory) != 0 || mkdir("in", 0700) != 0)
        return EXIT_FAILURE;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    remove_directory(directory);
    return failures;
}
