/* Gives what `apply` has to say both as lines for a person and as a result for a script. */
#include "config/provision/merge.h"
#include "config/validate/validate.h"
#include "server/admin/apply.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool apply_start_report(struct action *action) {
    action->result = json_pack("{s[]s[]s[]s[]}", "changes", "in_use", "warnings", "problems");
    return action->result || fail_for_memory(&action->error);
}

void apply_report(struct action *action, const char *list, const char *format, ...) {
    char text[1000];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    action_print(action, "! %s%s", strcmp(list, "warnings") == 0 ? "warning: " : "", text);
    json_array_append_new(json_object_get(action->result, list), json_text(text));
}

static bool names_host(const struct config_target *target, const char *name) {
    for (size_t index = 0; target && index < target->initiators_count; index++)
        if (host_rule_has_name(&target->initiators[index].rule, name))
            return true;
    return false;
}

static bool has_entry_for(const struct config *config, const struct provision_key *key) {
    if (key->kind == PROVISION_DISK)
        return config_find_disk(config, key->name, SIZE_MAX);
    if (key->kind == PROVISION_HOST)
        return names_host(config_find_target(config, key->target), key->name);
    for (size_t index = 0; index < config->exports_count; index++)
        if (strcmp(config->exports[index].path.text, key->name) == 0)
            return true;
    return false;
}

static void report_warning(void *action, const char *warning) {
    apply_report(action, "warnings", "%s", warning);
}

void apply_warn_of_records(struct action *action, const struct generation *next) {
    static const struct {
        const char *noun, *command;
    } words[PROVISION_KINDS] = {[PROVISION_DISK] = {"disk", "disk delete"},
                                [PROVISION_HOST] = {"host", "disk unmap"},
                                [PROVISION_EXPORT] = {"export", "export remove"}};
    for (unsigned kind = 0; kind < PROVISION_KINDS; kind++) {
        for (size_t index = 0; index < next->provisions->counts[kind]; index++) {
            const struct provision *record = next->provisions->lists[kind][index];
            const struct provision_key *key = &record->key;
            if (!record->extends_file && has_entry_for(action->server->generation->base, key) &&
                !has_entry_for(next->base, key))
                apply_report(action, "warnings",
                             "the %s '%s' is still served, because a command added it; to end "
                             "that, use 'penstock %s'",
                             words[kind].noun, key->name, words[kind].command);
        }
    }
    config_report_closed(next->config, report_warning, action);
}
