/* Builds an outline from libyaml's events. This is the only place that parses YAML. */
#include "config/load/outline.h"

#include "config/schema.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

enum { DEPTH_MAX = 16, ANCHORS_MAX = 1024 };

struct anchor {
    struct setting name;
    uint32_t node;
};

struct outline_builder {
    const char *file;
    struct error *error;
    struct arena *scratch; /* for the nodes and the anchors */
    struct outline_node *nodes;
    uint32_t node_count, open_nodes[DEPTH_MAX], depth;
    char *text;
    size_t text_bytes, text_capacity_bytes;
    struct setting_set anchors;
    size_t anchor_count, event_count;
    bool has_document;
};

static struct place place_at(const struct outline_builder *builder, yaml_mark_t mark) {
    return (struct place){builder->file, (unsigned)mark.line + 1};
}

static bool explain_syntax(const struct outline_builder *builder, const yaml_parser_t *parser,
                           const char *text) {
    struct error *error = builder->error;
    struct place place = place_at(builder, parser->problem_mark);
    if (parser->error == YAML_MEMORY_ERROR)
        return fail_for_memory(error);
    if (parser->error == YAML_READER_ERROR) {
        for (size_t offset = 0; offset < parser->problem_offset; offset++)
            place.line += text[offset] == '\n';
        return fail_at(error, &place, "%s; save the file as UTF-8 text", parser->problem);
    }
    char context[128] = "";
    const char *hint = strstr(text, "\xc2\xa0") ? "replace the no-break spaces, " : "";
    if (parser->context)
        (void)snprintf(context, sizeof context, " (%s from line %zu)", parser->context,
                       parser->context_mark.line + 1);
    return fail_at(
        error, &place,
        "this is not valid YAML: %s%s; %sindent with spaces and not tabs, close brackets "
        "and quotes, and put quotes around a value that holds any of * @ : # [ ] ,",
        parser->problem, context, hint);
}

static bool refuse(const struct outline_builder *builder, const yaml_event_t *event,
                   const char *message) {
    struct place place = place_at(builder, event->start_mark);
    return fail_at(builder->error, &place, "%s", message);
}

static bool add_anchor(struct outline_builder *builder, const yaml_event_t *event,
                       const yaml_char_t *name) {
    if (++builder->anchor_count > ANCHORS_MAX)
        return refuse(builder, event,
                      "there are more than 1024 anchors, which is the limit; remove some");
    struct anchor *anchor = arena_array(builder->scratch, 1, sizeof *anchor);
    const char *text = arena_format(builder->scratch, "%s", name);
    if (!anchor || !text)
        return fail_for_memory(builder->error);
    *anchor = (struct anchor){{.text = text}, builder->node_count};
    /* The name is not quoted, because it may be a secret that starts with '&'. */
    if (setting_set_find(&builder->anchors, &anchor->name))
        return refuse(builder, event,
                      "this anchor is defined twice; rename one, or put quotes around a value that "
                      "starts with &");
    return setting_set_add(&builder->anchors, &anchor->name, builder->error);
}

static bool add_node(struct outline_builder *builder, const yaml_event_t *event,
                     const yaml_char_t *anchor, struct outline_node node) {
    if (anchor && !add_anchor(builder, event, anchor))
        return false;
    builder->nodes =
        arena_resize(builder->scratch, builder->nodes, (builder->node_count + 1) * sizeof node);
    if (!builder->nodes)
        return fail_for_memory(builder->error);
    if (builder->depth > 0)
        builder->nodes[builder->open_nodes[builder->depth - 1]].length++;
    node.line = place_at(builder, event->start_mark).line;
    builder->nodes[builder->node_count++] = node;
    return true;
}

/* Every empty scalar points at the terminator at the start of the text. */
static bool add_scalar(struct outline_builder *builder, const yaml_event_t *event) {
    size_t length_bytes = event->data.scalar.length;
    struct outline_node node = {.kind = OUTLINE_SCALAR,
                                .is_plain = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE,
                                .length = (uint32_t)length_bytes};
    if (length_bytes > 0) {
        if (length_bytes >= builder->text_capacity_bytes - builder->text_bytes)
            return fail_for_memory(builder->error);
        node.reference = (uint32_t)builder->text_bytes;
        memcpy(builder->text + node.reference, event->data.scalar.value, length_bytes);
        builder->text[node.reference + length_bytes] = '\0';
        builder->text_bytes += length_bytes + 1;
    }
    return add_node(builder, event, event->data.scalar.anchor, node);
}

