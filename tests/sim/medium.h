/* A disk's store. It ends requests in any order, touches their buffers at any time before that, and
 * keeps only each sector's content, which it checks as it arrives. A RAM disk keeps real bytes. */
#pragma once

#include "sim/world.h"
#include "store/store.h"

struct sim_medium *medium_create(struct sim_world *world, unsigned disk);
void medium_destroy(struct sim_medium *medium);
struct store *medium_store(struct sim_medium *medium);

void medium_stall(struct sim_medium *medium, uint64_t duration_ns);
void medium_set_failing(struct sim_medium *medium, bool fails_next_request);
uint32_t medium_count_failures(const struct sim_medium *medium);
bool medium_has_lost_a_flush(const struct sim_medium *medium);

/* Checks the sectors as they are now or, if `after_power_loss`, as they would then be. */
void medium_check(struct sim_medium *medium, struct view *view, uint32_t first_sector,
                  uint32_t sector_count, bool after_power_loss);
