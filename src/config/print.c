/* Prints by the schema, so a new key needs nothing here. The server prints its configuration at
 * each `apply`, and libyaml's emitter, which allocates for each value, is too slow for that. */
#include "config/print.h"

#include "config/schema.h"

#include <errno.h>
#include <limits.h>
#include <openssl/asn1.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The schema bounds the depth of the recursion here. */
/* NOLINTBEGIN(misc-no-recursion) */

/* It runs twice: first without `text`, to measure and to find any failure. */
struct printer {
    char *text;
    size_t length_bytes, value_count;
    enum print_secrets secrets;
    struct error *error;
    bool has_failed;
};

static void put_bytes(struct printer *printer, const char *bytes, size_t length_bytes) {
    if (printer->text)
        memcpy(printer->text + printer->length_bytes, bytes, length_bytes);
    printer->length_bytes += length_bytes;
}

static void put(struct printer *printer, const char *text) {
    put_bytes(printer, text, strlen(text));
}

static void start_line(struct printer *printer, unsigned depth) {
    put(printer, "\n");
    while (depth-- > 0)
        put(printer, "  ");
}

static bool needs_no_escape(char character) {
    return character >= ' ' && character <= '~' && character != '"' && character != '\\';
}

/* For the inside of double quotes. False unless the text is UTF-8. */
static bool put_escaped(struct printer *printer, const char *text) {
    for (;;) {
        const char *start = text;
        while (needs_no_escape(*text))
            text++;
        put_bytes(printer, start, (size_t)(text - start));
        if (!*text)
            return true;
        unsigned long code;
        int length = UTF8_getc((const unsigned char *)text, (int)strnlen(text, 4), &code);
        if (length <= 0 || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff))
            return false;
        char escape[24];
        (void)snprintf(escape, sizeof escape,
                       code == '"' || code == '\\' ? "\\%c"
                       : code <= 0xffff            ? "\\u%04x"
                                                   : "\\U%08x",
                       (unsigned)code);
        put(printer, escape);
        text += length;
    }
}

/* Every reader of YAML takes this for the number that it spells. */
static bool is_small_number(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return !text[digits] && digits > 0 && digits < 10 && (text[0] != '0' || digits == 1);
}

/* The value is left out of messages, because it may be a secret. */
static void refuse_setting(struct printer *printer, const struct field *field,
                           const struct setting *setting, int code, const char *problem) {
    fail_at(printer->error, &setting->place, "a %s %s, so a configuration file cannot hold it",
            field->key, problem);
    printer->error->code = code;
    printer->has_failed = true;
}

static void put_setting(struct printer *printer, const struct field *field,
                        const struct setting *setting) {
    const char *text = field_text(field, setting);
    printer->value_count++;
    if (field->is_flag || (!field->is_path && is_small_number(text))) {
        put(printer, text);
        return;
    }
    char room[PATH_MAX];
    const char *directory = field->is_path && text[0] != '/' ? getcwd(room, sizeof room) : "";
    if (!directory) {
        refuse_setting(printer, field, setting, errno, "starts at a directory that is gone");
        return;
    }
    const char *slash = *directory ? "/" : "";
    if (strlen(directory) + strlen(slash) + strlen(text) > SCHEMA_SCALAR_BYTES_MAX)
        refuse_setting(printer, field, setting, EFBIG, "is too long");
    put(printer, "\"");
    if (!put_escaped(printer, directory) || !put_escaped(printer, slash) ||
        !put_escaped(printer, text))
        refuse_setting(printer, field, setting, EILSEQ, "is not UTF-8");
    put(printer, "\"");
}

/* Validation copies some settings to others, which a file may not give beside them. `copy` holds
 * the result if it differs from `structure`. */
union printed_entry {
    struct config_account account;
    struct config_disk disk;
    struct config config;
};

static const void *as_written(const struct printer *printer, const struct schema *schema,
                              const void *structure, union printed_entry *copy) {
    if (schema == &config_schema) {
        copy->config = *(const struct config *)structure;
        copy->config.version.text = "1";
        copy->config.include.text = NULL;
        return copy;
    }
    if (schema == schema_find(&config_schema, "disks")->schema &&
        ((const struct config_disk *)structure)->designators_count > 0) {
        copy->disk = *(const struct config_disk *)structure;
        copy->disk.naa.text = NULL;
        return copy;
    }
    if (!schema_holds_secret(schema))
        return structure;
    copy->account = *(const struct config_account *)structure;
    if (printer->secrets == SECRETS_INCLUDED) {
        copy->account.secret_file.text = NULL;
        return copy;
    }
    copy->account.secret.text = NULL;
    if (!copy->account.secret_file.text)
        copy->account.withheld.text = "true";
    return copy;
}

