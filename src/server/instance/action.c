#include "server/instance/action.h"

#include <stdarg.h>
#include <stdio.h>

void action_print(struct action *action, const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    json_array_append_new(action->lines, json_text(line));
}