static bool add_alias(struct outline_builder *builder, const yaml_event_t *event) {
    const struct setting *name = setting_set_find(
        &builder->anchors, &(struct setting){.text = (const char *)event->data.alias.anchor});
    if (!name)
        return refuse(builder, event,
                      "this alias names no earlier anchor; put quotes around a value that starts "
                      "with *");
    return add_node(
        builder, event, NULL,
        (struct outline_node){.kind = OUTLINE_ALIAS,
                              .reference = container_of(name, struct anchor, name)->node});
}

static bool open_node(struct outline_builder *builder, const yaml_event_t *event,
                      const yaml_char_t *anchor, uint8_t kind) {
    if (builder->depth == DEPTH_MAX)
        return refuse(builder, event,
                      "this is nested more than 16 deep, which is the limit; check the brackets");
    if (!add_node(builder, event, anchor, (struct outline_node){.kind = kind}))
        return false;
    builder->open_nodes[builder->depth++] = builder->node_count - 1;
    return true;
}

static bool take_event(struct outline_builder *builder, const yaml_event_t *event) {
    if (++builder->event_count > SCHEMA_VALUES_MAX)
        return refuse(builder, event,
                      "the file has over a million values, which is the limit; split it with "
                      "include");
    switch (event->type) {
    case YAML_DOCUMENT_START_EVENT:
        if (builder->has_document)
            return refuse(builder, event, "a second document starts here; remove the '---' line");
        builder->has_document = true;
        return true;
    case YAML_SCALAR_EVENT:
        return add_scalar(builder, event);
    case YAML_ALIAS_EVENT:
        return add_alias(builder, event);
    case YAML_SEQUENCE_START_EVENT:
        return open_node(builder, event, event->data.sequence_start.anchor, OUTLINE_LIST);
    case YAML_MAPPING_START_EVENT:
        return open_node(builder, event, event->data.mapping_start.anchor, OUTLINE_MAPPING);
    case YAML_SEQUENCE_END_EVENT:
    case YAML_MAPPING_END_EVENT:
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): libyaml ends only what it began
        builder->nodes[builder->open_nodes[--builder->depth]].reference = builder->node_count;
        return true;
    default:
        return true;
    }
}

static bool build(struct outline_builder *builder, const char *text, size_t length_bytes) {
    yaml_parser_t parser;
    if (!yaml_parser_initialize(&parser))
        return fail_for_memory(builder->error);
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, length_bytes);
    builder->text[builder->text_bytes++] = '\0';
    bool is_valid = true;
    for (bool has_more = true; is_valid && has_more;) {
        yaml_event_t event;
        if (!yaml_parser_parse(&parser, &event)) {
            is_valid = explain_syntax(builder, &parser, text);
            break;
        }
        is_valid = take_event(builder, &event);
        has_more = event.type != YAML_STREAM_END_EVENT;
        yaml_event_delete(&event);
    }
    yaml_parser_delete(&parser);
    return is_valid;
}

static struct outline *pack(const struct outline_builder *builder, struct arena *arena) {
    size_t nodes_bytes = builder->node_count * sizeof *builder->nodes;
    size_t size_bytes = sizeof(struct outline) + nodes_bytes + builder->text_bytes;
    struct outline *outline = arena_array(arena, 1, size_bytes);
    if (!outline) {
        fail_for_memory(builder->error);
        return NULL;
    }
    outline->size_bytes = size_bytes;
    outline->node_count = builder->node_count;
    if (builder->nodes)
        memcpy(outline->nodes, builder->nodes, nodes_bytes);
    memcpy(&outline->nodes[outline->node_count], builder->text, builder->text_bytes);
    return outline;
}

struct outline *outline_parse(struct arena *arena, const char *file, const char *text,
                              size_t length_bytes, struct error *error) {
    /* An escape or UTF-16 turns two bytes into at most three, and a scalar gains a terminator. */
    size_t capacity_bytes = 3 * length_bytes + 1;
    struct outline_builder builder = {.file = file,
                                      .error = error,
                                      .scratch = arena_create(),
                                      .text = malloc(capacity_bytes),
                                      .text_capacity_bytes = capacity_bytes,
                                      .anchors.compare = compare_settings};
    struct outline *outline = NULL;
    if (!builder.scratch || !builder.text)
        fail_for_memory(error);
    else if (build(&builder, text, length_bytes))
        outline = pack(&builder, arena);
    setting_set_clear(&builder.anchors);
    if (builder.scratch)
        arena_destroy(builder.scratch);
    if (builder.text)
        explicit_bzero(builder.text, builder.text_bytes);
    free(builder.text);
    return outline;
}
