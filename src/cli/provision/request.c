#include "cli/provision/request.h"

#include "base/log.h"
#include "base/secret_file.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OPTION_JSON = OPTION_FIRST_CONTROL, OPTION_FIRST_ARGUMENT };

static bool is_operand(const struct argument *argument) {
    return isupper((unsigned char)argument->name[0]);
}

static const char *dashes_of(const struct argument *argument) {
    return is_operand(argument) ? "" : "--";
}

/* JSON cannot hold other bytes, and an escaped path would name another file. */
static json_t *exact_text(const struct argument *argument, const char *text) {
    json_t *string = json_string(text);
    if (!string || !*text)
        exit_with_usage_error("%s%s must be UTF-8 text, and not empty", dashes_of(argument),
                              argument->name);
    return string;
}

/* Resolves a path as far as its last "..", so that it does not depend on a directory that it only
 * passes through. After a symbolic link, only the kernel knows where ".." leads. Takes it over. */
static json_t *resolve_parents(json_t *path) {
    const char *text = json_string_value(path), *rest = text;
    for (const char *next; (next = strstr(rest, "/../"));)
        rest = next + strlen("/..");
    char *start = strndup(text, (size_t)(rest - text)), directory[PATH_MAX];
    json_t *resolved = start && realpath(start, directory)
                           ? json_sprintf("%s%s", directory[1] ? directory : "", rest)
                           : NULL;
    free(start);
    if (!resolved)
        return path;
    json_decref(path);
    return resolved;
}

static json_t *exact_path(const struct argument *argument, const char *path) {
    json_decref(exact_text(argument, path));
    char directory[PATH_MAX];
    json_t *absolute = path[0] == '/' ? json_string(path)
                       : getcwd(directory, sizeof directory)
                           ? json_sprintf("%s/%s", directory, path)
                           : NULL;
    if (!absolute)
        exit_with_usage_error("cannot name the current directory; give %s%s as an absolute path",
                              dashes_of(argument), argument->name);
    if (strstr(path, "../"))
        return resolve_parents(absolute);
    json_decref(absolute);
    return absolute_path_of(path);
}

static json_t *read_secret(const char *path) {
    struct secret_file file;
    struct error error;
    enum secret_file_result result = secret_file_read(&file, path, SECRET_ALONE, &error);
    json_t *secret = result == SECRET_FILE_GOOD ? json_string(file.secret) : NULL;
    if (result == SECRET_FILE_MALFORMED || (result == SECRET_FILE_GOOD && !secret))
        exit_with_usage_error("%s must hold the secret alone, on one line, in UTF-8", path);
    if (result != SECRET_FILE_GOOD)
        exit_with_usage_error("%s", error.message);
    if (isblank((unsigned char)file.secret[0]) ||
        isblank((unsigned char)file.secret[strlen(file.secret) - 1]))
        exit_with_usage_error("the secret in %s starts or ends with a space; remove it", path);
    if (secret_file_is_public(path))
        log_warning("every user may read the secret in %s; use 'chmod o-r' on it", path);
    explicit_bzero(&file, sizeof file);
    return secret;
}

static json_t *value_of(const struct argument *argument, const char *text) {
    switch (argument->kind) {
    case ARGUMENT_PATH:
        return exact_path(argument, text);
    case ARGUMENT_SECRET_FILE:
        return read_secret(text);
    case ARGUMENT_TRUE:
        return json_string("true");
    case ARGUMENT_FALSE:
        return json_string("false");
    default:
        return exact_text(argument, text);
    }
}

static void take(json_t *object, const struct argument *argument, const char *text) {
    const char *key = argument->member;
    for (const char *dot; (dot = strchr(key, '.')); key = dot + 1) {
        size_t key_bytes = (size_t)(dot - key);
        if (!json_object_getn(object, key, key_bytes))
            json_object_setn_new(object, key, key_bytes, json_object());
        object = json_object_getn(object, key, key_bytes);
    }
    json_t *earlier = json_object_get(object, key), *value = value_of(argument, text);
    if (argument->kind != ARGUMENT_LIST && earlier)
        exit_with_usage_error("--%s is given twice; remove one", argument->name);
    if (earlier)
        json_array_append_new(earlier, value);
    else
        json_object_set_new(object, key,
                            argument->kind == ARGUMENT_LIST ? json_pack("[o]", value) : value);
}

