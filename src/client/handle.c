/* A handle's own state: its last error, its options, and the facts about what it has opened. */
#include "client/handle.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *penstock_version(void) {
    return PENSTOCK_VERSION;
}

int handle_fail(struct penstock *disk, int code, const char *format, ...) {
    char text[sizeof disk->error.message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(disk->error.message, sizeof disk->error.message, text);
    disk->error.code = code ? code : EIO;
    return -disk->error.code;
}

int handle_adopt_error(struct penstock *disk, const struct error *error) {
    return handle_fail(disk, error->code, "%s", error->message);
}

const char *penstock_error(const struct penstock *disk) {
    return disk->error.message;
}

int penstock_set_option(struct penstock *disk, const char *name, const char *value) {
    if (disk->state != HANDLE_CLOSED)
        return handle_fail(disk, EISCONN, "set options before opening");
    struct error error;
    return client_options_set(&disk->options, name, value, &error)
               ? 0
               : handle_adopt_error(disk, &error);
}

void client_ignore_create(struct penstock *disk) {
    disk->ignores_create = true;
}

void penstock_on_notice(struct penstock *disk, penstock_listener *notice, void *context) {
    disk->notice = notice;
    disk->notice_context = context;
}

/* Parking an event loop that has deferred work makes its descriptor readable, and runs nothing. */
void handle_request_turn(struct penstock *disk) {
    if (!disk->is_polled_outside || disk->is_turning || disk->turn_is_due)
        return;
    disk->turn_is_due = true;
    loop_defer(disk->loop, &disk->deferred_work);
    loop_park(disk->loop);
}

/* ---- Facts ---- */

const struct backend_facts *client_facts(const struct penstock *disk) {
    return &disk->backend->facts;
}

uint64_t penstock_size(const struct penstock *disk) {
    return disk->state == HANDLE_OPEN ? disk->backend->facts.size_bytes : 0;
}

uint32_t penstock_block_size(const struct penstock *disk) {
    return disk->state == HANDLE_OPEN ? disk->backend->facts.block_bytes : 0;
}

static const char *type_name(const struct backend_facts *facts) {
    if (facts->holds_no_blocks)
        return "other";
    return facts->is_file ? "file" : "disk";
}

const char *penstock_property(const struct penstock *disk, const char *name) {
    if (disk->state != HANDLE_OPEN)
        return NULL;
    const struct backend_facts *facts = &disk->backend->facts;
    const char *const properties[][2] = {
        {"url", facts->url->text},
        {"transport", facts->transport},
        {"type", type_name(facts)},
        {"vendor", facts->vendor},
        {"product", facts->product},
        {"revision", facts->revision},
        {"serial", facts->serial},
        {"identity", facts->identity},
        {"origin", facts->origin},
        {"read_only", facts->read_only || disk->is_read_only ? "yes" : "no"},
        {"discard", facts->can_discard ? "yes" : "no"},
        {"max_transfer", disk->transfer_text},
    };
    for (size_t i = 0; i < array_length(properties); i++)
        if (strcmp(name, properties[i][0]) == 0)
            return properties[i][1] && *properties[i][1] ? properties[i][1] : NULL;
    return NULL;
}
