/* Knows every channel of both ends, because the linker sends their births and deaths through here.
 * A channel must not be destroyed with anything still out, nor end because a peer broke a rule. */
#pragma once

#include "sim/world.h"

/* `check_first` may know a better name for a broken rule than the channel that it ended. */
void channels_start_tracking(struct tally *tally, void (*check_first)(void *context),
                             void *context);

bool channels_all_gone(void);
bool channels_all_idle(void);
unsigned channels_count_failures(void); /* of connections that neither end meant to close */
void channels_trace(void);
