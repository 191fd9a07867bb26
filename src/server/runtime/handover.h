/* What a server tells the program that replaces it. Both may be of any release, so this is a format
 * with a version: docs/internals/restart.md lists its members. It is a JSON object, in a file whose
 * descriptor's number is in an environment variable. */
#pragma once

#include "base/error.h"
#include "base/json.h"

enum { HANDOVER_VERSION = 1 };

/* Sets `handover` to NULL if the process was started without one. Call it before any thread. */
bool handover_receive(json_t **handover, struct error *error);

/* Whether it only asks if this program could take over. */
bool handover_is_check(const json_t *handover);

/* The descriptor that a member names, or -1. `object` may be NULL. */
int handover_descriptor(const json_t *object, const char *key);
int handover_duplicate(const json_t *object, const char *key);

/* Closes all the descriptors that it names but its clients', and all those in base/net/kept.h. */
void handover_close(const json_t *handover);

/* Starts the program in a process group of its own, with this server's `arguments` and these two
 * descriptors as its standard output and error. Returns its process id, or -1. */
pid_t handover_spawn(const json_t *handover, char *const *arguments, int output_fd, int error_fd,
                     struct error *error);

/* Replaces this program. It passes on the descriptors that the hand-over names, those in
 * base/net/kept.h, and no others but the standard three. It returns only if it fails. */
void handover_execute(json_t *handover, char *const *arguments, struct error *error);

/* After a failure, runs the program that made the hand-over, which serves again and reports
 * `cause`. It returns if there is none: `handover` may be NULL, or have been returned already. */
void handover_return(json_t *handover, char *const *arguments, const struct error *cause);
