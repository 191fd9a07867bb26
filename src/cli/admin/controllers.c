/* The server reports each queue of an NVMe controller as the connection that it is. A person wants
 * one entry for the controller, which is made here. */
#include "cli/admin/control.h"

#include <string.h>

static void add_numbers(json_t *sum, json_t *more, const char *key) {
    const json_t *value = json_object_get(more, key);
    if (json_is_real(value))
        json_object_set_new(sum, key, json_real(json_number_at(sum, key) + json_real_value(value)));
    else if (value)
        json_set_count(sum, key, (uint64_t)(json_integer_at(sum, key) + json_integer_value(value)));
}

static void add_waiting(json_t *controller, const json_t *queue) {
    json_t *waiting = json_object_get(queue, "waiting"), *count;
    const char *reason;
    if (!json_object_get(controller, "waiting"))
        json_object_set_new(controller, "waiting", json_object());
    json_object_foreach(waiting, reason, count)
        add_numbers(json_object_get(controller, "waiting"), waiting, reason);
}

/* A disk counts as cached if it is so on any queue. */
static void add_caching(json_t *disks, json_t *disk) {
    size_t index;
    json_t *known;
    json_array_foreach(disks, index, known) {
        if (strcmp(json_text_at(known, "name"), json_text_at(disk, "name")) != 0)
            continue;
        if (strcmp(json_text_at(disk, "write_cache"), "on") == 0)
            json_array_set(disks, index, disk);
        return;
    }
    json_array_append(disks, disk);
}

static json_int_t peak_of(const json_t *entry) {
    const json_t *slots = json_object_get(json_object_get(entry, "ledger"), "send_slots");
    return slots ? json_integer_at(slots, "high_water") : -1;
}

static void add_queue(json_t *controller, json_t *queue) {
    static const char *const sums[] = {"commands",       "iops",           "in_flight",
                                       "read_bytes",     "read_mib_per_s", "written_bytes",
                                       "write_mib_per_s"};
    size_t index;
    json_t *disk;
    json_set_count(controller, "queues", (uint64_t)json_integer_at(controller, "queues") + 1);
    for (index = 0; index < array_length(sums); index++)
        add_numbers(controller, queue, sums[index]);
    add_waiting(controller, queue);
    json_array_foreach(json_object_get(queue, "disks"), index, disk)
        add_caching(json_object_get(controller, "disks"), disk);
    if (json_integer_at(queue, "queue") == 0)
        json_object_set(controller, "address", json_object_get(queue, "address"));
    if (peak_of(queue) > peak_of(controller)) {
        json_object_set(controller, "ledger", json_object_get(queue, "ledger"));
        json_object_set(controller, "queue", json_object_get(queue, "queue"));
    }
}

static json_t *start_controller(const json_t *queue) {
    static const char *const names[] = {"host",     "address", "portal",
                                        "protocol", "target",  "controller"};
    json_t *controller = json_pack("{s[]}", "disks");
    for (size_t index = 0; index < array_length(names); index++)
        json_object_set(controller, names[index], json_object_get(queue, names[index]));
    return controller;
}

void status_join_queues(json_t *status) {
    json_t *joined = json_array(), *controllers = json_object(), *entry;
    size_t index;
    json_array_foreach(json_object_get(status, "connections"), index, entry) {
        if (!json_object_get(entry, "controller")) {
            json_array_append(joined, entry);
            continue;
        }
        json_t *key = json_sprintf("%lld\n%s\n%s", json_integer_at(entry, "controller"),
                                   json_text_at(entry, "host"), json_text_at(entry, "target"));
        json_t *controller = json_object_get(controllers, json_string_value(key));
        if (!controller && json_array_append_new(joined, controller = start_controller(entry)) == 0)
            json_object_set(controllers, json_string_value(key), controller);
        add_queue(json_object_get(controllers, json_string_value(key)), entry);
        json_decref(key);
    }
    json_decref(controllers);
    json_object_set_new(status, "connections", joined);
}
