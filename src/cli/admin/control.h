/* Requests to a running server over its control socket, and the printing of its replies. */
#pragma once

#include "base/json.h"
#include "cli/cli.h"
#include "cli/print.h"

#include <stdio.h>

enum { OPTION_STATE = OPTION_FIRST_OWN, OPTION_FIRST_CONTROL };

#define STATE_OPTION \
    { "state", required_argument, NULL, OPTION_STATE }
#define STATE_OPTION_HELP "  --state DIR                the server's state directory\n"

/* As next_option, but it takes --state itself. */
int next_control_option(const struct command *command, int argc, char **argv,
                        const struct option *options);

/* Exits with a usage error unless exactly one operand is left, or with NULL for `name`, none. */
const char *control_operand(const struct command *command, int argc, char **argv, const char *name);

/* Takes the request over. These return NULL after reporting a failure. */
FILE *control_send(json_t *request);
json_t *control_receive(FILE *server);
json_t *control_call(json_t *request);

/* As control_call, but it gives up after `limit_s` unless that is 0, and reports nothing itself. It
 * uses SIGALRM. */
json_t *control_call_within(json_t *request, unsigned limit_s, struct error *error);

/* The server's state directory, as it was given: NULL for the default. */
const char *control_state_directory(void);

/* Prints a reply's lines and any error, frees it, and returns the exit status. */
int control_print_reply(json_t *reply);

/* As a JSON string. Exits if it cannot be made absolute. */
json_t *absolute_path_of(const char *path);

/* Adds rates to each disk, export, client and connection of a status, from an `earlier` one, and
 * latency percentiles: those of the time between the two, or else those since the start. */
void status_add_figures(json_t *status, const json_t *earlier, bool recent_latency);
void status_drop_histograms(json_t *status);

/* Replaces the queues of each NVMe controller by one connection with their sums and their number,
 * as `queues`. Its `ledger` is that of the `queue` which has used the most send slots. */
void status_join_queues(json_t *status);

struct duration_text {
    char text[24];
};

struct duration_text duration_text(double microseconds); /* "12 us", "3.4 ms", "-" for 0 */

static inline double json_number_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

/* "store 3, host 1" for an object of counts, and "" if all are 0. */
struct counts_text {
    char text[160];
};

struct counts_text counts_text(json_t *counts);
