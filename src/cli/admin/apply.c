/* `penstock apply`: has a running server take a new configuration. */
#include "cli/admin/control.h"
#include "config/load/load.h"
#include "server/admin/control.h"

#include <string.h>

enum { OPTION_DRY_RUN = OPTION_FIRST_CONTROL, OPTION_FORCE, OPTION_JSON };

struct apply_invocation {
    const char *path;
    bool is_dry_run, is_json, forces_all;
    json_t *forced_disks;
    const char **words_after_force; /* for each --force without "=": the next word, or NULL */
    size_t bare_force_count;
};

static void force_disk(struct apply_invocation *invocation, const char *word) {
    if (!word || !*word)
        exit_with_usage_error("a --force lacks its disk; write each as --force=DISK");
    json_array_append_new(invocation->forced_disks, json_pack("{soso}", "name", json_text(word),
                                                              "path", absolute_path_of(word)));
}

static void take_option(struct apply_invocation *invocation, int option, const char *next_word) {
    if (option == OPTION_DRY_RUN)
        invocation->is_dry_run = true;
    else if (option == OPTION_JSON)
        invocation->is_json = true;
    else if (optarg)
        force_disk(invocation, optarg);
    else
        invocation->words_after_force[invocation->bare_force_count++] =
            next_word && next_word[0] != '-' ? next_word : NULL;
}

static bool follows_force(const struct apply_invocation *invocation, const char *word) {
    for (size_t index = 0; index < invocation->bare_force_count; index++)
        if (invocation->words_after_force[index] == word)
            return true;
    return false;
}

/* The word after --force is a disk or the file. Only the number of operands tells which, and not
 * what exists, so that a mistyped name never forces more than was meant. */
static void take_operands(struct apply_invocation *invocation, int count, char **operands) {
    if (count == 1 && json_array_size(invocation->forced_disks) == 0) {
        invocation->path = operands[0];
        invocation->forces_all = invocation->bare_force_count > 0;
        return;
    }
    int file_count = 0;
    for (int index = 0; index < count; index++) {
        if (!follows_force(invocation, operands[index])) {
            invocation->path = operands[index];
            file_count++;
        }
    }
    if (file_count != 1)
        exit_with_usage_error("apply takes one FILE, and a --force for each DISK; see 'penstock "
                              "apply --help'");
    for (size_t index = 0; index < invocation->bare_force_count; index++)
        force_disk(invocation, invocation->words_after_force[index]);
}

static json_t *refusal(int status, const struct error *error) {
    return json_pack("{sosi}", "error", json_text(error->message), "status", status);
}

/* Returns the server's reply, or one in the same form. */
static json_t *call(const struct apply_invocation *invocation) {
    /* The server reads the file too, but its warnings go to its own log. */
    struct error error;
    struct config *config = config_reload(invocation->path, NULL, &error);
    if (!config)
        return refusal(EXIT_USAGE, &error);
    config_destroy(config);
    json_t *request =
        json_pack("{sssosbsbsO}", "command", "apply", "file", absolute_path_of(invocation->path),
                  "dry_run", invocation->is_dry_run, "force", invocation->forces_all,
                  "forced_disks", invocation->forced_disks);
    if (json_dumpb(request, NULL, 0, JSON_COMPACT) < CONTROL_REQUEST_BYTES_MAX)
        return control_call(request);
    json_decref(request);
    fail(&error, 0,
         "the forced disks' names and paths are over the limit of 16 KiB; use two steps");
    return refusal(EXIT_USAGE, &error);
}

/* Every field is there whatever happened. `reply` is NULL if the server did not answer. */
static int print_json(const struct apply_invocation *invocation, json_t *reply) {
    int status = reply ? (int)json_integer_at(reply, "status") : EXIT_FAILURE;
    const char *error = reply ? json_text_at(reply, "error") : "the server did not answer";
    json_t *report = json_pack("{sbsbsbs[]s[]s[]s[]snsn}", "applied",
                               status == EXIT_SUCCESS && !invocation->is_dry_run, "changed", false,
                               "dry_run", invocation->is_dry_run, "changes", "in_use", "warnings",
                               "problems", "refusal", "error");
    json_object_update(report, json_object_get(reply, "result"));
    if (status != EXIT_SUCCESS)
        json_set_text(report, "error", error);
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    putchar('\n');
    if (reply && status != EXIT_SUCCESS)
        report_failure(status, "%s", error);
    json_decref(report);
    json_decref(reply);
    return status;
}

static int run(int argc, char **argv) {
    static const struct option options[] = {{"dry-run", no_argument, NULL, OPTION_DRY_RUN},
                                            {"force", optional_argument, NULL, OPTION_FORCE},
                                            {"json", no_argument, NULL, OPTION_JSON},
                                            STATE_OPTION,
                                            LAST_OPTIONS};
    static struct apply_invocation invocation; /* static, because a usage error exits */
    invocation.forced_disks = json_array();
    invocation.words_after_force = (const char **)calloc((size_t)argc, sizeof(char *));
    if (!invocation.forced_disks || !invocation.words_after_force)
        return report_failure(EXIT_FAILURE, "there is not enough memory");
    for (int option;
         (option = next_control_option(&apply_command, argc, argv, options)) != OPTION_END;)
        take_option(&invocation, option, argv[optind]);
    take_operands(&invocation, argc - optind, argv + optind);
    json_t *reply = call(&invocation);
    json_decref(invocation.forced_disks);
    free((void *)invocation.words_after_force);
    return invocation.is_json ? print_json(&invocation, reply) : control_print_reply(reply);
}

const struct command apply_command = {
    .name = "apply",
    .summary = "change a running server's configuration",
    .help =
        "Usage: penstock apply FILE [OPTION]...\n"
        "Validates FILE, then makes and prints the difference from what is running, or changes\n"
        "nothing. It refuses to remove, shrink, renumber or repoint a disk in use.\n\n"
        "  --dry-run                  only print the difference\n"
        "  --force DISK               change this disk even if it is in use; may repeat. In a\n"
        "                             script, write --force=DISK\n"
        "  --force                    change every disk that is in use\n"
        "  --json                     report as JSON\n" STATE_OPTION_HELP,
    .run = run,
};
