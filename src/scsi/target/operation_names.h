/* The names of operation codes, as a trace shows them. */
#pragma once

#include <stdint.h>

const char *operation_name(uint8_t opcode); /* "UNKNOWN" for one that is not served */
