#include "server/takeover_check.h"

#include "base/json.h"
#include "block/state/reservation_file.h"
#include "config/setting.h"
#include "nfs/server.h"
#include "server/disks/medium.h"
#include "server/instance/preflight.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>

static bool check_server_id(const struct state *state, const json_t *handover,
                            struct error *error) {
    const char *running = json_text_at(handover, "server_id");
    return strcmp(running, hexadecimal_text(state->server_id, SERVER_ID_BYTES).text) == 0 ||
           fail(error, EINVAL,
                "%.300s is not the running server's, so disks would change identity; restore it",
                state_path(state, "server.json").text);
}

static bool check_medium(const struct state *state, const struct derived_identity *identity,
                         struct error *error) {
    return medium_load(state, identity, &(struct medium_record){0}, error);
}

static bool check_reservations(const struct state *state, const struct derived_identity *identity,
                               struct error *error) {
    struct reservations *reservations = reservations_load(
        state_path(state, "reservations/%s", naa_text(identity->naa).text).text, error);
    free(reservations);
    return reservations != NULL;
}

/* The records are named by their disks' NAA identifiers. Any other name is a draft. */
static bool check_disk_records(const struct state *state, const char *folder,
                               bool (*check)(const struct state *state,
                                             const struct derived_identity *identity,
                                             struct error *error),
                               struct error *error) {
    struct state_path path = state_path(state, "%s", folder);
    DIR *directory = opendir(path.text);
    if (!directory)
        return errno == ENOENT || fail_errno(error, "cannot read %.300s", path.text);
    bool is_sound = true;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
    for (const struct dirent *entry; is_sound && (entry = readdir(directory));) {
        struct derived_identity identity = {0};
        struct error cause;
        if (parse_hexadecimal(entry->d_name, identity.naa, sizeof identity.naa) > 0 &&
            !check(state, &identity, &cause))
            is_sound = fail(error, cause.code, "a disk would be offline: %.450s", cause.message);
    }
    closedir(directory);
    return is_sound;
}

bool takeover_check(struct config *config, const struct server_options *options,
                    struct error *error) {
    struct state state;
    return state_inspect(&state, options->state_directory, error) &&
           check_server_id(&state, options->handover, error) &&
           server_would_start(config, &state, error) &&
           check_disk_records(&state, "media", check_medium, error) &&
           check_disk_records(&state, "reservations", check_reservations, error) &&
           nfs_check_records(state_path(&state, "nfs").text, error);
}

int takeover_answer(const struct error *failure) {
    json_t *answer = json_pack("{sbso*}", "ready", !failure, "error",
                               failure ? json_text(failure->message) : NULL);
    bool is_written = json_dumpf(answer, stdout, JSON_COMPACT) == 0;
    json_decref(answer);
    return is_written && !failure ? EXIT_SUCCESS : EXIT_FAILURE;
}
