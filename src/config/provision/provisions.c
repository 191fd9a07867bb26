#include "config/provision/provisions.h"

#include "store/state_file.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPENSSL_SUPPRESS_DEPRECATED /* the newer interface loads megabytes */
#include <openssl/sha.h>

#define RECORD_BYTES_MAX (16 * MIB)

/* ---- The files ---- */

struct provision_path {
    char text[PATH_MAX];
};

static struct provision_path path_of(const char *state_directory, enum provision_kind kind,
                                     const char *file_name) {
    static const char *const folders[] = {
        [PROVISION_DISK] = "disks", [PROVISION_HOST] = "hosts", [PROVISION_EXPORT] = "exports"};
    struct provision_path path;
    (void)snprintf(path.text, sizeof path.text, "%s/provisioned/%s/%s", state_directory,
                   folders[kind], file_name);
    return path;
}

static void hash_name(SHA256_CTX *context, const char *name, bool ignores_case) {
    do {
        uint8_t byte = ignores_case ? (uint8_t)tolower((uint8_t)*name) : (uint8_t)*name;
        SHA256_Update(context, &byte, 1);
    } while (*name++);
}

/* A name may hold any character, so the file is named by a digest. */
static struct provision_path path_for_key(const char *state_directory,
                                          const struct provision_key *key) {
    uint8_t digest[SHA256_DIGEST_LENGTH];
    char file_name[NAME_MAX];
    SHA256_CTX context;
    SHA256_Init(&context);
    if (key->kind == PROVISION_HOST)
        hash_name(&context, key->target, true);
    hash_name(&context, key->name, key->kind == PROVISION_HOST);
    SHA256_Final(digest, &context);
    (void)snprintf(file_name, sizeof file_name, "%s.json",
                   hexadecimal_text(digest, sizeof digest / 2).text);
    return path_of(state_directory, key->kind, file_name);
}

bool provision_store(const char *state_directory, const struct provision_key *key,
                     const struct provision *record, struct error *error) {
    struct provision_path path = path_for_key(state_directory, key);
    /* The folders are made as they are needed, which must not make a new state directory. */
    if (access(state_directory, F_OK) != 0)
        return fail(error, errno, "the state directory %s has gone: %s; put it back",
                    state_directory, errno_text(errno));
    if (!make_private_directory(path_of(state_directory, key->kind, "").text, error))
        return false;
    if (!record)
        return state_file_remove(path.text, error);
    char *text = json_dumps(record->document, JSON_COMPACT);
    if (!text)
        return fail_for_memory(error);
    size_t length_bytes = strlen(text);
    text[length_bytes++] = '\n';
    bool is_stored = state_file_replace(path.text, text, length_bytes, error);
    explicit_bzero(text, length_bytes);
    free(text);
    return is_stored;
}

/* The parser's own message is left out, because it may quote a secret. */
static json_t *read_document(const char *path, struct error *error) {
    size_t length_bytes = 0;
    char *text = state_file_read(path, RECORD_BYTES_MAX, &length_bytes, error);
    if (!text)
        return NULL;
    json_t *document = json_loadb(text, length_bytes, JSON_REJECT_DUPLICATES, NULL);
    explicit_bzero(text, length_bytes);
    free(text);
    json_int_t version = json_integer_at(document, "version");
    if (version == PROVISION_VERSION)
        return document;
    json_decref(document);
    if (version > PROVISION_VERSION)
        fail(error, EPROTO, "%s was written by a later version of Penstock; run that version",
             path);
    else
        fail(error, EINVAL, "it is not a whole record");
    return NULL;
}

static struct provision *read_record(const char *state_directory, enum provision_kind kind,
                                     const char *path, struct error *error) {
    json_t *document = read_document(path, error);
    struct provision *record = document ? provision_create(kind, document, error) : NULL;
    if (!record || strcmp(path_for_key(state_directory, &record->key).text, path) == 0)
        return record;
    provision_release(record);
    fail(error, EINVAL, "its content belongs in a file of another name");
    return NULL;
}

const char *provisions_damage(const struct provisions *provisions, const char *state_directory,
                              const struct provision_key *key) {
    struct provision_path wanted =
        key->name ? path_for_key(state_directory, key) : path_of(state_directory, key->kind, "");
    const char *path;
    json_t *reason;
    json_object_foreach(provisions->damaged, path, reason) {
        if (strncmp(path, wanted.text, strlen(wanted.text)) == 0)
            return json_string_value(reason);
    }
    return NULL;
}

/* ---- Sets ---- */

