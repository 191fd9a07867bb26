/* `penstock check`: validates a configuration file. */
#include "cli/cli.h"
#include "config/load/load.h"
#include "config/validate/validate.h"

#include <stdio.h>

static const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

static int run(int argc, char **argv) {
    static const struct option options[] = {LAST_OPTIONS};
    while (next_option(&check_command, argc, argv, options) != OPTION_END)
        continue;
    if (argc - optind != 1)
        exit_with_usage_error("check takes one file, as in 'penstock check penstock.yaml'");
    struct error error;
    struct config *config = config_load(argv[optind], &error);
    if (!config)
        return report_failure(EXIT_USAGE, "%s", error.message);
    config_report_closed(config, config_log_warning, NULL);
    printf("valid: %zu disk%s, %zu target%s, %zu export%s", config->disks_count,
           plural(config->disks_count), config->targets_count, plural(config->targets_count),
           config->exports_count, plural(config->exports_count));
    if (config->subsystems_count > 0)
        printf(", %zu subsystem%s", config->subsystems_count, plural(config->subsystems_count));
    putchar('\n');
    config_destroy(config);
    return EXIT_SUCCESS;
}

const struct command check_command = {
    .name = "check",
    .summary = "validate a configuration file",
    .help = "Usage: penstock check FILE\n"
            "Validates a configuration and the files that it includes, without touching a disk or\n"
            "a port. A mistake is reported with its line and cure, and the exit status is 2.\n",
    .run = run,
};
