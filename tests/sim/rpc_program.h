/* A small RPC program over the simulated stores. It moves data as NFS does, with no file system.
 *
 *   call    disk, offset (64 bits), then for a read its length, for a write `durable` and the data
 *   reply   an errno value, then for a read the data, for a write the length written
 *
 * A transfer may fall short, by whole blocks.
 */
#pragma once

#include "rpc/program.h"
#include "sim/world.h"

enum { PROGRAM_NUMBER = 0x20000000, PROGRAM_VERSION = 1 };
enum { PROCEDURE_READ = 1, PROCEDURE_WRITE, PROCEDURE_FLUSH, PROCEDURE_COUNT };

struct rpc_program simulated_program(struct sim_world *world);
