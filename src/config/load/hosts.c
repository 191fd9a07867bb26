#include "config/load/hosts.h"

#include <stdlib.h>
#include <string.h>

/* The entry into which later ones for the same hosts are joined. */
struct joined_entry {
    const struct config_target *target;
    struct config_initiator *entry;
    const char *last_file;
    bool has_own_list;          /* `entry->luns` was made here, and `numbers` has each of them */
    struct setting_set numbers; /* it points into the files' own lists, which do not move */
    struct arena *arena;
    struct error *error;
};

static int compare_lists(const struct setting *a, size_t a_count, const struct setting *b,
                         size_t b_count) {
    int order = compare64(a ? a_count + 1 : 0, b ? b_count + 1 : 0);
    for (size_t index = 0; a && order == 0 && index < a_count; index++)
        order = compare_settings_in_any_case(&a[index], &b[index]);
    return order;
}

static const struct setting *names_of(const struct config_initiator *entry) {
    return entry->name.text ? &entry->name : entry->names;
}

static size_t name_count_of(const struct config_initiator *entry) {
    return entry->name.text ? 1 : entry->names_count;
}

static int compare_hosts(const struct config_initiator *a, const struct config_initiator *b) {
    int order = compare_lists(names_of(a), name_count_of(a), names_of(b), name_count_of(b));
    if (order == 0)
        order = compare_lists(a->from, a->from_count, b->from, b->from_count);
    return order ? order : compare_lists(a->tags, a->tags_count, b->tags, b->tags_count);
}

static int compare_entries(const void *a, const void *b) {
    const struct config_initiator *first = *(struct config_initiator *const *)a,
                                  *second = *(struct config_initiator *const *)b;
    int order = compare_hosts(first, second);
    return order ? order : (first > second) - (first < second);
}

static bool same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

/* One that is no flag equals no other, so that validation gets to see it. */
static bool same_flag(const struct setting *a, const struct setting *b) {
    bool first = false, second = false;
    struct error ignored;
    return setting_flag(a, &first, &ignored) && setting_flag(b, &second, &ignored) &&
           first == second;
}

static bool same_account(const struct config_account *a, const struct config_account *b,
                         struct arena *arena) {
    if (!a || !b)
        return a == b;
    return same_text(a->user.text, b->user.text) && same_text(a->secret.text, b->secret.text) &&
           same_flag(&a->withheld, &b->withheld) &&
           same_text(a->secret_file.text ? setting_path(&a->secret_file, arena) : NULL,
                     b->secret_file.text ? setting_path(&b->secret_file, arena) : NULL);
}

static bool same_authentication(const struct config_authentication *a,
                                const struct config_authentication *b, struct arena *arena) {
    bool is_same = same_account(a->chap, b->chap, arena) &&
                   same_account(a->mutual_chap, b->mutual_chap, arena) &&
                   same_flag(&a->chap_optional, &b->chap_optional) &&
                   a->more_chap_count == b->more_chap_count;
    for (size_t index = 0; is_same && index < a->more_chap_count; index++)
        is_same = same_account(&a->more_chap[index], &b->more_chap[index], arena);
    return is_same;
}

static bool has_authentication(const struct config_initiator *entry) {
    const struct config_authentication *given = &entry->authentication;
    return given->chap || given->mutual_chap || given->more_chap || given->chap_optional.text;
}

/* Entries with `from` or `tags` are tried in turn, so an earlier one may be there to overrule a
 * later one. Joining those unasked would give the host more than its administrator meant. */
static bool wants_joining(const struct config_initiator *first,
                          const struct config_initiator *later) {
    bool is_wanted = !later->from && !later->tags;
    if (!is_wanted && !later->join.text)
        warn_at(&later->place,
                "the host %.80s has an entry with the same from and tags at %s:%u, which is tried "
                "first; add 'join: true' here to give it the disks of both, or 'join: false'",
                names_of(later)->text, first->place.file, first->place.line);
    return setting_flag(&later->join, &is_wanted, &(struct error){0}) && is_wanted;
}

static int compare_numbers(const void *a, const void *b) {
    const char *first = ((const struct setting *)a)->text,
               *second = ((const struct setting *)b)->text;
    return strcmp(first + strspn(first, "0"), second + strspn(second, "0"));
}

static const struct config_lun *luns_of(const struct joined_entry *joined,
                                        const struct config_initiator *entry, size_t *count) {
    *count = entry->luns ? entry->luns_count : joined->target->luns_count;
    return entry->luns ? entry->luns : joined->target->luns;
}

static bool same_lun(const struct config_lun *a, const struct config_lun *b) {
    return compare_settings(&a->disk, &b->disk) == 0 && same_flag(&a->read_only, &b->read_only);
}

