/* Adding, removing and showing exports. */
#pragma once

#include "server/instance/action.h"

action_function export_add_action, export_remove_action, export_show_action;
