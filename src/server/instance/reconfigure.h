/* Moves a running server from one configuration generation to the next.
 *
 * It takes two steps, so that a change is all or nothing. server_set_endpoints does everything that
 * can fail, and undoes it if it does. server_switch_generation then cannot fail. */
#pragma once

#include "server/instance/instance.h"

/* Sets the listeners and the NFS exports to those of `config`. */
bool server_set_endpoints(struct server *server, const struct config *config, struct error *error);

/* Takes `next` over: releases the disks that it lacks, opens its new ones, and gives every
 * connection its catalog. */
void server_switch_generation(struct server *server, struct generation *next);

/* The same, for a generation that differs only in what was provisioned. It waits for no disk: open
 * the new one first, and close the deleted one. */
void server_switch_provisions(struct server *server, struct generation *next);

/* Frees the earlier generations if nothing points into them, and otherwise tries again later. */
void server_reclaim_generations(struct server *server);

/* Frees them without that check, for when the shards have stopped. */
void server_free_earlier_generations(struct server *server);
