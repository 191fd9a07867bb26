/* Tracks every channel of both ends: the linker sends their creation and destruction through here.
 * A channel must not be destroyed with any work or resource outstanding, nor end because a peer
 * broke a rule. */
#pragma once

#include "sim/world.h"

/* `check_first` runs before a channel's own checks, because a strict device can name a broken rule
 * more exactly than the channel that was ended by it. */
void channels_start_tracking(struct sim_statistics *statistics, void (*check_first)(void *context),
                             void *context);

bool channels_all_gone(void);
bool channels_all_idle(void);
unsigned channels_count_failures(void); /* of connections that neither end meant to close */
void channels_trace(void);
