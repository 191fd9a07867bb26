/* Parses targets.conf, which has the Apache-like syntax of Perl's Config::General. */
#include "config/import/tgt.h"

#include <ctype.h>
#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { BLOCK_DEPTH_MAX = 8, INCLUDE_DEPTH_MAX = 16, INCLUDES_MAX = 20000 };
#define KEY_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"

struct tgt_parser {
    struct import *import;
    struct place top; /* relative includes start beside this file, however deep they are */
    struct tgt_entry *blocks[BLOCK_DEPTH_MAX], **ends[BLOCK_DEPTH_MAX + 1];
    size_t block_depth, include_depth, include_count;
};

static bool parse_file(struct tgt_parser *parser, const char *path, const struct place *from);

/* Quotes do not protect a '#'; only a backslash does. */
static char *find_comment(char *line) {
    for (char *mark = line; (mark = strchr(mark, '#')); mark++)
        if (mark == line || mark[-1] != '\\')
            return mark;
    return NULL;
}

static char *unquote(char *text) {
    size_t length = strlen(text);
    if (length >= 2 && text[0] == '"' && text[length - 1] == '"') {
        text[length - 1] = '\0';
        text++;
    }
    char *to = text;
    for (const char *from = text; *from; from++) {
        if (from[0] == '\\' && from[1] && strchr("#\"$\\", from[1]))
            from++;
        *to++ = *from;
    }
    *to = '\0';
    return text;
}

static struct tgt_entry split(char *text, const struct place *place) {
    char *end = text + strcspn(text, " \t="), *value = end + strspn(end, " \t");
    value += *value == '=';
    value = unquote(trim_blanks(value));
    *end = '\0';
    return (struct tgt_entry){.key = text, .value = value, .place = *place};
}

bool tgt_is(const struct tgt_entry *entry, const char *key) {
    return strcmp(entry->key, key) == 0;
}

static struct tgt_entry *append(struct tgt_parser *parser, const struct tgt_entry *entry) {
    struct tgt_entry *kept = import_array(parser->import, 1, sizeof *kept);
    *kept = *entry;
    *parser->ends[parser->block_depth] = kept;
    parser->ends[parser->block_depth] = &kept->next;
    return kept;
}

static int stop_unless_missing(const char *path, int code) {
    (void)path;
    return code != ENOENT && code != ENOTDIR;
}

static bool include_matches(struct tgt_parser *parser, const struct tgt_entry *entry,
                            const glob_t *matches) {
    for (size_t index = 0; index < matches->gl_pathc; index++) {
        const char *path = matches->gl_pathv[index];
        struct stat found = {0};
        (void)stat(path, &found);
        if (++parser->include_count > INCLUDES_MAX)
            return fail_at(parser->import->error, &entry->place,
                           "there are more than %d includes, which is the limit", INCLUDES_MAX);
        if (S_ISREG(found.st_mode) && !parse_file(parser, path, &entry->place))
            return false;
        if (!S_ISREG(found.st_mode) && !S_ISDIR(found.st_mode))
            import_omit(parser->import, &entry->place, "include %s, which is not a file", path);
    }
    return true;
}

/* A file that cannot be read may be the one that keeps hosts out, so that is a failure. */
static bool include(struct tgt_parser *parser, const struct tgt_entry *entry) {
    struct import *import = parser->import;
    const char *name = entry->value;
    size_t length = strlen(name);
    if (length > 2 && name[0] == '\'' && name[length - 1] == '\'')
        name = import_format(import, "%.*s", (int)length - 2, name + 1);
    const char *pattern =
        setting_path(&(struct setting){.text = name, .place = parser->top}, import->arena);
    if (!pattern)
        return fail_for_memory(import->error);
    struct stat found;
    bool exists = *name && stat(pattern, &found) == 0;
    bool is_directory = exists && S_ISDIR(found.st_mode);
    if (!exists && !strpbrk(name, "*?[{") && strcasecmp(entry->key, "include") == 0)
        return fail_at(import->error, &entry->place,
                       "cannot find %.200s, without which tgt-admin stops too; copy it here",
                       pattern);
    if (strchr(name, '{') != strrchr(name, '{')) /* each pair would multiply the work */
        return fail_at(import->error, &entry->place,
                       "an include may have one pair of braces; write several includes");
    glob_t matches = {0};
    int code = glob(is_directory ? import_format(import, "%s/*", pattern) : pattern,
                    is_directory ? GLOB_PERIOD : GLOB_BRACE, stop_unless_missing, &matches);
    if (code == GLOB_NOMATCH)
        import_omit(import, &entry->place, "include %s, which matches nothing", name);
    bool parsed = false;
    if (code == 0 || code == GLOB_NOMATCH)
        parsed = include_matches(parser, entry, &matches);
    else
        fail_at(import->error, &entry->place, "cannot list %.200s; import as a user who can",
                pattern);
    globfree(&matches);
    return parsed;
}

