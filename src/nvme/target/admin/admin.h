/* The admin command set, the properties and the events of a controller. Every queue here is a
 * connected admin queue. The files are listed from the lowest to the highest. */
#pragma once

#include "nvme/target/engine.h"

#define NVME_VERSION UINT32_C(0x010400)

static inline struct nvme_admin *nvme_admin_of(const struct nvme_queue *queue) {
    return &queue->controller->admin;
}

/* ---- page.c ---- */

/* The part of a log page that a host has asked for. */
struct nvme_page {
    uint8_t *bytes;
    uint64_t offset_bytes, length_bytes;
};

/* Copies whatever falls in that part. */
void nvme_page_put(const struct nvme_page *page, uint64_t offset_bytes, const void *bytes,
                   size_t length_bytes);

/* Fills a field with text and then spaces. */
void nvme_put_padded(uint8_t *field, size_t field_bytes, const char *text);

/* The subsystem's settings, with its defaults filled in apart from the serial number. */
struct nvme_subsystem nvme_subsystem_of(const struct nvme_queue *queue);

/* ---- events.c ---- */

enum nvme_event { ON_END, ON_NAMESPACES, ON_ANA, ON_DISCOVERY, ON_RESERVATION, NVME_EVENT_KINDS };

nvme_server nvme_serve_event_request;
void nvme_event_raise(struct nvme_queue *queue, enum nvme_event event);
void nvme_event_clear(struct nvme_queue *queue, enum nvme_event event); /* its log has been read */
void nvme_events_enable(struct nvme_queue *queue, uint32_t events);
void nvme_events_reset(struct nvme_queue *queue);
uint32_t nvme_supported_events(const struct nvme_queue *queue);

/* ---- namespaces.c ---- */

/* Compares the session's disks with what the host was last told, and raises the events that are
 * due. False without memory. */
bool nvme_namespaces_review(struct nvme_queue *queue, bool map_is_new);

/* Each returns NULL if the host has no such namespace. The path is up to date. */
struct nvme_namespace *nvme_namespace_find(const struct nvme_queue *queue, uint32_t nsid);
struct path *nvme_namespace_path(const struct nvme_queue *queue, uint32_t nsid);

/* ---- discovery.c ---- */

/* Returns the length of the whole log. */
uint64_t nvme_write_discovery_log(struct nvme_queue *queue, const struct nvme_page *page);
bool nvme_discovery_has_changed(struct nvme_queue *queue); /* for this host, since the last call */

/* ---- identify.c, features.c, logs.c and properties.c ---- */

nvme_server nvme_serve_identify, nvme_serve_get_features, nvme_serve_set_features, nvme_serve_log;
bool nvme_serve_property(struct nvme_command *command);

/* ---- admin.c ---- */

nvme_server nvme_serve_admin;
bool nvme_admin_start(struct nvme_queue *queue);  /* false without memory */
void nvme_admin_review(struct nvme_queue *queue); /* after a change of catalog */
