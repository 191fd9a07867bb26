/* The memory of an import, and its notes of what was left out or changed. */
#include "config/import/builder.h"

#include <err.h>
#include <stdarg.h>
#include <stdlib.h>

enum { NOTE_BYTES_MAX = 1024 };

/* Carrying on without some part, such as a secret, could admit hosts that must stay out. */
static void *or_exit(void *memory) {
    if (!memory)
        errx(EXIT_FAILURE, "out of memory");
    return memory;
}

static void *allocate_or_exit(size_t size_bytes) {
    return or_exit(malloc(size_bytes));
}

struct import *import_create(struct error *error) {
    json_set_alloc_funcs(allocate_or_exit, free);
    struct import *import = allocate_or_exit(sizeof *import);
    *import = (struct import){.arena = or_exit(arena_create()),
                              .error = error,
                              .config = json_pack("{s:i}", "version", 1),
                              .notes = json_array(),
                              .mappings_noun = "LUNs",
                              .taken = json_object()};
    return import;
}

void import_destroy(struct import *import) {
    json_decref(import->config);
    json_decref(import->notes);
    json_decref(import->taken);
    arena_destroy(import->arena);
    free(import);
}

void *import_array(struct import *import, size_t count, size_t element_bytes) {
    return or_exit(arena_array(import->arena, count, element_bytes));
}

char *import_format(struct import *import, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = arena_format_list(import->arena, format, arguments);
    va_end(arguments);
    return or_exit(text);
}

/* YAML ends a comment at U+2028 and U+2029 too, so notes keep to ASCII. */
static json_t *ascii_string(const char *text) {
    char ascii[4 * NOTE_BYTES_MAX], *end = ascii;
    for (const uint8_t *byte = (const uint8_t *)text; *byte; byte++)
        end += sprintf(end, *byte >= ' ' && *byte <= '~' ? "%c" : "\\x%02x", *byte);
    return json_stringn(ascii, (size_t)(end - ascii));
}

static void add_note(struct import *import, const char *kind, const struct place *place,
                     const char *format, va_list arguments) {
    char note[NOTE_BYTES_MAX];
    int length;
    if (!place)
        length = sprintf(note, "%s: ", kind);
    else if (place->line)
        length = sprintf(note, "%s: %.300s:%u: ", kind, place->file, place->line);
    else
        length = sprintf(note, "%s: %.300s: ", kind, place->file);
    (void)vsnprintf(note + length, sizeof note - (size_t)length, format, arguments);
    json_array_append_new(import->notes, ascii_string(note));
}

void import_omit(struct import *import, const struct place *place, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_note(import, "omitted", place, format, arguments);
    va_end(arguments);
    import->omission_count++;
}

void import_warn(struct import *import, const struct place *place, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add_note(import, "warning", place, format, arguments);
    va_end(arguments);
}

void import_warn_of_reservations(struct import *import) {
    import_warn(import, NULL,
                "persistent reservations are not in the file, and do not move; stop clusters that "
                "hold them, and let them register again");
}

bool import_claim(struct import *import, const char *kind, const char *value) {
    const char *key = import_format(import, "%s %s", kind, value);
    return !json_object_get(import->taken, key) &&
           json_object_set_new_nocheck(import->taken, key, json_true()) == 0;
}
