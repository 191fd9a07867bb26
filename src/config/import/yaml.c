/* Writes a JSON tree as YAML. Text is always quoted, so that no reader takes it for anything else.
 */
#include "config/import/builder.h"

#include <string.h>
#include <yaml.h>

enum { FLOW_MEMBERS_MAX = 4 };

static bool emit_scalar(yaml_emitter_t *emitter, const char *text, yaml_scalar_style_t style) {
    yaml_event_t event;
    return yaml_scalar_event_initialize(&event, NULL, NULL, (yaml_char_t *)text, -1, 1, 1, style) &&
           yaml_emitter_emit(emitter, &event);
}

static bool is_collection(const json_t *value) {
    return json_is_object(value) || json_is_array(value);
}

/* A portal, a LUN or an account fits one line. */
static bool fits_a_line(json_t *object) {
    const char *key;
    json_t *member;
    if (json_object_get(object, "listen"))
        return true;
    json_object_foreach(object, key, member) {
        if (is_collection(member))
            return false;
    }
    return json_object_size(object) <= FLOW_MEMBERS_MAX;
}

static bool emit_value(yaml_emitter_t *emitter, json_t *value);

static bool emit_mapping(yaml_emitter_t *emitter, json_t *object, bool on_one_line) {
    yaml_event_t event;
    const char *key;
    json_t *member;
    if (!yaml_mapping_start_event_initialize(&event, NULL, NULL, 1,
                                             on_one_line ? YAML_FLOW_MAPPING_STYLE
                                                         : YAML_BLOCK_MAPPING_STYLE) ||
        !yaml_emitter_emit(emitter, &event))
        return false;
    json_object_foreach(object, key, member) {
        if (!emit_scalar(emitter, key, YAML_PLAIN_SCALAR_STYLE) || !emit_value(emitter, member))
            return false;
    }
    return yaml_mapping_end_event_initialize(&event) && yaml_emitter_emit(emitter, &event);
}

static bool emit_sequence(yaml_emitter_t *emitter, json_t *array) {
    yaml_event_t event;
    size_t index;
    json_t *item;
    if (!yaml_sequence_start_event_initialize(&event, NULL, NULL, 1,
                                              is_collection(json_array_get(array, 0))
                                                  ? YAML_BLOCK_SEQUENCE_STYLE
                                                  : YAML_FLOW_SEQUENCE_STYLE) ||
        !yaml_emitter_emit(emitter, &event))
        return false;
    json_array_foreach(array, index, item) {
        if (!emit_value(emitter, item))
            return false;
    }
    return yaml_sequence_end_event_initialize(&event) && yaml_emitter_emit(emitter, &event);
}

static bool emit_value(yaml_emitter_t *emitter, json_t *value) {
    char number[24];
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        return emit_mapping(emitter, value, fits_a_line(value));
    case JSON_ARRAY:
        return emit_sequence(emitter, value);
    case JSON_STRING:
        return emit_scalar(emitter, json_string_value(value), YAML_DOUBLE_QUOTED_SCALAR_STYLE);
    case JSON_INTEGER:
        (void)sprintf(number, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
        return emit_scalar(emitter, number, YAML_PLAIN_SCALAR_STYLE);
    default:
        return emit_scalar(emitter, json_is_true(value) ? "true" : "false",
                           YAML_PLAIN_SCALAR_STYLE);
    }
}

bool import_write_yaml(json_t *document, FILE *out) {
    yaml_emitter_t emitter;
    yaml_event_t event;
    if (!yaml_emitter_initialize(&emitter))
        return false;
    yaml_emitter_set_output_file(&emitter, out);
    yaml_emitter_set_width(&emitter, -1);
    bool written = yaml_emitter_open(&emitter) &&
                   yaml_document_start_event_initialize(&event, NULL, NULL, NULL, 1) &&
                   yaml_emitter_emit(&emitter, &event) && emit_mapping(&emitter, document, false) &&
                   yaml_document_end_event_initialize(&event, 1) &&
                   yaml_emitter_emit(&emitter, &event) && yaml_emitter_close(&emitter) &&
                   yaml_emitter_flush(&emitter);
    yaml_emitter_delete(&emitter);
    return written;
}
