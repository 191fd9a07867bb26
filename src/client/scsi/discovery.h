/* A back end that only lists: a host's targets, or a target's LUNs. It takes no requests. */
#pragma once

#include "client/common/backend.h"

struct backend *discovery_open(const struct backend_setup *setup, struct error *error);
