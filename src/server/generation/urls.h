/* The addresses and URLs by which hosts reach what is served. */
#pragma once

#include "config/config.h"

#include <ifaddrs.h>

/* No host can connect to a wildcard, so this puts one of the machine's addresses in its place. It
 * prefers one in a network of the export's clients, and then one that other machines can reach.
 * `export` may be NULL. */
struct address reachable_address(struct address address, const struct ifaddrs *interfaces,
                                 const struct export_description *export);

typedef void export_address_visitor(void *context, const struct config *config,
                                    const struct address *address,
                                    const struct export_description *export);

/* Visits the addresses at which the export's clients are likely to reach it. */
void export_each_address(const struct config *config, const struct export_description *export,
                         const struct ifaddrs *interfaces, export_address_visitor *visit,
                         void *context);

struct url_text {
    char text[3 * EXPORT_PATH_BYTES_MAX + 128];
};

/* `protocol` is one bit of a portal's `protocols`. */
struct url_text disk_url(unsigned protocol, const struct address *address,
                         const struct catalog_target *target, unsigned number);

struct url_text export_url(struct address address, uint16_t port, const char *name,
                           const char *transport);
