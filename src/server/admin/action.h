/* The actions of this folder. */
#pragma once

#include "server/instance/action.h"

/* apply.c */
bool apply_action(struct action *action);

/* config.c */
bool config_action(struct action *action);

/* nfs_lists.c */
bool clients_action(struct action *action);
bool locks_action(struct action *action);

/* maintenance.c */
bool offline_action(struct action *action);
bool online_action(struct action *action);
bool accept_action(struct action *action);
bool flush_action(struct action *action);
bool disconnect_action(struct action *action);
bool reservations_action(struct action *action);
