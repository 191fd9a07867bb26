/* Turns the command line of a `disk` or `export` subcommand into a request for the server. The
 * server checks the values, as it does those of a configuration file. */
#pragma once

#include "cli/admin/control.h"

enum argument_kind {
    ARGUMENT_TEXT,
    ARGUMENT_PATH,        /* made absolute */
    ARGUMENT_SECRET_FILE, /* the request gets the secret */
    ARGUMENT_LIST,        /* it may be repeated */
    ARGUMENT_TRUE,        /* these two take no value, and give the text "true" or "false" */
    ARGUMENT_FALSE,
};

struct argument {
    const char *name;   /* an option without its dashes, or an operand in capitals */
    const char *member; /* of the request, with a dot before a member of a member */
    enum argument_kind kind;
    bool is_required;
};

enum { SUBCOMMAND_ARGUMENTS_MAX = 20 };

struct subcommand {
    const char *name;
    struct argument arguments[SUBCOMMAND_ARGUMENTS_MAX + 1];
    /* For one that parses its own command line, in which `argv[0]` is its name. */
    int (*run)(int argc, char **argv);
};

/* Runs the subcommand that `argv[1]` names. The table ends with an entry that has no name. */
int run_subcommand(const struct command *command, const struct subcommand *table, int argc,
                   char **argv);

#define JSON_OPTION_HELP "  --json                     print the result as JSON\n"
