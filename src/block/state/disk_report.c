/* A copy of a disk's state, for an administrator. */
#include "base/text.h"
#include "block/state/port_groups.h"
#include "block/state/reservations.h"

#include <stdlib.h>
#include <string.h>

static const char *const type_names[] = {
    [UNRESERVED] = "none",
    [WRITE_EXCLUSIVE] = "write exclusive",
    [EXCLUSIVE_ACCESS] = "exclusive access",
    [WRITE_EXCLUSIVE_REGISTRANTS_ONLY] = "write exclusive, registrants only",
    [EXCLUSIVE_ACCESS_REGISTRANTS_ONLY] = "exclusive access, registrants only",
    [WRITE_EXCLUSIVE_ALL_REGISTRANTS] = "write exclusive, all registrants",
    [EXCLUSIVE_ACCESS_ALL_REGISTRANTS] = "exclusive access, all registrants",
};

static void describe_reservations(const struct reservations *reservations,
                                  struct block_disk_report *report) {
    report->reservation_type = reservations->type;
    report->reservation_name = type_names[reservations->type];
    report->reservations_persist = reservations->persistent;
    report->registration_count = reservations->count;
    for (size_t i = 0; i < reservations->count; i++) {
        const struct registration *registration = &reservations->registrations[i];
        const struct registrant *id = &registration->id;
        struct registration_report *entry = &report->registrations[i];
        text_copy(entry->host, sizeof entry->host, id->host_name);
        text_copy(entry->target, sizeof entry->target, id->target_name);
        entry->key = registration->key;
        entry->is_whole_host = id->kind == REGISTRANT_WHOLE_HOST;
        if (id->kind != REGISTRANT_UNIQUE_ID)
            memcpy(entry->host_port, id->id, sizeof entry->host_port);
        entry->relative_port = gateway_port(id->relative_port, id->gateway);
        entry->holds = registration_holds(reservations, registration);
    }
}

static struct block_disk_report *describe(const struct block_disk *disk) {
    static const struct reservations none;
    const struct reservations *reservations = disk->reservations ? disk->reservations : &none;
    const struct medium *medium = &disk->medium;
    struct block_disk_report *report =
        calloc(1, sizeof *report + reservations->count * sizeof report->registrations[0] +
                      disk->port_group_count * sizeof *report->port_groups);
    if (!report)
        return NULL;
    *report = (struct block_disk_report){
        .is_online = disk->store && !disk->is_out_of_step,
        .is_read_only = disk->read_only || medium->read_only || disk->settings.write_protected,
        .is_thin = medium->is_thin,
        .is_owned_here = disk_is_owned_here(disk),
        .write_cache = disk_write_cache(disk),
        .size_bytes = medium->block_count << medium->block_shift,
        .block_bytes = UINT32_C(1) << medium->block_shift,
        .port_groups = (void *)&report->registrations[reservations->count],
        .port_group_count = disk->port_group_count,
        .io_failures = disk->io_failures,
        .space_failures = disk->space_failures,
        .stalls = disk->stalls.count,
    };
    for (size_t i = 0; i < disk->port_group_count; i++) {
        const struct port_group_options *group = &disk->port_groups[i].settings;
        report->port_groups[i] = (struct port_group_options){
            .id = group->id, .state = group->state, .preferred = group->preferred};
    }
    if (disk->is_reserved)
        text_copy(report->reserver, sizeof report->reserver, disk->reserver.host_name);
    describe_reservations(reservations, report);
    return report;
}

struct block_disk_report *block_disk_describe(struct block_disk *disk) {
    server_lock(disk->server);
    struct block_disk_report *report = describe(disk);
    server_unlock(disk->server);
    return report;
}
