/* The actions of `penstock disk` and `penstock export`. */
#pragma once

#include "server/instance/action.h"

action_function *provision_find_action(const char *command); /* or NULL */