static bool parse_tag(struct tgt_parser *parser, char *line, const struct place *place) {
    struct error *error = parser->import->error;
    char *last = line + strlen(line) - 1;
    if (*last != '>')
        return fail_at(error, place, "a line that starts with '<' must end with '>'");
    *last = '\0';
    if (line[1] == '<')
        return fail_at(error, place, "tgt-admin does not read '<<...>>'; write 'include FILE'");
    if (line[1] == '/') { /* any name closes the block */
        if (parser->block_depth == 0)
            return fail_at(error, place, "%.40s> closes no block; remove it", line);
        parser->block_depth--;
        return true;
    }
    bool is_empty = last[-1] == '/';
    if (is_empty)
        last[-1] = '\0';
    if (parser->block_depth == BLOCK_DEPTH_MAX)
        return fail_at(error, place, "blocks are nested more than %d deep; close some",
                       BLOCK_DEPTH_MAX);
    struct tgt_entry opening = split(trim_blanks(line + 1), place),
                     *block = append(parser, &opening);
    block->is_block = true;
    if (!is_empty) {
        parser->blocks[parser->block_depth++] = block;
        parser->ends[parser->block_depth] = &block->children;
    }
    return true;
}

static bool parse_line(struct tgt_parser *parser, char *line, const struct place *place) {
    if (!import_check_text(parser->import, place, line))
        return false;
    if (line[0] == '<')
        return parse_tag(parser, line, place);
    struct tgt_entry entry = split(line, place);
    if (!*entry.key || entry.key[strspn(entry.key, KEY_CHARACTERS)])
        return fail_at(parser->import->error, place,
                       "this is not a line of tgt's targets.conf, which has 'key value' lines and "
                       "<target NAME> blocks");
    if (strncmp(entry.value, "<<", 2) == 0)
        return fail_at(parser->import->error, place,
                       "a here-document is not imported; put the value on this line");
    if (strcasecmp(entry.key, "include") == 0 || strcasecmp(entry.key, "includeoptional") == 0)
        return include(parser, &entry);
    append(parser, &entry);
    return true;
}

static char *last_comment_end(char *text) {
    char *last = NULL;
    for (char *mark = text; (mark = strstr(mark, "*/")); mark++)
        last = mark;
    return last;
}

/* A C comment may lie anywhere within one line, but a longer one must start its line. `open` is
 * where that began, while it lasts. Returns what is left of the line, or NULL if it is all inside.
 */
static char *cut_c_comment(char *line, const struct place *place, struct place *open) {
    char *start = strstr(line, "/*"), *end = last_comment_end(line);
    if (start && end && end >= start + 2) {
        while (start > line && isblank((unsigned char)start[-1]))
            start--;
        end += 2 + strspn(end + 2, " \t");
        memmove(start, end, strlen(end) + 1);
    } else if (start == line + strspn(line, " \t")) {
        *open = *place;
    } else if (end) {
        open->file = NULL;
        line = end + 2;
    }
    return open->file ? NULL : line;
}

static bool ends_in_backslash(const char *text, size_t length) {
    return length > 0 && text[length - 1] == '\\' && (length == 1 || text[length - 2] != '\\');
}

