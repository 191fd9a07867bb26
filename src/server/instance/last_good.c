#include "server/instance/last_good.h"

#include "base/crc32c.h"
#include "base/log.h"
#include "config/load/load.h"
#include "config/print.h"
#include "config/validate/validate.h"
#include "server/instance/readiness.h"
#include "store/state_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first line gives the format's version, and a checksum of the rest. A file that has been cut
 * short may still be valid YAML, and lack the line that demands a secret. */
#define FILE_NAME "last-good.yaml"
#define HEADER_START "# Penstock's last good configuration, format "
#define HEADER_FORMAT HEADER_START "1, crc32c %08x\n"

struct header_text {
    char text[sizeof HEADER_FORMAT + 8];
};

static struct header_text header_of(const char *body) {
    struct header_text header;
    (void)snprintf(header.text, sizeof header.text, HEADER_FORMAT,
                   ~crc32c_add(CRC32C_START, body, strlen(body)));
    return header;
}

static char *compose(const struct config *config, struct error *error) {
    char *body = config_print(config, SECRETS_INCLUDED, error), *text = NULL;
    if (!body)
        return NULL;
    struct header_text header = header_of(body);
    text = malloc(strlen(header.text) + strlen(body) + 1);
    if (text)
        stpcpy(stpcpy(text, header.text), body);
    else
        fail_for_memory(error);
    config_text_free(body);
    return text;
}

static bool file_holds(const char *path, const char *text) {
    size_t length_bytes = 0;
    char *stored = state_file_read(path, CONFIG_TEXT_BYTES_MAX, &length_bytes, &(struct error){0});
    bool is_same = stored && length_bytes == strlen(text) && strcmp(stored, text) == 0;
    config_text_free(stored);
    return is_same;
}

struct saving {
    const struct config *config;
    struct state_path path;
    struct error problem; /* its code is 0 if the copy was saved */
};

/* On a full disk, removing the old copy may make room for the new one. */
static void save(void *context) {
    struct saving *saving = context;
    const char *path = saving->path.text;
    struct error cause, removal;
    char *text = compose(saving->config, &cause);
    if (text && (file_holds(path, text) || state_file_replace(path, text, strlen(text), &cause))) {
        config_text_free(text);
        return;
    }
    if (!state_file_remove(path, &removal))
        fail(&saving->problem, cause.code,
             "the last good configuration is out of date, and --fallback could start it; remove it "
             "by hand (%.190s; %.190s)",
             cause.message, removal.message);
    else if (!text || !state_file_replace(path, text, strlen(text), &cause))
        fail(&saving->problem, cause.code,
             "there is no last good configuration for --fallback to start: %.360s; put that right, "
             "and apply the configuration again",
             cause.message);
    config_text_free(text);
}

void server_save_last_good(struct server *server, const struct config *config) {
    struct saving saving = {.config = config,
                            .path = state_path(&server->runtime.state, FILE_NAME)};
    server_run_blocking(server, save, &saving);
    server->last_good_problem = saving.problem;
    if (saving.problem.code)
        log_error("%s", saving.problem.message);
    if (!server->fallback_reason.code)
        return;
    server->fallback_reason.code = 0;
    log_info("the fallback has ended, and the server runs a valid file again");
    notify_systemd("STATUS=");
}

static bool check_header(const char *path, const char *text, size_t length_bytes,
                         struct error *error) {
    const char *line_end = strchr(text, '\n');
    if (line_end && strlen(text) == length_bytes &&
        strncmp(text, header_of(line_end + 1).text, (size_t)(line_end + 1 - text)) == 0)
        return true;
    if (strncmp(text, HEADER_START, strlen(HEADER_START)) == 0 &&
        strtoul(text + strlen(HEADER_START), NULL, 10) > 1)
        return fail(error, EINVAL, "%s was written by a later version of Penstock", path);
    return fail(error, EINVAL, "%s is damaged or has been edited", path);
}

static struct config *load_copy(const char *path, struct error *error) {
    size_t length_bytes = 0;
    char *text = state_file_read(path, CONFIG_TEXT_BYTES_MAX, &length_bytes, error);
    if (!text && error->code == ENOENT)
        fail(error, ENOENT, "none has been saved as %s", path);
    bool is_whole = text && check_header(path, text, length_bytes, error);
    config_text_free(text);
    return is_whole ? config_load(path, error) : NULL;
}

static struct generation *generation_of(struct server *server, struct config *config,
                                        struct error *error) {
    return config ? generation_create(config, NULL, &server->runtime, server->disks, error) : NULL;
}

static void announce_fallback(const struct server *server, const char *path) {
    log_error("%s", server->fallback_reason.message);
    log_error("FALLBACK: %s is invalid, so the server runs its last good configuration, %s. No "
              "later edit is in effect; correct the file, and then run 'penstock apply' on it",
              server->options.config_path, path);
    char status[1024] = "STATUS=FALLBACK to the last good configuration: ";
    text_escape(status + strlen(status), sizeof status - strlen(status),
                server->fallback_reason.message);
    notify_systemd(status);
}

static bool leaves_out_records(const struct generation *generation) {
    return generation->config->problem_count > json_object_size(generation->provisions->damaged);
}

/* `own` is the file's generation, or NULL if the file is invalid for the reason in `error`. As for
 * `apply`, a file is invalid too if it leaves out a provisioned record that the copy serves. */
static struct generation *choose_generation(struct server *server, struct generation *own,
                                            struct error *error) {
    struct state_path path = state_path(&server->runtime.state, FILE_NAME);
    struct error failure;
    struct generation *good = generation_of(server, load_copy(path.text, &failure), &failure);
    if (!good) {
        log_error("cannot fall back to the last good configuration: %s", failure.message);
        return own;
    }
    if (own && generation_serves_records_of(own, good, error)) {
        generation_destroy(good);
        return own;
    }
    if (own)
        generation_destroy(own);
    server->fallback_reason = *error;
    announce_fallback(server, path.text);
    return good;
}

bool server_create_first_generation(struct server *server, struct config *config,
                                    struct error *error) {
    if (!config) {
        *error = *server->options.config_error;
        error->code = EINVAL;
    }
    struct generation *own = generation_of(server, config, error);
    bool is_suspect = own ? leaves_out_records(own) : error->code == EINVAL;
    server->generation =
        is_suspect && server->options.falls_back ? choose_generation(server, own, error) : own;
    if (server->generation)
        config_report_closed(server->generation->config, config_log_warning, NULL);
    return server->generation != NULL;
}
