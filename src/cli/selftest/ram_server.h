/* The self-test's server, on a thread of this process. It has two RAM disks, and two files of the
 * same sizes in an export in memory. Its ports are whichever are free. */
#pragma once

#include "cli/selftest/machine.h"
#include "cli/selftest/scratch.h"
#include "server/instance/options.h"

#include <pthread.h>
#include <semaphore.h>

enum { LUN_COUNT = 2 };
#define FIRST_LUN_BYTES (32 * MIB)
#define SECOND_LUN_BYTES (16 * MIB)
#define RAM_SERVER_SCRATCH_BYTES (FIRST_LUN_BYTES + SECOND_LUN_BYTES + MIB)

#define RAM_SERVER_TARGET "iqn.2026-12.local.penstock:selftest"
#define RAM_SERVER_SUBSYSTEM "nqn.2026-12.local.penstock:selftest"
#define RAM_SERVER_SRP_GUID "00000000005e1f00"

/* Each has its own, because an iWARP adapter cannot share a port with TCP. */
enum service {
    SERVICE_ISCSI,
    SERVICE_ISER,
    SERVICE_SRP,
    SERVICE_NVME,
    SERVICE_NFS,
    SERVICE_NFS_RDMA,
    SERVICES
};

struct ram_server {
    const struct machine *machine;
    uint16_t ports[SERVICES];
    char export_path[PATH_MAX + sizeof "/export"];
    /* A random word for each LUN. It is the name of its file, and the SRP port id and the end of
     * the iSCSI name and the NQN that the server admits. */
    struct hexadecimal_text keys[LUN_COUNT];

    char state_path[PATH_MAX + sizeof "/state"];
    struct arena *arena; /* holds the text of the configuration */
    struct config *config;
    struct server_embedding embedding;
    pthread_t thread;
    sem_t has_answered; /* it is ready, or has failed */
    bool is_ready, has_stopped_cleanly;
};

#define RAM_SERVER_HOST_PREFIX "iqn.2026-12.invalid.penstock:"
#define RAM_SERVER_NQN_PREFIX "nqn.2026-12.invalid.penstock:"

/* It takes the log over. Keep `server` for as long as the process, in case it never stops. */
bool ram_server_start(struct ram_server *server, const struct machine *machine,
                      const struct scratch *scratch, struct error *error);
bool ram_server_stop(struct ram_server *server, struct error *error);

/* The list `connections` of its status, or NULL if it does not answer. */
json_t *ram_server_connections(const struct ram_server *server);

/* The lines that it has logged since the last call: all of them, or its warnings and errors. */
json_t *ram_server_take_log(bool wants_all);
