/* `penstock restart`: has a running server replace its program with the one that is installed. */
#include "cli/admin/control.h"

enum { OPTION_FORCE = OPTION_FIRST_CONTROL };

static int run(int argc, char **argv) {
    static const struct option options[] = {
        {"force", no_argument, NULL, OPTION_FORCE}, STATE_OPTION, LAST_OPTIONS};
    bool is_forced = false;
    while (next_control_option(&restart_command, argc, argv, options) != OPTION_END)
        is_forced = true;
    control_operand(&restart_command, argc, argv, NULL);
    return control_print_reply(
        control_call(json_pack("{sssb}", "command", "restart", "force", is_forced)));
}

const struct command restart_command = {
    .name = "restart",
    .summary = "make a running server run the newly installed program",
    .help = "Usage: penstock restart [OPTION]...\n"
            "Makes the server run the program that is now at the path from which it was started,\n"
            "with the same process id and options, and without closing its TCP ports. That\n"
            "program first checks the configuration and the state, and if they fail the old one\n"
            "carries on. Changes in the configuration file are applied, as by 'penstock apply'.\n"
            "It returns once the new program serves, and prints its version.\n\n"
            "  --force                    restart even if that loses a RAM disk's content, or\n"
            "                             reservations that hosts did not ask to "
            "persist\n" STATE_OPTION_HELP,
    .run = run,
};
