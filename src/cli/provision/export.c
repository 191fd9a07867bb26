/* `penstock export`: provisions one NFS export of a running server. */
#include "cli/provision/request.h"

/* clang-format off */
static const struct subcommand subcommands[] = {
    {.name = "add", .arguments = {
        {"PATH", "settings.path", ARGUMENT_PATH, true},
        {"client", "clients", ARGUMENT_LIST, true},
        {"read-only", "rights.read_only", ARGUMENT_TRUE, false},
        {"no-root-squash", "rights.root_squash", ARGUMENT_FALSE, false},
        {"all-squash", "rights.all_squash", ARGUMENT_TRUE, false},
        {"anonuid", "rights.anonuid", ARGUMENT_TEXT, false},
        {"anongid", "rights.anongid", ARGUMENT_TEXT, false},
        {"insecure", "rights.secure", ARGUMENT_FALSE, false},
        {"name", "settings.name", ARGUMENT_TEXT, false},
        {"listen", "settings.listen", ARGUMENT_LIST, false},
        {"fsid", "settings.fsid", ARGUMENT_TEXT, false},
        {"crossmnt", "settings.crossmnt", ARGUMENT_TRUE, false},
        {"manage-gids", "settings.manage_gids", ARGUMENT_TRUE, false},
        {"replace-access", "replace_access", ARGUMENT_TRUE, false}}},
    {.name = "remove", .arguments = {
        {"PATH", "settings.path", ARGUMENT_PATH, true},
        {"client", "clients", ARGUMENT_LIST, false}}},
    {.name = "show", .arguments = {{"PATH", "settings.path", ARGUMENT_PATH, false}}},
    {.name = NULL},
};
/* clang-format on */

static int run(int argc, char **argv) {
    return run_subcommand(&export_command, subcommands, argc, argv);
}

const struct command export_command = {
    .name = "export",
    .summary = "add or remove one NFS export",
    .help = "Usage: penstock export add PATH --client WHO [OPTION]...\n"
            "       penstock export remove PATH [--client WHO]\n"
            "       penstock export show [PATH]\n"
            "Changes one export of a running server, and keeps the result in its state directory.\n"
            "Repeating a command changes nothing. One that contradicts what exists fails.\n\n"
            "  --client WHO               an address, a network, a host's name, a wildcard,\n"
            "                             @NETGROUP, or * for anyone; may be repeated\n"
            "add, for these clients:\n"
            "  --read-only                refuse their changes\n"
            "  --no-root-squash           let them act as root\n"
            "  --all-squash               treat every user as the anonymous one\n"
            "  --anonuid N, --anongid N   the anonymous user's ids (65534)\n"
            "  --insecure                 admit any source port\n"
            "  --replace-access           replace their earlier options\n"
            "add, for the export:\n"
            "  --name PATH                what clients mount\n"
            "  --listen ADDRESS           serve it only there; may be repeated\n"
            "  --fsid TEXT                what identifies it in file handles\n"
            "  --crossmnt                 also serve the file systems mounted below it\n"
            "  --manage-gids              take users' groups from this machine\n"
            "All:\n" JSON_OPTION_HELP STATE_OPTION_HELP,
    .run = run,
};
