/* The options of tgt's disks: which line wins, and what reaches tgtd of its value. */
#include "config/import/tgt.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { WRITE_CACHE_ENABLED = 0x04 };

/* tgt-admin uses the first kind itself, and hands the second to tgtd as it does `params`. */
static const char admin_keys[] =
    " lun write-cache block-size device-type bs-type bsoflags allow-in-use ";
static const char parameter_keys[] = " vendor_id product_id product_rev scsi_id scsi_sn readonly "
                                     "online path mode_page lbppbe thin_provisioning ";
static const char omitted_keys[] = " sense_format removable la_lba optimal_xfer_gran "
                                   "optimal_xfer_len bsopts rotation_rate ";

bool tgt_is_disk_key(const char *key) {
    return is_listed(admin_keys, key) || is_listed(parameter_keys, key) ||
           is_listed(omitted_keys, key) || is_listed(" params backing-store direct-store ", key);
}

void tgt_omit(struct import *import, const struct place *place, const char *kind, const char *key) {
    char *lower = import_format(import, "%.40s", key);
    for (char *letter = lower; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    bool is_miscased = strcmp(lower, key) != 0 &&
                       (tgt_is_disk_key(lower) ||
                        is_listed(" target driver default-driver controller_tid initiator-address "
                                  "initiator-name incominguser outgoinguser incomingdiscoveryuser "
                                  "outgoingdiscoveryuser ",
                                  lower));
    import_omit(import, place, "the %s %.40s%s", kind, key,
                is_miscased ? ", which tgt ignores too; write it in lower case to make it count"
                            : "");
}

static size_t number_variable_bytes(const char *text) {
    return strncmp(text, "${tid}", 6) == 0 || strncmp(text, "${lun}", 6) == 0 ? 6 : 0;
}

const char *tgt_expand(struct import *import, const char *value, uint32_t target_id, uint64_t lun) {
    char *expanded = import_array(import, 4 * strlen(value) + 1, 1), *to = expanded;
    while (*value) {
        size_t variable_bytes = number_variable_bytes(value);
        if (variable_bytes)
            to += sprintf(to, "%ju", (uintmax_t)(value[2] == 't' ? target_id : lun));
        else
            *to++ = *value;
        value += max_size(variable_bytes, 1);
    }
    return expanded;
}

/* Up to tgt 1.0.95 a value passes through a shell in double quotes, where a variable becomes
 * nothing. Later versions fill in ${tid} and ${lun}, in `params` alone, so a file that uses those
 * there is taken to be for a later version. */
static char *without_variables(struct import *import, const struct tgt_entry *entry) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    char *value = import_format(import, "%s", entry->value), *to = value;
    bool is_filled = false, is_uncertain = strpbrk(value, "`\"\\");
    for (const char *from = entry->value; *from;) {
        bool is_kept = tgt_is(entry, "params") && number_variable_bytes(from);
        is_filled |= is_kept;
        if (*from != '$' || is_kept || !from[1]) {
            *to++ = *from++;
            continue;
        }
        is_uncertain = true;
        bool has_braces = from[1] == '{';
        from += 1 + has_braces;
        from += strspn(from, letters);
        from += has_braces && *from == '}';
    }
    *to = '\0';
    if (is_uncertain)
        import_omit(import, &entry->place,
                    "whatever tgt-admin's shell made of this %s, which depends on its version; it "
                    "is taken as '%.100s', so compare it with 'tgtadm --op show --mode target'",
                    entry->key, value);
    else if (is_filled)
        import_warn(import, &entry->place,
                    "${tid} and ${lun} are filled in, as tgt does since 1.0.96; older versions "
                    "leave nothing in their place");
    return value;
}

/* A mode page is PAGE:SUBPAGE:LENGTH:BYTE:... */
static void read_parameters(struct import *import, const struct place *place, char *rest,
                            json_t *options) {
    while (rest) {
        char *value = strsep(&rest, ",");
        const char *key = trim_blanks(strsep(&value, "="));
        bool is_page = strcmp(key, "mode_page") == 0;
        if (is_page && value && strncmp(value, "8:0:18:", 7) == 0)
            import_set_text(options, key,
                            strtoul(value + 7, NULL, 0) & WRITE_CACHE_ENABLED ? "on" : "off");
        else if (!is_page && is_listed(parameter_keys, key))
            import_set_text(options, key, value);
        else if (*key)
            tgt_omit(import, place, "disk option", key);
    }
}

static bool read_lines(struct import *import, const struct tgt_entry *block, json_t *lines,
                       json_t *params) {
    bool is_target = tgt_is(block, "target");
    for (const struct tgt_entry *entry = block->children; entry; entry = entry->next) {
        const char *key = entry->key;
        if (is_target && (!tgt_is_disk_key(key) || is_listed(" backing-store direct-store ", key)))
            continue;
        if (json_object_get(lines, key) && !tgt_is(entry, "mode_page"))
            return fail_at(import->error, &entry->place,
                           "tgt-admin takes only one %s here; remove the other", key);
        if (is_target && tgt_is(entry, "block-size"))
            import_omit(import, &entry->place,
                        "block-size, which tgt obeys only in a disk's block");
        else if (is_listed(admin_keys, key))
            import_set_text(lines, key, entry->value);
        else if (tgt_is(entry, "params"))
            read_parameters(import, &entry->place, without_variables(import, entry), params);
        else if (is_listed(parameter_keys, key))
            read_parameters(import, &entry->place,
                            import_format(import, "%s=%s", key, without_variables(import, entry)),
                            lines);
        else
            tgt_omit(import, &entry->place, "disk option", key);
    }
    return true;
}

bool tgt_target_options(struct import *import, const struct tgt_entry *target, json_t *of_target) {
    json_t *lines = json_object(), *params = json_object();
    json_object_set_new(of_target, "lines", lines);
    json_object_set_new(of_target, "params", params);
    return read_lines(import, target, lines, params);
}

/* tgt-admin applies the block, then those of the target's lines that the block has no line for,
 * and then the target's params. The target's lun and mode page win too. */
bool tgt_disk_options(struct import *import, const struct tgt_entry *disk, const json_t *of_target,
                      json_t *options) {
    json_t *lines = json_object(), *defaults = json_object_get(of_target, "lines");
    bool is_read = read_lines(import, disk, lines, options);
    /* Within a block the order is left to chance, so either may protect the disk. */
    if (json_object_get(lines, "readonly") && strtol(json_text_at(options, "readonly"), NULL, 10))
        import_set_text(lines, "readonly", "1");
    json_object_update(options, defaults);
    json_object_update_new(options, lines);
    import_set_text(options, "lun", json_text_at(defaults, "lun"));
    import_set_text(options, "mode_page", json_text_at(defaults, "mode_page"));
    json_object_update(options, json_object_get(of_target, "params"));
    return is_read;
}