static const struct config_lun *find_lun(const struct joined_entry *joined,
                                         const struct config_lun *lun) {
    const struct setting *number = setting_set_find(&joined->numbers, &lun->lun);
    return number ? container_of(number, struct config_lun, lun) : NULL;
}

/* A number that one list gives to two disks is added twice, for validation to refuse. */
static bool add_luns(struct joined_entry *joined, const struct config_lun *luns, size_t count) {
    struct config_initiator *entry = joined->entry;
    entry->luns =
        arena_resize(joined->arena, entry->luns, (entry->luns_count + count) * sizeof *luns);
    if (!entry->luns)
        return fail_for_memory(joined->error);
    for (size_t index = 0; index < count; index++) {
        const struct config_lun *known = find_lun(joined, &luns[index]);
        if (!known || !same_lun(known, &luns[index]))
            entry->luns[entry->luns_count++] = luns[index];
        if (!known && !setting_set_add(&joined->numbers, &luns[index].lun, joined->error))
            return false;
    }
    return true;
}

static bool make_own_list(struct joined_entry *joined) {
    if (joined->has_own_list)
        return true;
    size_t count;
    const struct config_lun *luns = luns_of(joined, joined->entry, &count);
    joined->has_own_list = true;
    joined->entry->luns = NULL;
    joined->entry->luns_count = 0;
    return add_luns(joined, luns, count);
}

/* An entry may rely on another's authentication only if that is in the file which has the
 * portals. Any other file may be removed with its disk, and the host would then need no secret. */
static bool check_authentication(const struct joined_entry *joined,
                                 const struct config_initiator *later) {
    const struct config_initiator *entry = joined->entry;
    const struct config_target *target = joined->target;
    bool stays = target->portals_count == 0 || entry->place.file == target->portals->place.file;
    if ((stays && !has_authentication(later)) ||
        same_authentication(&entry->authentication, &later->authentication, joined->arena))
        return true;
    return fail_at(joined->error, &later->place,
                   "the host %.80s has other authentication at %s:%u; make the two agree, or give "
                   "it only in the file that has the portals",
                   names_of(later)->text, entry->place.file, entry->place.line);
}

static bool check_luns(const struct joined_entry *joined, const struct config_initiator *later) {
    size_t count;
    const struct config_lun *luns = luns_of(joined, later, &count);
    for (size_t index = 0; index < count; index++) {
        const struct config_lun *lun = &luns[index], *known = find_lun(joined, lun);
        if (known && !same_lun(known, lun))
            return fail_at(joined->error, later->luns ? &lun->place : &later->place,
                           "the host %.80s already has %s %.20s, with another disk or read_only, "
                           "at %s:%u; change or remove one",
                           names_of(later)->text, lun->lun.key, lun->lun.text, known->place.file,
                           known->place.line);
    }
    return true;
}

/* Clears the `place` of `later` if it was joined. */
static bool join(struct joined_entry *joined, struct config_initiator *later) {
    struct config_initiator *entry = joined->entry;
    if (later->place.file == joined->last_file || !names_of(later) || !name_count_of(later) ||
        (later->name.text && later->names) || !wants_joining(entry, later))
        return true;
    bool has_luns = entry->luns || later->luns;
    if (has_luns && !make_own_list(joined))
        return false;
    if (!check_authentication(joined, later) || (has_luns && !check_luns(joined, later)))
        return false;
    size_t count;
    const struct config_lun *luns = luns_of(joined, later, &count);
    joined->last_file = later->place.file;
    later->place.file = NULL;
    return !has_luns || add_luns(joined, luns, count);
}

bool join_host_entries(struct config_target *target, struct arena *arena, struct error *error) {
    size_t count = target->initiators_count;
    struct config_initiator **sorted =
        (struct config_initiator **)arena_array(arena, count, sizeof(void *));
    if (!sorted)
        return fail_for_memory(error);
    for (size_t index = 0; index < count; index++)
        sorted[index] = &target->initiators[index];
    qsort((void *)sorted, count, sizeof(void *), compare_entries);
    bool is_valid = true;
    for (size_t index = 0; is_valid && index < count;) {
        struct config_initiator *first = sorted[index++];
        struct joined_entry joined = {.target = target,
                                      .entry = first,
                                      .last_file = first->place.file,
                                      .numbers.compare = compare_numbers,
                                      .arena = arena,
                                      .error = error};
        while (is_valid && index < count && compare_hosts(first, sorted[index]) == 0)
            is_valid = join(&joined, sorted[index++]);
        setting_set_clear(&joined.numbers);
    }
    target->initiators_count = 0;
    for (size_t index = 0; index < count; index++)
        if (target->initiators[index].place.file)
            target->initiators[target->initiators_count++] = target->initiators[index];
    return is_valid;
}
