/* Reads single values from LIO's file, in whichever form its version wrote them. */
#include "config/import/lio.h"

#include <string.h>

json_int_t lio_attribute(const json_t *object, const char *key, json_int_t otherwise) {
    return saved_number(json_object_get(object, "attributes"), key, otherwise);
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
