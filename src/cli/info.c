/* `penstock info`: describes a remote disk or file, or lists what a server offers. */
#include "base/text.h"
#include "cli/client.h"
#include "client/extras.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <string.h>

enum { OPTION_JSON = OPTION_FIRST_AFTER_CLIENT };

static const char *const properties[] = {
    "url",    "transport", "type",      "vendor",  "product",      "revision",
    "serial", "identity",  "read_only", "discard", "max_transfer",
};

/* Two differ from the library's. The URL has the options that open the disk again. And the disk is
 * read-only only if the server says so, although this command opens it that way. */
static const char *property_of(const struct penstock *disk, const char *name) {
    static struct whole_url url;
    if (strcmp(name, "read_only") == 0)
        return client_facts(disk)->read_only ? "yes" : "no";
    if (strcmp(name, "url") != 0)
        return penstock_property(disk, name);
    url = url_whole(client_facts(disk)->url);
    return url.text;
}

static void print_json(json_t *value) {
    json_dumpf(value, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(value);
}

static json_t *property_json(const char *name, const char *value) {
    if (strcmp(name, "read_only") == 0 || strcmp(name, "discard") == 0)
        return json_boolean(strcmp(value, "yes") == 0);
    if (strcmp(name, "max_transfer") == 0)
        return json_integer(strtoll(value, NULL, 10));
    return json_string(value);
}

static void describe_in_json(const struct penstock *disk) {
    json_t *object = json_pack("{sIsI}", "size", (json_int_t)penstock_size(disk), "block_size",
                               (json_int_t)penstock_block_size(disk));
    for (size_t i = 0; i < array_length(properties); i++) {
        const char *value = property_of(disk, properties[i]);
        if (value)
            json_object_set_new(object, properties[i], property_json(properties[i], value));
    }
    print_json(object);
}

static void describe(const struct penstock *disk) {
    printf("size: %" PRIu64 " (%s)\nblock_size: %u\n", penstock_size(disk),
           size_text(penstock_size(disk)).text, penstock_block_size(disk));
    for (size_t i = 0; i < array_length(properties); i++) {
        const char *value = property_of(disk, properties[i]);
        if (value)
            printf("%s: %s\n", properties[i], value);
    }
}

static void collect(void *urls, const char *url) {
    json_array_append_new(urls, json_string(url));
}

static int list_choices(struct penstock *disk, const char *url, bool in_json) {
    json_t *urls = json_array();
    int result = penstock_discover(disk, url, collect, urls);
    if (result == 0 && !json_array_size(urls))
        report_notice("the server lists nothing there for this client: it is empty, or check its "
                      "access rules");
    if (result == 0 && in_json)
        print_json(json_pack("{sO}", "urls", urls));
    for (size_t i = 0; result == 0 && !in_json && i < json_array_size(urls); i++)
        puts(json_string_value(json_array_get(urls, i)));
    json_decref(urls);
    return result;
}

static int run(int argc, char **argv) {
    static const struct option options[] = {
        {"json", no_argument, NULL, OPTION_JSON}, CLIENT_OPTIONS, LAST_OPTIONS};
    struct client_flags flags = {0};
    bool in_json = false;
    for (int option; (option = next_option(&info_command, argc, argv, options)) != OPTION_END;) {
        if (option == OPTION_JSON)
            in_json = true;
        else
            take_client_option(&flags, option, optarg);
    }
    if (optind == argc)
        exit_with_usage_error("info needs a URL: see 'penstock info --help'");

    struct penstock *disk = create_client(&flags);
    penstock_set_option(disk, "read_only", "on");
    size_t url_count = (size_t)(argc - optind);
    int result = penstock_open_paths(disk, (const char *const *)argv + optind, url_count);
    if (result == 0 && client_facts(disk)->access >= PATH_CHANGING)
        report_notice("the disk takes no I/O for now: it is offline, or inaccessible on %s",
                      url_count > 1 ? "every path that answers" : "this path");
    if (result == 0 && in_json)
        describe_in_json(disk);
    else if (result == 0)
        describe(disk);
    else if ((result == -EDESTADDRREQ || result == -EISDIR) && url_count == 1)
        result = list_choices(disk, argv[optind], in_json);
    int status = result < 0 ? report_open_failure(disk, result) : EXIT_SUCCESS;
    penstock_destroy(disk);
    return status;
}

const struct command info_command = {
    .name = "info",
    .summary = "describe a remote disk or file, or list what a server offers",
    .help =
        "Usage: penstock info [OPTION]... URL...\n"
        "Describes a disk or file. For a URL with no target it lists the targets, and for one\n"
        "with no LUN, the LUNs. NVMe's subsystems and namespaces are listed in the same way. On\n"
        "NFS it lists a server's exports, or a directory. Several URLs are checked to be paths to\n"
        "one disk.\n\n"
        "  --json                     print JSON\n" CLIENT_OPTIONS_HELP,
    .run = run,
};