static bool has_mappings(const struct field *field, const void *structure) {
    return field->kind == FIELD_LIST && field->schema->fields && field_count(field, structure) > 0;
}

/* A mapping takes one line unless it holds a list of mappings. */
static bool fits_a_line(const struct schema *schema, const void *structure) {
    for (const struct field *field = schema->fields; field->key; field++)
        if (has_mappings(field, structure))
            return false;
    return schema != &config_schema;
}

static void put_mapping(struct printer *printer, const struct schema *schema, const void *structure,
                        unsigned depth);

static void put_list(struct printer *printer, const struct field *field, const void *structure,
                     unsigned depth) {
    bool is_block = has_mappings(field, structure);
    printer->value_count += 2;
    put(printer, is_block ? "" : " [");
    for (size_t index = 0; index < field_count(field, structure); index++) {
        const void *entry = field_entry(field, structure, index);
        if (is_block) {
            start_line(printer, depth + 1);
            put(printer, "- ");
            put_mapping(printer, field->schema, entry, depth + 2);
        } else {
            put(printer, index ? ", " : "");
            put_setting(printer, field, entry);
        }
    }
    put(printer, is_block ? "" : "]");
}

static void put_field(struct printer *printer, const struct field *field, const void *structure,
                      unsigned depth) {
    printer->value_count++;
    put(printer, field->key);
    put(printer, ":");
    if (field->kind == FIELD_LIST) {
        put_list(printer, field, structure, depth);
    } else if (field->kind == FIELD_SCALAR) {
        put(printer, " ");
        put_setting(printer, field, field_setting(field, structure));
    } else {
        const void *section = field_value(field, structure);
        if (fits_a_line(field->schema, section))
            put(printer, " ");
        else
            start_line(printer, depth + 1);
        put_mapping(printer, field->schema, section, depth + 1);
    }
}

static void put_mapping(struct printer *printer, const struct schema *schema, const void *structure,
                        unsigned depth) {
    union printed_entry copy;
    structure = as_written(printer, schema, structure, &copy);
    bool is_one_line = fits_a_line(schema, structure), is_first = true;
    printer->value_count += 2;
    put(printer, is_one_line ? "{" : "");
    for (const struct field *field = schema->fields; field->key; field++) {
        if (!field_value(field, structure))
            continue;
        if (!is_first && is_one_line)
            put(printer, ", ");
        else if (!is_first)
            start_line(printer, depth);
        is_first = false;
        put_field(printer, field, structure, depth);
    }
    put(printer, is_one_line ? "}" : "");
}

/* NOLINTEND(misc-no-recursion) */

char *config_print(const struct config *config, enum print_secrets secrets, struct error *error) {
    /* The start and end of the stream and of the document count as values, and a caller may add a
     * comment. */
    enum { FRAMING_VALUES = 4, COMMENT_BYTES_MAX = 1024 };
    struct printer printer = {.secrets = secrets, .error = error, .value_count = FRAMING_VALUES};
    put_mapping(&printer, &config_schema, config, 0);
    if (printer.has_failed)
        return NULL;
    if (printer.length_bytes > CONFIG_TEXT_BYTES_MAX - COMMENT_BYTES_MAX ||
        printer.value_count > SCHEMA_VALUES_MAX) {
        fail(error, EFBIG,
             "the configuration is over the limit of one file, which is 16 MiB or a million "
             "values; let hosts share their target's list of LUNs, or one entry with 'names'");
        return NULL;
    }
    char *text = malloc(printer.length_bytes + sizeof "\n");
    if (!text) {
        fail_for_memory(error);
        return NULL;
    }
    printer = (struct printer){.text = text, .secrets = secrets, .error = error};
    put_mapping(&printer, &config_schema, config, 0);
    put_bytes(&printer, "\n", sizeof "\n");
    return text;
}

void config_text_free(char *text) {
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}