static bool parse_lines(struct tgt_parser *parser, struct import_lines *lines) {
    struct error *error = parser->import->error;
    struct place comment = {0}, start = {0};
    char *joined = NULL, *end = NULL; /* lines that continue are moved together, in place */
    for (char *line; (line = import_next_line(lines));) {
        if (!(line = cut_c_comment(line, &lines->place, &comment)))
            continue;
        char *mark = find_comment(line);
        if (mark)
            *mark = '\0';
        line += strspn(line, " \t");
        size_t length = strlen(line);
        if (!joined) {
            joined = end = line;
            start = lines->place;
        }
        bool continues = ends_in_backslash(line, length);
        end = (char *)memmove(end, line, length + 1) + length - continues;
        if (continues)
            continue;
        line = trim_blanks(joined);
        joined = NULL;
        if (ends_in_backslash(line, strlen(line)))
            return fail_at(error, &lines->place, BLANKS_AFTER_BACKSLASH);
        if (*line && !parse_line(parser, line, &start))
            return false;
    }
    if (joined)
        return fail_at(error, &start, "no line follows this one's backslash; remove it");
    return !comment.file || fail_at(error, &comment, "this comment has no '*/'");
}

/* tgt-admin reads a file once under each of its names, which also ends any cycle of includes. */
static bool parse_file(struct tgt_parser *parser, const char *path, const struct place *from) {
    struct import *import = parser->import;
    struct import_lines lines;
    const char *name = path[0] == '/' && !strstr(path, "/./")
                           ? path
                           : absolute_path(import->arena, path, import->error);
    if (!name)
        return false;
    if (!import_claim(import, "file", name)) {
        import_warn(import, from,
                    "%s was read before, perhaps in a loop, and counts only there, as in tgt",
                    path);
        return true;
    }
    if (parser->include_depth == INCLUDE_DEPTH_MAX)
        return fail_at(import->error, from,
                       "includes are nested more than %d deep, which is the limit",
                       INCLUDE_DEPTH_MAX);
    parser->include_depth++;
    bool parsed = import_open(import, path, &lines) && parse_lines(parser, &lines);
    parser->include_depth--;
    return parsed;
}

bool tgt_parse(struct import *import, const char *path, struct tgt_entry **first) {
    struct tgt_parser parser = {.import = import, .top.file = path, .ends = {first}};
    *first = NULL;
    if (!parse_file(&parser, path, &parser.top))
        return false;
    if (parser.block_depth == 0)
        return true;
    const struct tgt_entry *open = parser.blocks[parser.block_depth - 1];
    return fail_at(import->error, &open->place, "this block is never closed; add </%.40s>",
                   open->key);
}

struct ranked_entry {
    struct tgt_entry *entry;
    size_t rank;
};

/* Of equal entries the last comes first, so that merging walks each list once. */
static int compare_entries(const void *a, const void *b) {
    const struct ranked_entry *first = a, *second = b;
    int order = strcmp(first->entry->value, second->entry->value);
    if (order)
        return order;
    return first->rank < second->rank ? 1 : -1;
}

struct tgt_entry **tgt_sorted(struct import *import, struct tgt_entry *first, const char *key) {
    size_t count = 0, merged_count = 0;
    for (struct tgt_entry *entry = first; entry; entry = entry->next)
        count += tgt_is(entry, key);
    struct ranked_entry *ranked = import_array(import, count, sizeof *ranked);
    struct tgt_entry **merged = import_array(import, count + 1, sizeof *merged);
    count = 0;
    for (struct tgt_entry *entry = first; entry; entry = entry->next) {
        if (tgt_is(entry, key)) {
            ranked[count] = (struct ranked_entry){entry, count};
            count++;
        }
    }
    qsort(ranked, count, sizeof *ranked, compare_entries);
    for (size_t index = 0; index < count; index++) {
        struct tgt_entry *entry = ranked[index].entry, **end = &entry->children;
        if (merged_count > 0 && strcmp(merged[merged_count - 1]->value, entry->value) == 0) {
            while (*end)
                end = &(*end)->next;
            *end = merged[--merged_count]->children;
        }
        merged[merged_count++] = entry;
    }
    return merged;
}
