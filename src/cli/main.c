/* The `penstock` program: it prepares the process, and runs the subcommand that was named. */
#include "base/log.h"
#include "cli/cli.h"
#include "rdma/verbs/verbs.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const struct command *const commands[] = {
    &info_command,       &copy_command,
    &compare_command,    &bench_command,
    &serve_command,      &check_command,
    &import_command,     &doctor_command,
    &selftest_command,   &status_command,
    &top_command,        &trace_command,
    &clients_command,    &locks_command,
    &apply_command,      &config_command,
    &offline_command,    &online_command,
    &accept_command,     &flush_command,
    &disconnect_command, &reservations_command,
    &restart_command,    &disk_command,
    &export_command,     NULL,
};

static void print_help(FILE *out) {
    (void)fputs("Usage: penstock COMMAND [ARGUMENT]...\n"
                "Serves and reaches storage over RDMA and TCP.\n\nCommands:\n",
                out);
    for (const struct command *const *command = commands; *command; command++)
        (void)fprintf(out, "  %-12s %s\n", (*command)->name, (*command)->summary);
    (void)fputs("\n'penstock help COMMAND' describes a command, and 'penstock --version' gives "
                "the version.\n",
                out);
}

static const struct command *command_named(const char *name) {
    for (const struct command *const *command = commands; *command; command++)
        if (strcmp(name, (*command)->name) == 0)
            return *command;
    exit_with_usage_error("unknown %s '%s': 'penstock --help' lists the commands",
                          name[0] == '-' ? "option" : "command", name);
}

static bool asks_for_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static int run(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    const char *name = argv[1];
    if (asks_for_help(name)) {
        if (argc > 2 && !asks_for_help(argv[2]))
            (void)fputs(command_named(argv[2])->help, stdout);
        else
            print_help(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        puts("penstock " PENSTOCK_VERSION);
        return EXIT_SUCCESS;
    }
    return command_named(name)->run(argc - 1, argv + 1);
}

/* Otherwise the next file to be opened would take a closed stream's number, and get its messages.
 * Input and output get a directory, so that using them still fails, even as /dev/stdout. */
static bool occupy_standard_descriptors(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 &&
            (fd == STDERR_FILENO ? open("/dev/null", O_WRONLY) : open("/", O_RDONLY)) != fd)
            return false;
    return true;
}

int main(int argc, char **argv) {
    if (!occupy_standard_descriptors())
        return EXIT_FAILURE;
    /* A closed socket and a file-size limit are errors to report, not reasons to die. */
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);
    verbs_allow_freeing_after_reset();
    /* Standard output is usually the same stream, and a line of the log must not land inside one of
     * its lines. */
    if (log_detect_journal())
        (void)setvbuf(stdout, NULL, _IOLBF, 0);
    log_set_sink(log_to_standard_error);
    int status = run(argc, argv);
    if (fflush(stdout) != 0 && status == EXIT_SUCCESS)
        return report_failure(EXIT_FAILURE, "cannot write the output: %s", errno_text(errno));
    return status;
}
