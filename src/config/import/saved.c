#include "config/import/saved.h"

#include <string.h>

json_int_t saved_number(const json_t *object, const char *key, json_int_t otherwise) {
    const json_t *value = json_object_get(object, key);
    const char *text = json_text_at(object, key);
    uint64_t number;
    if (json_is_integer(value))
        return json_integer_value(value);
    if (json_is_real(value) && json_real_value(value) > -1e18 && json_real_value(value) < 1e18)
        return (json_int_t)json_real_value(value);
    if (json_is_true(value) || strcasecmp(text, "true") == 0 || strcasecmp(text, "yes") == 0)
        return 1;
    if (json_is_false(value) || strcasecmp(text, "false") == 0 || strcasecmp(text, "no") == 0)
        return 0;
    if (parse_size(text, &number) || parse_number(text, INT64_MAX, &number))
        return (json_int_t)number;
    return otherwise;
}

struct saved_file {
    struct import *import;
    const struct saved_format *format;
    struct place place;
};

static bool is_list_of_text(const json_t *list) {
    for (size_t index = 0; index < json_array_size(list); index++)
        if (!json_is_string(json_array_get(list, index)))
            return false;
    return json_is_array(list);
}

/* What a member should have been, or NULL if it is that. */
static const char *missed_type(const struct saved_format *format, const json_t *object,
                               const char *key, bool is_text_list) {
    const json_t *member = json_object_get(object, key);
    if (is_text_list && !is_list_of_text(member))
        return "a list of names in quotes";
    if (is_listed(format->object_lists, key) && !json_is_array(member))
        return "a list";
    if (is_listed(format->texts, key) && !json_is_string(member))
        return "text in quotes";
    if (is_listed(format->numbers, key) && saved_number(object, key, INT64_MIN) == INT64_MIN &&
        strcmp(json_text_at(object, key), "-1") != 0)
        return "a number, true or false";
    return NULL;
}

/* A list or table of the wrong type would read as empty, and a wrong flag as its default. Either
 * could admit more than was meant. */
static bool check_types(const struct saved_file *file, json_t *value, const char *path) {
    struct import *import = file->import;
    const char *key;
    json_t *member, *item;
    size_t index;
    if (!json_is_object(value))
        return fail_at(import->error, &file->place, "%s must be an object", path);
    json_object_foreach(value, key, member) {
        if (json_is_null(member))
            continue;
        bool is_text_list = *path && is_listed(file->format->text_lists, key);
        bool has_objects = !is_text_list && is_listed(file->format->object_lists, key);
        const char *type = missed_type(file->format, value, key, is_text_list);
        if (type)
            return fail_at(import->error, &file->place, "%.300s.%s must be %s", path, key, type);
        if (is_listed(file->format->objects, key) &&
            !check_types(file, member, import_format(import, "%.300s.%s", path, key)))
            return false;
        json_array_foreach(has_objects ? member : NULL, index, item) {
            if (!check_types(file, item, import_format(import, "%.300s.%s[%zu]", path, key, index)))
                return false;
        }
    }
    return true;
}

json_t *saved_read(struct import *import, const char *path, const struct saved_format *format) {
    struct saved_file file = {import, format, {.file = path}};
    struct import_lines lines;
    json_error_t problem;
    if (!import_open(import, path, &lines))
        return NULL;
    json_t *saved = json_loads(lines.next, JSON_REJECT_DUPLICATES, &problem);
    if (!saved) {
        char *quotation = strstr(problem.text, " near '"); /* could be a secret */
        if (quotation)
            *quotation = '\0';
        fail_at(import->error, &(struct place){path, (unsigned)problem.line},
                "%s; this must be the JSON that '%s' writes", problem.text, format->command);
        return NULL;
    }
    const char *const *lists = format->main_lists;
    if (!json_object_get(saved, lists[0]) && !json_object_get(saved, lists[1]))
        fail_at(import->error, &file.place, "there are no %s or %s; give the file that '%s' writes",
                lists[0], lists[1], format->command);
    else if (check_types(&file, saved, ""))
        return saved;
    json_decref(saved);
    return NULL;
}
