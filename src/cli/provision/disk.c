/* `penstock disk`: provisions one disk of a running server. */
#include "cli/provision/freeze.h"
#include "cli/provision/request.h"

static int freeze(int argc, char **argv) {
    return run_freeze(&disk_command, argc, argv);
}

/* clang-format off */
#define NAME {"NAME", "name", ARGUMENT_TEXT, true}
#define TARGET_AND_HOST \
    {"target", "target", ARGUMENT_TEXT, true}, {"host", "host", ARGUMENT_TEXT, true}
#define LIMITS \
    {"max-iops", "settings.max_iops", ARGUMENT_TEXT, false}, \
    {"max-mib-per-s", "settings.max_mib_per_s", ARGUMENT_TEXT, false}

static const struct subcommand subcommands[] = {
    {.name = "create", .arguments = {
        {"NAME", "settings.name", ARGUMENT_TEXT, true},
        {"path", "settings.path", ARGUMENT_PATH, true},
        {"size", "size", ARGUMENT_TEXT, false},
        {"block-size", "settings.block_size", ARGUMENT_TEXT, false},
        {"physical-block-size", "settings.physical_block_size", ARGUMENT_TEXT, false},
        {"direct", "settings.direct", ARGUMENT_TRUE, false},
        {"read-only", "settings.read_only", ARGUMENT_TRUE, false},
        {"raw", "raw", ARGUMENT_TRUE, false},
        LIMITS}},
    {.name = "map", .arguments = {
        NAME, TARGET_AND_HOST,
        {"lun", "lun", ARGUMENT_TEXT, false},
        {"read-only", "read_only", ARGUMENT_TRUE, false},
        {"from", "access.from", ARGUMENT_LIST, false},
        {"chap-user", "access.chap.user", ARGUMENT_TEXT, false},
        {"chap-secret-file", "access.chap.secret", ARGUMENT_SECRET_FILE, false},
        {"mutual-chap-user", "access.mutual_chap.user", ARGUMENT_TEXT, false},
        {"mutual-chap-secret-file", "access.mutual_chap.secret", ARGUMENT_SECRET_FILE, false},
        {"dhchap-secret-file", "access.dhchap.secret", ARGUMENT_SECRET_FILE, false},
        {"mutual-dhchap-secret-file", "access.mutual_dhchap.secret", ARGUMENT_SECRET_FILE, false},
        {"replace-access", "replace_access", ARGUMENT_TRUE, false}}},
    {.name = "unmap", .arguments = {
        NAME, TARGET_AND_HOST, {"forget-host", "forget_host", ARGUMENT_TRUE, false}}},
    {.name = "resize", .arguments = {NAME, {"size", "size", ARGUMENT_TEXT, true}}},
    {.name = "limit", .arguments = {NAME, LIMITS}},
    {.name = "clone", .arguments = {
        NAME, {"NEW_NAME", "settings.name", ARGUMENT_TEXT, true},
        {"path", "settings.path", ARGUMENT_PATH, true},
        {"direct", "settings.direct", ARGUMENT_TRUE, false},
        {"read-only", "settings.read_only", ARGUMENT_TRUE, false},
        LIMITS}},
    {.name = "freeze", .run = freeze},
    {.name = "delete", .arguments = {NAME, {"remove-file", "remove_file", ARGUMENT_TRUE, false}}},
    {.name = "show", .arguments = {{"NAME", "name", ARGUMENT_TEXT, false}}},
    {.name = NULL},
};
/* clang-format on */

static int run(int argc, char **argv) {
    return run_subcommand(&disk_command, subcommands, argc, argv);
}

const struct command disk_command = {
    .name = "disk",
    .summary = "create, map, resize, clone or delete one disk",
    .help = "Usage: penstock disk create NAME --path FILE [--size SIZE] [OPTION]...\n"
            "       penstock disk map NAME --target IQN|NQN --host HOST [OPTION]...\n"
            "       penstock disk unmap NAME --target IQN|NQN --host HOST [--forget-host]\n"
            "       penstock disk resize NAME --size SIZE\n"
            "       penstock disk limit NAME [--max-iops N] [--max-mib-per-s N]\n"
            "       penstock disk clone NAME NEW_NAME --path FILE [OPTION]...\n"
            "       penstock disk freeze NAME [--timeout SECONDS] -- COMMAND...\n"
            "       penstock disk delete NAME [--remove-file]\n"
            "       penstock disk show [NAME]\n"
            "Changes one disk of a running server, and keeps the result in its state directory.\n"
            "Repeating a command changes nothing. One that contradicts what exists fails.\n\n"
            "create:\n"
            "  --path FILE                a file or a block device\n"
            "  --size SIZE                make the file if it is missing\n"
            "  --block-size 512|4096      the logical block size\n"
            "  --physical-block-size SIZE what hosts align to\n"
            "  --direct                   bypass the page cache\n"
            "  --read-only                for every host\n"
            "  --raw                      serve a file that looks like qcow2 as plain bytes\n"
            "create and limit:\n"
            "  --max-iops N               the most commands in a second, or 0 for no limit\n"
            "  --max-mib-per-s N          the most MiB in a second, or 0 for no limit\n"
            "map:\n"
            "  --lun N                    the LUN or NSID (the one that was free longest)\n"
            "  --read-only                for this host\n"
            "  --from NETWORK             admit the host only from there; may be repeated\n"
            "  --chap-user USER, --chap-secret-file FILE\n"
            "  --mutual-chap-user USER, --mutual-chap-secret-file FILE\n"
            "  --dhchap-secret-file FILE, --mutual-dhchap-secret-file FILE\n"
            "  --replace-access           let those replace the host's earlier ones\n"
            "unmap:\n"
            "  --forget-host              after the host's last disk, stop admitting it\n"
            "clone copies a disk in use, as it is at one moment, to a new file and disk.\n"
            "It takes --path, --direct, --read-only and the limits, as create does.\n"
            "freeze holds and flushes a disk's writes while COMMAND runs, and exits as that does:\n"
            "  --timeout SECONDS          thaw, and fail, after 1 to 20 seconds (10)\n"
            "delete:\n"
            "  --remove-file              also remove the file, and all its data\n"
            "All but freeze:\n" JSON_OPTION_HELP "All:\n" STATE_OPTION_HELP,
    .run = run,
};
