/* Reads the files that are imported. */
#include "config/import/builder.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* It may be a pipe, so its size is not known beforehand. */
static bool copy_file(struct import *import, const char *path, FILE *from, FILE *to) {
    char chunk[16 * KIB];
    size_t length_bytes;
    while ((length_bytes = fread(chunk, 1, sizeof chunk, from)) > 0) {
        if (memchr(chunk, '\0', length_bytes))
            return fail(import->error, EINVAL, "%s is not UTF-8 text; save it as that", path);
        if ((import->bytes_read += length_bytes) > IMPORT_BYTES_MAX)
            return fail(import->error, EFBIG,
                        "%s takes the input over the limit of %zu MiB; import it in parts", path,
                        IMPORT_BYTES_MAX / MIB);
        if (fwrite(chunk, 1, length_bytes, to) != length_bytes)
            return fail_for_memory(import->error);
    }
    return !ferror(from) || fail_errno(import->error, "cannot read %s", path);
}

/* Carriage returns mean that the file was saved again on its way here, so the blanks before them
 * were not in the original either. */
static char *with_plain_line_ends(char *text) {
    char *to = text;
    for (const char *from = text; *from; from++) {
        if (*from != '\r') {
            *to++ = *from;
            continue;
        }
        while (to > text && (to[-1] == ' ' || to[-1] == '\t'))
            to--;
        from += from[1] == '\n';
        *to++ = '\n';
    }
    *to = '\0';
    return text;
}

bool import_open(struct import *import, const char *path, struct import_lines *lines) {
    static const char mark[] = "\xef\xbb\xbf";
    char *text = NULL;
    size_t length_bytes = 0;
    FILE *from = fopen(path, "re");
    if (!from)
        return fail_errno(import->error, "cannot open %s", path);
    FILE *to = open_memstream(&text, &length_bytes);
    bool copied = to ? copy_file(import, path, from, to) : fail_for_memory(import->error);
    (void)fclose(from);
    if (to && fclose(to) != 0)
        copied = fail_for_memory(import->error);
    if (copied) {
        size_t skipped = strncmp(text, mark, strlen(mark)) == 0 ? strlen(mark) : 0;
        *lines = (struct import_lines){
            .next = import_format(import, "%s", with_plain_line_ends(text + skipped)),
            .place.file = import_format(import, "%s", path)};
    }
    free(text);
    return copied;
}

char *trim_blanks(char *text) {
    text += strspn(text, " \t");
    char *end = text + strlen(text);
    while (end > text && (end[-1] == ' ' || end[-1] == '\t'))
        *--end = '\0';
    return text;
}

char *import_next_line(struct import_lines *lines) {
    if (!lines->next || !*lines->next)
        return NULL;
    lines->place.line++;
    return strsep(&lines->next, "\n");
}

bool is_listed(const char *list, const char *word) {
    char spaced[40];
    return !strchr(word, ' ') &&
           snprintf(spaced, sizeof spaced, " %s ", word) < (int)sizeof spaced &&
           strstr(list, spaced);
}

bool import_check_text(struct import *import, const struct place *place, const char *text) {
    json_t *string = json_string(text);
    json_decref(string);
    return string || fail_at(import->error, place, "this line is not UTF-8; save the file as that");
}
