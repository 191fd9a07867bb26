/* Helpers for jansson that are safe for text from users and peers, and for missing members. */
#pragma once

#include "base/text.h"

#include <jansson.h>

/* A string, or null for NULL. Text that is not UTF-8 is escaped, and may be cut. */
static inline json_t *json_text(const char *text) {
    json_t *string = text ? json_string(text) : json_null();
    if (string)
        return string;
    char escaped[4096];
    text_escape(escaped, sizeof escaped, text);
    return json_string(escaped);
}

/* A member of an object; "" and 0 if it is missing or of another type. */
static inline const char *json_text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline json_int_t json_integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* Without memory these leave the member out. */
static inline void json_set_text(json_t *object, const char *key, const char *text) {
    json_object_set_new(object, key, json_text(text));
}

static inline void json_set_count(json_t *object, const char *key, uint64_t count) {
    json_object_set_new(object, key, json_integer((json_int_t)count));
}
