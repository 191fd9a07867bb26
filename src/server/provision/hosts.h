/* Mapping disks to hosts, and unmapping them. */
#pragma once

#include "server/instance/action.h"

action_function disk_map_action, disk_unmap_action;
