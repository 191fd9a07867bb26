/* Parsing options, and reporting failures, for every subcommand. */
#include "base/log.h"
#include "base/text.h"
#include "cli/cli.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void print_message(const char *format, va_list arguments) {
    char message[1024], escaped[2048];
    (void)vsnprintf(message, sizeof message, format, arguments);
    text_escape(escaped, sizeof escaped, message);
    (void)fprintf(stderr, "%spenstock: %s\n", log_priority(LOG_LEVEL_ERROR), escaped);
}

void exit_with_usage_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    exit(EXIT_USAGE);
}

int report_failure(int exit_status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    return exit_status;
}

static _Noreturn void refuse_option(const struct command *command, const char *word) {
    /* The value is left out, because it may be a secret. */
    exit_with_usage_error("unknown option '%.*s': 'penstock %s --help' lists the options",
                          (int)strcspn(word, "="), word, command->name);
}

int next_option(const struct command *command, int argc, char **argv,
                const struct option *options) {
    int index = -1;
    int option = getopt_long(argc, argv, ":h", options, &index);
    if (option == ':')
        exit_with_usage_error("%s needs a value: see 'penstock %s --help'", argv[optind - 1],
                              command->name);
    if (option == '?' && optopt > 0 && optopt < OPTION_RDMA)
        refuse_option(command, (char[]){'-', (char)optopt, '\0'});
    if (option == '?' && optopt > 0)
        exit_with_usage_error("'%s': this option takes no value", argv[optind - 1]);
    if (option == '?')
        refuse_option(command, argv[optind - 1]);
    if (option == OPTION_HELP) {
        (void)fputs(command->help, stdout);
        exit(EXIT_SUCCESS);
    }
    /* getopt_long takes an abbreviation, so the word is compared with the whole name. */
    if (index >= 0) {
        const char *word = argv[optind - (optarg == argv[optind - 1] ? 2 : 1)];
        if (strcspn(word + 2, "=") != strlen(options[index].name))
            refuse_option(command, word);
    }
    return option;
}

void take_rdma_option(struct rdma_options *rdma, int option, const char *value) {
    struct error error;
    bool taken;
    if (option == OPTION_RDMA)
        taken = rdma_parse_mode(rdma, value, &error);
    else if (option == OPTION_RDMA_PROFILE)
        taken = rdma_parse_profile(rdma, value, &error);
    else
        taken = rdma_parse_mpa_crc(rdma, value, &error);
    if (!taken)
        exit_with_usage_error("%s", error.message);
}

uint64_t number_option(const char *flag, const char *value, uint64_t least, uint64_t most) {
    uint64_t number;
    if (!parse_number(value, most, &number) || number < least)
        exit_with_usage_error("%s takes a number from %" PRIu64 " to %" PRIu64 ", not '%s'", flag,
                              least, most, value);
    return number;
}

uint64_t size_option(const char *flag, const char *value) {
    uint64_t size_bytes;
    if (!parse_size(value, &size_bytes))
        exit_with_usage_error("%s takes a size such as 4k, 16M or 1G, not '%s'", flag, value);
    return size_bytes;
}

size_t choice_option(const char *flag, const char *value, const char *const *choices,
                     size_t count) {
    char listing[256] = "";
    for (size_t index = 0; index < count; index++) {
        if (strcasecmp(value, choices[index]) == 0)
            return index;
        size_t used_bytes = strlen(listing);
        (void)snprintf(listing + used_bytes, sizeof listing - used_bytes, "%s%s",
                       index > 0 ? ", " : "", choices[index]);
    }
    exit_with_usage_error("%s takes one of %s, not '%s'", flag, listing, value);
}
