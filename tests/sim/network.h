/* What lies between the hosts and the server: the loopback provider under a strict device at each
 * end, or the verbs provider on two simulated adapters. TCP runs beside either. */
#pragma once

#include "sim/world.h"

/* Sets the world's two providers. */
void network_create(struct sim_world *world);
void network_destroy(struct sim_world *world); /* and checks that nothing is left on it */

void network_check_rules(struct sim_world *world);
bool network_pins_server_memory(const struct sim_world *world);

/* The connections, on TCP and then on RDMA. The next two take an index below this. */
size_t network_connection_count(const struct sim_world *world);
void network_cut(struct sim_world *world, size_t index);
void network_silence(struct sim_world *world, size_t index);
void network_set_cut_rate(struct sim_world *world, uint32_t cut_one_in);
