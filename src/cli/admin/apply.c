/* `penstock apply`: has a running server take a new configuration. */
#include "cli/admin/control.h"
#include "config/load/load.h"

enum { OPTION_DRY_RUN = OPTION_FIRST_CONTROL, OPTION_FORCE };

static int run(int argc, char **argv) {
    static const struct option options[] = {{"dry-run", no_argument, NULL, OPTION_DRY_RUN},
                                            {"force", no_argument, NULL, OPTION_FORCE},
                                            STATE_OPTION,
                                            LAST_OPTIONS};
    bool is_dry_run = false, is_forced = false;
    for (int option;
         (option = next_control_option(&apply_command, argc, argv, options)) != OPTION_END;) {
        if (option == OPTION_FORCE)
            is_forced = true;
        else
            is_dry_run = true;
    }
    const char *path = control_operand(&apply_command, argc, argv, "FILE");

    /* The server reads the file too, but its warnings go to its own log. */
    struct error error;
    struct config *config = config_reload(path, NULL, &error);
    if (!config)
        return report_failure(EXIT_USAGE, "%s", error.message);
    config_destroy(config);
    return control_print_reply(
        control_call(json_pack("{sssosbsb}", "command", "apply", "file", absolute_path_of(path),
                               "dry_run", is_dry_run, "force", is_forced)));
}

const struct command apply_command = {
    .name = "apply",
    .summary = "change a running server's configuration",
    .help =
        "Usage: penstock apply FILE [OPTION]...\n"
        "Validates FILE, then makes and prints the difference from what is running, or changes\n"
        "nothing. It refuses to remove, shrink, renumber or repoint a disk in use.\n\n"
        "  --dry-run                  only print the difference\n"
        "  --force                    change disks that are in use too\n" STATE_OPTION_HELP,
    .run = run,
};
