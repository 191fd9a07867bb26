/* Reads single values from LIO's file, in whichever form its version wrote them. */
#include "base/text.h"
#include "config/import/lio.h"

#include <string.h>

json_int_t lio_number(const json_t *object, const char *key, json_int_t otherwise) {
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

json_int_t lio_attribute(const json_t *object, const char *key, json_int_t otherwise) {
    return lio_number(json_object_get(object, "attributes"), key, otherwise);
}

/* LIO takes anything that starts with NULL as not set. */
static const char *credential(struct lio *lio, const json_t *object, const char *prefix,
                              const char *key) {
    const char *text = json_text_at(object, import_format(lio->import, "%s%s", prefix, key));
    return strncmp(text, "NULL", strlen("NULL")) == 0 ? "" : text;
}

json_t *lio_account(struct lio *lio, const json_t *object, const char *prefix) {
    return import_account(credential(lio, object, prefix, "userid"),
                          credential(lio, object, prefix, "password"));
}
