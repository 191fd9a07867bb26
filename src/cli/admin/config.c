/* `penstock config`: prints a running server's configuration. */
#include "base/log.h"
#include "cli/admin/control.h"

#include <errno.h>

enum { OPTION_SECRETS = OPTION_FIRST_CONTROL };

static int run(int argc, char **argv) {
    static const struct option options[] = {
        {"secrets", no_argument, NULL, OPTION_SECRETS}, STATE_OPTION, LAST_OPTIONS};
    bool has_secrets = false;
    while (next_control_option(&config_command, argc, argv, options) != OPTION_END)
        has_secrets = true;
    control_operand(&config_command, argc, argv, NULL);
    json_t *reply = control_call(json_pack("{sssb}", "command", "config", "secrets", has_secrets));
    if (!reply)
        return EXIT_FAILURE;
    size_t index;
    json_t *line;
    json_array_foreach(json_object_get(reply, "lines"), index, line) {
        log_warning("%s", json_string_value(line));
    }
    int status = (int)json_integer_at(reply, "status");
    if (status != EXIT_SUCCESS)
        report_failure(status, "%s", json_text_at(reply, "error"));
    else if (fputs(json_text_at(reply, "result"), stdout) == EOF)
        status = report_failure(EXIT_FAILURE, "cannot write the output: %s", errno_text(errno));
    json_decref(reply);
    return status;
}

const struct command config_command = {
    .name = "config",
    .summary = "print a running server's configuration",
    .help = "Usage: penstock config [OPTION]...\n"
            "Prints everything that the server is running as one file for 'serve --config', with\n"
            "absolute paths and the disks' identities. A secret's file is named. Any other secret\n"
            "is marked as withheld, and a server that runs the result lets nobody in with it.\n\n"
            "  --secrets                  write out every secret\n" STATE_OPTION_HELP,
    .run = run,
};
