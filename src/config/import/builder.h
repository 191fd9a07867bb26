/* What all the importers use. Each builds the configuration as a JSON tree, with notes of what it
 * left out. */
#pragma once

#include "base/json.h"
#include "config/config.h"
#include "config/import/import.h"

#define IMPORT_BYTES_MAX (64 * MIB) /* of a file together with its includes */

struct import {
    struct arena *arena;
    struct error *error;
    json_t *config, *notes;
    json_t *taken;             /* a set: names and identities that may occur only once */
    const char *mappings_noun; /* "LUNs" or "namespaces" */
    size_t omission_count, bytes_read;
};

/* An empty import. From then on, running out of memory ends the process. */
struct import *import_create(struct error *error);

bool import_targetcli(struct import *import, const char *path);
bool import_tgt(struct import *import, const char *path);
bool import_nvmet(struct import *import, const char *path);
bool import_exports(struct import *import, const char *path);

/* Both last as long as the import, and never return NULL. */
void *import_array(struct import *import, size_t count, size_t element_bytes);
char *import_format(struct import *import, const char *format, ...) PRINTF_LIKE(2);

/* `place` may be NULL. A line of 0 stands for the whole file. */
void import_omit(struct import *import, const struct place *place, const char *format, ...)
    PRINTF_LIKE(3);
void import_warn(struct import *import, const struct place *place, const char *format, ...)
    PRINTF_LIKE(3);
void import_warn_of_reservations(struct import *import);

/* False if that value of that kind was claimed before. */
bool import_claim(struct import *import, const char *kind, const char *value);

/* The list under `key`, which is made if it is missing. */
json_t *import_list_in(json_t *object, const char *key);

/* Sets nothing if `text` is NULL or empty. */
void import_set_text(json_t *object, const char *key, const char *text);

/* Takes the disk over. It gets a name like `name`, which is returned, and loses any identity that
 * is unusable or that another disk has. NULL, with an omission, if it cannot be served. */
const char *import_add_disk(struct import *import, const struct place *place, const char *name,
                            json_t *disk);
json_t *import_lun(json_int_t number, const char *disk_name, bool read_only);

/* NULL unless both are usable. */
json_t *import_account(const char *user, const char *secret);

/* Takes the account over, and adds it beside the `chap` of an initiator or of discovery. */
void import_add_mutual(struct import *import, const struct place *place, const char *owner,
                       json_t *entry, json_t *account);

/* An account with a random secret, for discovery that demands CHAP but has no usable one. That
 * keeps discovery closed. */
json_t *import_unknown_account(void);

/* Whether `word` is in `list`, which has a space before and after each word. */
bool is_listed(const char *list, const char *word);

#define BLANKS_AFTER_BACKSLASH                                                           \
    "the old server does not join the next line to this one, because blanks follow the " \
    "backslash; remove them"

struct import_lines {
    char *next;
    struct place place; /* of the line last returned */
};

/* Reads a whole file into `lines->next`, less any byte-order mark and with line ends of "\n". */
bool import_open(struct import *import, const char *path, struct import_lines *lines);

/* NULL at the end. */
char *import_next_line(struct import_lines *lines);
char *trim_blanks(char *text);

/* Fails unless the text is UTF-8, which alone can be written as YAML. */
bool import_check_text(struct import *import, const struct place *place, const char *text);

bool import_write_yaml(json_t *document, FILE *out);