/* Takes `damaged` over. Each list starts empty, with room for its `capacities`. */
static struct provisions *create_set(const size_t capacities[PROVISION_KINDS], json_t *damaged) {
    size_t total = 0;
    for (unsigned kind = 0; kind < PROVISION_KINDS; kind++)
        total += capacities[kind];
    struct provisions *set = damaged ? calloc(1, sizeof *set + total * sizeof(void *)) : NULL;
    if (!set) {
        json_decref(damaged);
        return NULL;
    }
    set->reference_count = 1;
    set->damaged = damaged;
    for (unsigned kind = 0; kind < PROVISION_KINDS; kind++)
        set->lists[kind] = kind ? set->lists[kind - 1] + capacities[kind - 1] : set->records;
    return set;
}

struct provisions *provisions_retain(struct provisions *provisions) {
    provisions->reference_count++;
    return provisions;
}

void provisions_release(struct provisions *provisions) {
    if (!provisions || --provisions->reference_count > 0)
        return;
    for (unsigned kind = 0; kind < PROVISION_KINDS; kind++)
        for (size_t index = 0; index < provisions->counts[kind]; index++)
            provision_release(provisions->lists[kind][index]);
    json_decref(provisions->damaged);
    free(provisions);
}

/* The index of the first record that is not before `key`. */
static size_t position_of(const struct provisions *provisions, const struct provision_key *key) {
    size_t low = 0, high = provisions->counts[key->kind];
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (provision_compare_keys(&provisions->lists[key->kind][middle]->key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct provision *provisions_find(const struct provisions *provisions,
                                        const struct provision_key *key) {
    size_t index = position_of(provisions, key);
    if (index == provisions->counts[key->kind])
        return NULL;
    const struct provision *record = provisions->lists[key->kind][index];
    return provision_compare_keys(&record->key, key) == 0 ? record : NULL;
}

static void share(struct provisions *set, struct provision *record) {
    record->reference_count++;
    set->lists[record->key.kind][set->counts[record->key.kind]++] = record;
}

struct provisions *provisions_replace(const struct provisions *provisions,
                                      const struct provision_key *key, struct provision *record) {
    size_t capacities[PROVISION_KINDS], position = position_of(provisions, key);
    const struct provision *old = provisions_find(provisions, key);
    memcpy(capacities, provisions->counts, sizeof capacities);
    capacities[key->kind]++;
    struct provisions *set = create_set(capacities, json_incref(provisions->damaged));
    for (unsigned kind = 0; set && kind < PROVISION_KINDS; kind++) {
        for (size_t index = 0; index <= provisions->counts[kind]; index++) {
            if (record && kind == key->kind && index == position)
                share(set, record);
            if (index < provisions->counts[kind] && provisions->lists[kind][index] != old)
                share(set, provisions->lists[kind][index]);
        }
    }
    return set;
}

/* ---- Loading ---- */

/* A draft that a crash left behind has another ending. */
static int is_record_file(const struct dirent *entry) {
    return fnmatch("*.json", entry->d_name, FNM_PERIOD) == 0;
}

static int compare_records(const void *a, const void *b) {
    return provision_compare_keys(&(*(struct provision *const *)a)->key,
                                  &(*(struct provision *const *)b)->key);
}

static bool load_record(struct provisions *set, const char *state_directory,
                        enum provision_kind kind, const char *file_name, struct error *error) {
    struct provision_path path = path_of(state_directory, kind, file_name);
    struct provision *record = read_record(state_directory, kind, path.text, error);
    if (record) {
        set->lists[kind][set->counts[kind]++] = record;
        return true;
    }
    if (error->code == EPROTO || error->code == ENOMEM)
        return false;
    struct error cause = *error;
    fail(error, EINVAL, "the record %s cannot be used: %s; restore or remove it, and restart",
         path.text, cause.message);
    return json_object_set_new_nocheck(set->damaged, path.text, json_text(error->message)) == 0 ||
           fail_for_memory(error);
}

struct provisions *provisions_load(const char *state_directory, struct error *error) {
    struct dirent **entries[PROVISION_KINDS] = {NULL};
    size_t counts[PROVISION_KINDS] = {0};
    bool is_loaded = true;
    for (unsigned kind = 0; is_loaded && kind < PROVISION_KINDS; kind++) {
        struct provision_path folder = path_of(state_directory, kind, "");
        int count = scandir(folder.text, &entries[kind], is_record_file, NULL);
        is_loaded =
            count >= 0 || errno == ENOENT || fail_errno(error, "cannot read %s", folder.text);
        counts[kind] = count > 0 ? (size_t)count : 0;
    }
    struct provisions *set = is_loaded ? create_set(counts, json_object()) : NULL;
    if (is_loaded && !set)
        fail_for_memory(error);
    for (unsigned kind = 0; kind < PROVISION_KINDS; kind++) {
        for (size_t index = 0; index < counts[kind]; index++) {
            if (set &&
                !load_record(set, state_directory, kind, entries[kind][index]->d_name, error)) {
                provisions_release(set);
                set = NULL;
            }
            free(entries[kind][index]);
        }
        free((void *)entries[kind]);
        if (set)
            qsort((void *)set->lists[kind], set->counts[kind], sizeof(void *), compare_records);
    }
    return set;
}
