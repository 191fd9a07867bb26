/* Turns another server's configuration into ours. It changes nothing, and only the importer of
 * nvmet looks at anything but the file and its includes. It is meant for a command that ends
 * afterwards: it exits when memory runs out. */
#pragma once

#include "base/error.h"

#include <stdio.h>

enum import_format { IMPORT_TARGETCLI, IMPORT_TGT, IMPORT_NVMET, IMPORT_EXPORTS };

struct import;

/* NULL if the file cannot be read or understood. */
struct import *import_read(enum import_format format, const char *path, struct error *error);
void import_destroy(struct import *import);

/* How many things were left out, which warnings do not count. */
size_t import_omission_count(const struct import *import);

/* A line for each omission and each warning, after `prefix`. None holds a secret. */
void import_write_notes(const struct import *import, const char *prefix, FILE *out);

/* The notes as comments, and then the YAML. False if it could not be written. */
bool import_write(const struct import *import, FILE *out);
