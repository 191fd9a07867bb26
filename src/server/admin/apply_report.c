/* Gives what `apply` has to say both as lines for a person and as a result for a script. */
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
