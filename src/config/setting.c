#include "config/setting.h"

#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SIZE_BYTES_MAX (UINT64_C(1) << 62)

static void describe(struct error *error, const struct place *place, const char *format,
                     va_list arguments) {
    char message[sizeof error->message];
    (void)vsnprintf(message, sizeof message, format, arguments);
    if (place->file && place->line)
        fail(error, EINVAL, "%s:%u: %s", place->file, place->line, message);
    else if (place->file)
        fail(error, EINVAL, "%s: %s", place->file, message);
    else
        fail(error, EINVAL, "%s", message);
}

bool fail_at(struct error *error, const struct place *place, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    describe(error, place, format, arguments);
    va_end(arguments);
    return false;
}

void warn_at(const struct place *place, const char *format, ...) {
    struct error warning;
    va_list arguments;
    va_start(arguments, format);
    describe(&warning, place, format, arguments);
    va_end(arguments);
    log_warning("%s", warning.message);
}

struct place_text place_text(const struct place *place) {
    struct place_text result = {""};
    if (place->file)
        (void)snprintf(result.text, sizeof result.text, " (%s:%u)", place->file, place->line);
    return result;
}

bool setting_refuse(const struct setting *setting, const char *expected, struct error *error) {
    return fail_at(error, &setting->place, "%s is '%.80s', but must be %s", setting->key,
                   setting->text, expected);
}

static bool find_choice(const char *text, const struct choice *choices, unsigned *value) {
    for (; choices->word; choices++) {
        if (strcasecmp(text, choices->word) == 0) {
            *value = choices->value;
            return true;
        }
    }
    return false;
}

const char *choice_word(const struct choice *choices, unsigned value) {
    while (choices->word && choices->value != value)
        choices++;
    return choices->word ? choices->word : "unknown";
}

bool setting_choice(const struct setting *setting, const struct choice *choices, unsigned *value,
                    struct error *error) {
    if (!setting->text || find_choice(setting->text, choices, value))
        return true;
    char expected[256] = "";
    for (const struct choice *choice = choices; choice->word; choice++) {
        size_t used_bytes = strlen(expected);
        const char *separator = choice[1].word ? ", " : " or ";
        (void)snprintf(expected + used_bytes, sizeof expected - used_bytes, "%s%s",
                       choice == choices ? "" : separator, choice->word);
    }
    return setting_refuse(setting, expected, error);
}

bool setting_flag(const struct setting *setting, bool *flag, struct error *error) {
    static const struct choice words[] = {{"true", 1}, {"false", 0}, {"yes", 1}, {"no", 0},
                                          {"on", 1},   {"off", 0},   {NULL, 0}};
    unsigned value = *flag;
    if (setting->text && !find_choice(setting->text, words, &value))
        return setting_refuse(setting, "true or false", error);
    *flag = value;
    return true;
}

bool setting_number(const struct setting *setting, uint32_t least, uint32_t most, uint32_t *number,
                    struct error *error) {
    uint64_t value;
    if (!setting->text)
        return true;
    if (parse_number(setting->text, most, &value) && value >= least) {
        *number = (uint32_t)value;
        return true;
    }
    char expected[64];
    (void)snprintf(expected, sizeof expected, "a number from %u to %u", least, most);
    return setting_refuse(setting, expected, error);
}

bool setting_number16(const struct setting *setting, uint16_t least, uint16_t most,
                      uint16_t *number, struct error *error) {
    uint32_t value = *number;
    bool valid = setting_number(setting, least, most, &value, error);
    *number = (uint16_t)value;
    return valid;
}

bool setting_numbers16(const struct setting *settings, size_t count, uint16_t least,
                       const uint16_t **numbers, struct arena *arena, struct error *error) {
    uint16_t *values = arena_array(arena, count, sizeof *values);
    if (!values)
        return fail_for_memory(error);
    *numbers = values;
    for (size_t index = 0; index < count; index++)
        if (!setting_number16(&settings[index], least, UINT16_MAX, &values[index], error))
            return false;
    return true;
}

bool setting_size(const struct setting *setting, uint64_t *size_bytes, struct error *error) {
    if (!setting->text ||
        (parse_size(setting->text, size_bytes) && *size_bytes > 0 && *size_bytes <= SIZE_BYTES_MAX))
        return true;
    return setting_refuse(setting, "a size above 0 and at most 4 EiB, such as 512M or 100G", error);
}

bool setting_network(const struct setting *setting, struct network *network, struct error *error) {
    if (!setting->text || network_parse(network, setting->text))
        return true;
    return setting_refuse(setting, "an address or a network, such as 192.0.2.0/24 or 2001:db8::/32",
                          error);
}

size_t parse_hexadecimal(const char *text, uint8_t *bytes, size_t capacity_bytes) {
    if (strncasecmp(text, "0x", 2) == 0)
        text += 2;
    else if (strncasecmp(text, "naa.", 4) == 0)
        text += 4;
    size_t length_bytes = 0;
    return OPENSSL_hexstr2buf_ex(bytes, capacity_bytes, &length_bytes, text, ':') ? length_bytes
                                                                                  : 0;
}

const char *setting_path(const struct setting *setting, struct arena *arena) {
    const char *file = setting->place.file;
    const char *slash = file ? strrchr(file, '/') : NULL;
    if (setting->text[0] == '/' || !slash)
        return setting->text;
    return arena_join(arena, file, (size_t)(slash - file), setting->text);
}

char *absolute_path(struct arena *arena, const char *path, struct error *error) {
    char directory[PATH_MAX];
    directory[0] = '\0';
    if (path[0] != '/' && !getcwd(directory, sizeof directory)) {
        fail_errno(error, "cannot find the current directory");
        return NULL;
    }
    char *absolute = arena_join(arena, directory, strlen(directory), path);
    if (!absolute) {
        fail_for_memory(error);
        return NULL;
    }
    char *end = absolute;
    for (const char *part = absolute; *(part += strspn(part, "/"));) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0) {
            while (end > absolute && *--end != '/')
                continue;
        } else if (length != 1 || part[0] != '.') {
            *end++ = '/';
            memmove(end, part, length);
            end += length;
        }
        part += length;
    }
    if (end == absolute)
        end++;
    *end = '\0';
    return absolute;
}

int compare_settings(const void *a, const void *b) {
    return strcmp(((const struct setting *)a)->text, ((const struct setting *)b)->text);
}

int compare_settings_in_any_case(const void *a, const void *b) {
    return strcasecmp(((const struct setting *)a)->text, ((const struct setting *)b)->text);
}

bool fail_as_duplicate(struct error *error, const struct setting *again,
                       const struct setting *first) {
    if (!first->place.file)
        return fail_at(error, &again->place, "%s '%.200s' is given twice; remove one", again->key,
                       again->text);
    return fail_at(error, &again->place,
                   "%s '%.80s' is a duplicate of the one at %s:%u; change or remove one",
                   again->key, again->text, first->place.file, first->place.line);
}

bool setting_set_add(struct setting_set *set, const struct setting *setting, struct error *error) {
    if (!setting->text)
        return true;
    const struct setting *const *found = tsearch(setting, &set->root, set->compare);
    if (!found)
        return fail_for_memory(error);
    return *found == setting || fail_as_duplicate(error, setting, *found);
}

const struct setting *setting_set_find(const struct setting_set *set,
                                       const struct setting *setting) {
    const struct setting *const *found = tfind(setting, &set->root, set->compare);
    return found ? *found : NULL;
}

static void keep_setting(void *setting UNUSED) {
}

void setting_set_clear(struct setting_set *set) {
    tdestroy(set->root, keep_setting);
    set->root = NULL;
}
