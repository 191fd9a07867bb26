/* The server only counts. Rates and percentiles are worked out here, from two of its reports. */
#include "cli/admin/control.h"

#include <math.h>

/* The key is the text of two fields. Returns the entry that had that key already, or NULL. */
static json_t *find_or_add(json_t *index, json_t *entry, const char *first, const char *second) {
    json_t *key = json_sprintf("%s\n%s", json_text_at(entry, first), json_text_at(entry, second));
    json_t *found = json_object_get(index, json_string_value(key));
    if (!found)
        json_object_set(index, json_string_value(key), entry);
    json_decref(key);
    return found;
}

static double growth_of(const json_t *now, const json_t *before, const char *counter) {
    return fmax(0, (double)(json_integer_at(now, counter) - json_integer_at(before, counter)));
}

static void set_rounded(json_t *entry, const char *key, double value) {
    json_object_set_new(entry, key, json_real(round(value * 100) / 100));
}

/* A histogram maps each bucket's upper bound, in nanoseconds and in order, to its count. */
static double percentile_us(json_t *now, const json_t *before, double fraction) {
    const char *bound;
    json_t *count;
    double total = 0, passed = 0;
    json_object_foreach(now, bound, count) total += growth_of(now, before, bound);
    json_object_foreach(now, bound, count) {
        passed += growth_of(now, before, bound);
        if (total > 0 && passed >= fraction * total)
            return strtod(bound, NULL) / 1000;
    }
    return 0;
}

static void add_latency(json_t *disk, const json_t *before) {
    json_t *now = json_object_get(disk, "histogram");
    const json_t *earlier = json_object_get(before, "histogram");
    set_rounded(disk, "p50_us", percentile_us(now, earlier, 0.5));
    set_rounded(disk, "p99_us", percentile_us(now, earlier, 0.99));
    set_rounded(disk, "p999_us", percentile_us(now, earlier, 0.999));
}

static void add_rates(json_t *entry, const json_t *before, double seconds) {
    set_rounded(entry, "iops", growth_of(entry, before, "commands") / seconds);
    if (!json_object_get(entry, "read_bytes"))
        return;
    set_rounded(entry, "read_mib_per_s", growth_of(entry, before, "read_bytes") / MIB / seconds);
    set_rounded(entry, "write_mib_per_s",
                growth_of(entry, before, "written_bytes") / MIB / seconds);
}

void status_add_figures(json_t *status, const json_t *earlier, bool recent_latency) {
    static const char *const lists[][3] = {{"disks", "name", "serial"},
                                           {"exports", "path", "path"},
                                           {"nfs_clients", "address", "address"},
                                           {"connections", "address", "portal"}};
    double seconds = fmax(growth_of(status, earlier, "uptime_ms"), 1) / 1000;
    for (size_t kind = 0; kind < array_length(lists); kind++) {
        const char *const *keys = lists[kind];
        json_t *index = json_object(), *entry;
        size_t position;
        json_array_foreach(json_object_get(earlier, keys[0]), position, entry)
            find_or_add(index, entry, keys[1], keys[2]);
        json_array_foreach(json_object_get(status, keys[0]), position, entry) {
            const json_t *before = find_or_add(index, entry, keys[1], keys[2]);
            add_rates(entry, before, seconds);
            if (json_object_get(entry, "histogram"))
                add_latency(entry, recent_latency ? before : NULL);
        }
        json_decref(index);
    }
}

void status_drop_histograms(json_t *status) {
    const char *name;
    json_t *list;
    json_object_foreach(status, name, list) {
        for (size_t index = 0; index < json_array_size(list); index++) {
            json_t *entry = json_array_get(list, index);
            json_object_del(entry, "histogram");
            json_object_del(entry, "read_histogram");
            json_object_del(entry, "write_histogram");
        }
    }
}
