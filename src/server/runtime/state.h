/* The state directory: what must outlive the process. Every call here blocks. */
#pragma once

#include "base/error.h"

#include <limits.h>

enum { SERVER_ID_BYTES = 16 };

/* It does not change while it is open, so any thread may use it. */
struct state {
    char directory[PATH_MAX - NAME_MAX];
    int lock_fd;
    uint8_t server_id[SERVER_ID_BYTES];
    /* Until this time the directory was used by a version that kept no records in media/. It is 0
     * if that never happened. */
    int64_t records_since_s;
};

/* Creates what is missing, and takes the lock. A NULL `directory` is this user's default. `lock_fd`
 * is -1, or a descriptor that has the lock already, which is taken over. */
bool state_open(struct state *state, const char *directory, int lock_fd, struct error *error);
void state_close(struct state *state);

/* Reads the server id of a directory that another process has open. It changes nothing. */
bool state_inspect(struct state *state, const char *directory, struct error *error);

/* Only fills in `directory`. */
bool state_locate(struct state *state, const char *given, struct error *error);

struct state_path {
    char text[PATH_MAX];
};

/* The path of a name within the directory. The name must have fewer than NAME_MAX bytes. */
struct state_path state_path(const struct state *state, const char *format, ...) PRINTF_LIKE(2);