static void list_options(const struct subcommand *subcommand, struct option *options) {
    static const struct option common[] = {
        {"json", no_argument, NULL, OPTION_JSON}, STATE_OPTION, LAST_OPTIONS};
    for (int index = 0; subcommand->arguments[index].name; index++) {
        const struct argument *argument = &subcommand->arguments[index];
        if (!is_operand(argument))
            *options++ = (struct option){
                argument->name, argument->kind < ARGUMENT_TRUE ? required_argument : no_argument,
                NULL, OPTION_FIRST_ARGUMENT + index};
    }
    memcpy(options, common, sizeof common);
}

static json_t *parse(const struct command *command, const struct subcommand *subcommand, int argc,
                     char **argv, bool *wants_json) {
    struct option options[SUBCOMMAND_ARGUMENTS_MAX + 4];
    bool is_given[SUBCOMMAND_ARGUMENTS_MAX] = {false};
    json_t *request =
        json_pack("{so}", "command", json_sprintf("%s %s", command->name, subcommand->name));
    list_options(subcommand, options);
    for (int option; (option = next_control_option(command, argc, argv, options)) != OPTION_END;) {
        *wants_json |= option == OPTION_JSON;
        if (option < OPTION_FIRST_ARGUMENT)
            continue;
        take(request, &subcommand->arguments[option - OPTION_FIRST_ARGUMENT], optarg);
        is_given[option - OPTION_FIRST_ARGUMENT] = true;
    }
    for (size_t index = 0; subcommand->arguments[index].name; index++) {
        const struct argument *argument = &subcommand->arguments[index];
        if (is_operand(argument) && optind < argc)
            take(request, argument, argv[optind++]);
        else if (argument->is_required && !is_given[index])
            exit_with_usage_error("%s %s needs %s%s; see 'penstock %s --help'", command->name,
                                  subcommand->name, dashes_of(argument), argument->name,
                                  command->name);
    }
    if (optind < argc)
        exit_with_usage_error("%s %s has an operand too many; see 'penstock %s --help'",
                              command->name, subcommand->name, command->name);
    return request;
}

/* A failure's message goes to standard error too, as it does without --json. */
static int print_as_json(json_t *reply) {
    if (!json_object_get(reply, "result"))
        json_object_set_new(reply, "result",
                            json_pack("{ss}", "error", json_text_at(reply, "error")));
    json_dumpf(json_object_get(reply, "result"), stdout, JSON_ENSURE_ASCII);
    putchar('\n');
    json_object_del(reply, "lines");
    return control_print_reply(reply);
}

/* Options may come before the subcommand, which this moves in front of them. */
static void put_subcommand_first(int argc, char **argv) {
    int index = 1;
    while (index < argc && argv[index][0] == '-')
        index += strcmp(argv[index], "--state") == 0 ? 2 : 1;
    if (index >= argc)
        return;
    char *name = argv[index];
    memmove((void *)&argv[2], (void *)&argv[1], (size_t)(index - 1) * sizeof *argv);
    argv[1] = name;
}

int run_subcommand(const struct command *command, const struct subcommand *table, int argc,
                   char **argv) {
    static const struct option options[] = {STATE_OPTION, LAST_OPTIONS};
    const struct subcommand *subcommand = table;
    put_subcommand_first(argc, argv);
    while (subcommand->name && (argc < 2 || strcmp(subcommand->name, argv[1]) != 0))
        subcommand++;
    if (!subcommand->name) {
        if (argc == 2)
            next_option(command, argc, argv, options); /* it answers --help */
        exit_with_usage_error("%s needs one of the subcommands that 'penstock %s --help' lists",
                              command->name, command->name);
    }
    if (subcommand->run)
        return subcommand->run(argc - 1, argv + 1);
    bool wants_json = false;
    struct error error;
    json_t *request = parse(command, subcommand, argc - 1, argv + 1, &wants_json),
           *reply = control_call_within(request, 0, &error);
    if (!reply)
        reply = json_pack("{sosi}", "error", json_text(error.message), "status", EXIT_FAILURE);
    return wants_json ? print_as_json(reply) : control_print_reply(reply);
}
