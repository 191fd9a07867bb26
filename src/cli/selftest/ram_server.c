#include "cli/selftest/ram_server.h"

#include "base/log.h"
#include "base/random.h"
#include "base/thread.h"
#include "config/load/flags.h"
#include "config/validate/validate.h"
#include "server/admin/control.h"
#include "server/server.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SERVER_THREADS = 2,
    START_ATTEMPTS = 3,
    STATUS_SECONDS = 10,
    STOP_SECONDS = 20,
    LOG_LINES_MAX = 20, /* of each kind, between two looks; the first say the most */
    KEY_BYTES = 16,
};

static const uint64_t lun_bytes[LUN_COUNT] = {FIRST_LUN_BYTES, SECOND_LUN_BYTES};

/* ---- Its log ---- */

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static json_t *all_lines, *warnings;
static unsigned info_count;

static void append_line(json_t **lines, enum log_level level, const char *line) {
    static const char *const prefixes[] = {
        [LOG_LEVEL_ERROR] = "error: ", [LOG_LEVEL_WARNING] = "warning: ", [LOG_LEVEL_INFO] = ""};
    if (!*lines)
        *lines = json_array();
    json_array_append_new(*lines, json_sprintf("%s%s", prefixes[level], line));
}

static void keep_line(enum log_level level, const char *line) {
    pthread_mutex_lock(&log_lock);
    if (level == LOG_LEVEL_INFO && info_count++ < LOG_LINES_MAX) {
        append_line(&all_lines, level, line);
    } else if (level != LOG_LEVEL_INFO && json_array_size(warnings) < LOG_LINES_MAX) {
        append_line(&all_lines, level, line);
        append_line(&warnings, level, line);
    }
    pthread_mutex_unlock(&log_lock);
}

json_t *ram_server_take_log(bool wants_all) {
    pthread_mutex_lock(&log_lock);
    json_t *lines = wants_all ? all_lines : warnings;
    json_decref(wants_all ? warnings : all_lines);
    all_lines = warnings = NULL;
    info_count = 0;
    pthread_mutex_unlock(&log_lock);
    return lines ? lines : json_array();
}

/* ---- Its configuration ---- */

/* A server that root runs treats every caller as nobody, who can then use these files but can
 * neither list nor add any. */
static bool make_export(struct ram_server *server, struct error *error) {
    const char *path = server->export_path;
    if (mkdir(path, 0700) != 0 || chmod(path, 0711) != 0)
        return fail_errno(error, "cannot create %s", path);
    for (unsigned lun = 0; lun < LUN_COUNT; lun++) {
        const char *file = arena_format(server->arena, "%s/%s", path, server->keys[lun].text);
        int fd = file ? open(file, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) : -1;
        bool is_made =
            fd >= 0 && fchmod(fd, 0666) == 0 && fallocate(fd, 0, 0, (off_t)lun_bytes[lun]) == 0;
        if (!is_made)
            fail_errno(error, "cannot create a file in %s", path);
        if (fd >= 0)
            close(fd);
        if (!is_made)
            return false;
    }
    return true;
}

/* The sockets stay open until the last is bound, so that the ports differ. */
static bool find_free_ports(struct ram_server *server, struct error *error) {
    int fds[SERVICES];
    unsigned count = 0;
    bool found = true;
    for (; found && count < SERVICES; count++) {
        struct address address = server->machine->address;
        fds[count] = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        found = (fds[count] >= 0 && bind(fds[count], &address.any, address_bytes(&address)) == 0 &&
                 getsockname(fds[count], &address.any, &(socklen_t){sizeof address}) == 0) ||
                fail_errno(error, "cannot find a free port");
        server->ports[count] = address_port(&address);
    }
    while (count--)
        if (fds[count] >= 0)
            close(fds[count]);
    return found;
}

static bool are_all_given(const char *const *words, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (!words[index])
            return false;
    return true;
}

static bool describe(struct ram_server *server, struct error *error) {
    const struct machine *machine = server->machine;
    struct arena *arena = server->arena;
    const char *disks[] = {arena_format(arena, "ram:%zu", FIRST_LUN_BYTES),
                           arena_format(arena, "ram:%zu", SECOND_LUN_BYTES)};
    const char *nfs_ports[] = {arena_format(arena, "%u", server->ports[SERVICE_NFS]),
                               arena_format(arena, "%u", server->ports[SERVICE_NFS_RDMA])};
    const char *allowed[] = {
        arena_format(arena, RAM_SERVER_HOST_PREFIX "%s", server->keys[0].text),
        arena_format(arena, RAM_SERVER_HOST_PREFIX "%s", server->keys[1].text),
        arena_format(arena, RAM_SERVER_NQN_PREFIX "%s", server->keys[0].text),
        arena_format(arena, RAM_SERVER_NQN_PREFIX "%s", server->keys[1].text),
        arena_format(arena, "ib.%s", server->keys[0].text),
        arena_format(arena, "ib.%s", server->keys[1].text),
        arena_format(arena, "%s", address_host_text(&machine->source).text),
        arena_format(arena, "%s", address_host_text(&machine->address).text),
    };
    if (!are_all_given(disks, array_length(disks)) ||
        !are_all_given(nfs_ports, array_length(nfs_ports)) ||
        !are_all_given(allowed, array_length(allowed)))
        return fail_for_memory(error);
    const char *export = server->export_path, *address = allowed[array_length(allowed) - 1];
    bool repeats_address = address_same_host(&machine->source, &machine->address);
    struct serve_flags flags = {
        .disks = {disks, array_length(disks)},
        .exports = {&export, 1},
        .listen = {&address, 1},
        .allow = {allowed, array_length(allowed) - repeats_address},
        .name = RAM_SERVER_TARGET,
        .nqn = RAM_SERVER_SUBSYSTEM,
        .srp_guid = RAM_SERVER_SRP_GUID,
        .port = server->ports[SERVICE_ISCSI],
        .iser_port = server->ports[SERVICE_ISER],
        .srp_port = server->ports[SERVICE_SRP],
        .nvme_port = server->ports[SERVICE_NVME],
        .nfs_port = nfs_ports[0],
        .nfs_rdma_port = nfs_ports[1],
        .insecure = true,
    };
    return config_from_flags(server->config, &flags, error);
}

/* A socket tells which user is at its other end, and an adapter does not. */
static void shut_out_other_users(const struct ram_server *server) {
    struct config *config = server->config;
    config->private_uses = server->machine->rdma.mode == RDMA_VERBS ? USE_ISCSI | USE_NFS_TCP : ~0U;
    for (size_t index = 0; index < config->exports->clients_count; index++)
        config->exports->clients[index].all_squash.text = "true";
}

static void serve_nvme_on_rdma_alone(struct config *config) {
    static struct setting rdma = {.text = "rdma"};
    config->subsystems->portals->protocols = &rdma;
    config->subsystems->portals->protocols_count = 1;
}

static bool configure(struct ram_server *server, struct error *error) {
    server->config = config_create();
    if (!server->config)
        return fail_for_memory(error);
    if (find_free_ports(server, error) && describe(server, error)) {
        shut_out_other_users(server);
        serve_nvme_on_rdma_alone(server->config);
        if (config_validate(server->config, error))
            return true;
    }
    config_destroy(server->config);
    return false;
}

/* ---- Its thread ---- */

static void note_ready(struct server_embedding *embedding) {
    struct ram_server *server = container_of(embedding, struct ram_server, embedding);
    server->is_ready = true;
    sem_post(&server->has_answered);
}

static void *serve(void *context) {
    struct ram_server *server = context;
    struct server_options options = {.state_directory = server->state_path,
                                     .threads = SERVER_THREADS,
                                     .rdma = server->machine->rdma,
                                     .embedding = &server->embedding};
    server->has_stopped_cleanly = server_run(server->config, &options) == SERVER_STOPPED;
    if (!server->is_ready)
        sem_post(&server->has_answered);
    return NULL;
}

static bool try_to_start(struct ram_server *server, struct error *error) {
    if (!configure(server, error))
        return false;
    int code = thread_start(&server->thread, 0, serve, server);
    if (code) {
        config_destroy(server->config);
        return fail(error, code, "cannot start a thread: %s", errno_text(code));
    }
    while (sem_wait(&server->has_answered) != 0)
        continue;
    if (server->is_ready)
        return true;
    pthread_join(server->thread, NULL);
    *error = server->embedding.error;
    return false;
}

/* A port that was free for TCP may have been taken since, or may be in use on the adapter. */
static bool start_on_free_ports(struct ram_server *server, struct error *error) {
    for (unsigned attempt = 1; !try_to_start(server, error); attempt++)
        if (error->code != EADDRINUSE || attempt == START_ATTEMPTS)
            return false;
    return true;
}

static void release(struct ram_server *server) {
    if (server->embedding.stop_fd >= 0)
        close(server->embedding.stop_fd);
    if (server->arena)
        arena_destroy(server->arena);
    sem_destroy(&server->has_answered);
}

bool ram_server_start(struct ram_server *server, const struct machine *machine,
                      const struct scratch *scratch, struct error *error) {
    *server = (struct ram_server){.machine = machine, .embedding.ready = note_ready};
    (void)snprintf(server->export_path, sizeof server->export_path, "%s/export", scratch->path);
    (void)snprintf(server->state_path, sizeof server->state_path, "%s/state", scratch->path);
    for (unsigned lun = 0; lun < LUN_COUNT; lun++) {
        uint8_t key[KEY_BYTES];
        random_secret(key, sizeof key);
        server->keys[lun] = hexadecimal_text(key, sizeof key);
    }
    log_set_sink(keep_line);
    sem_init(&server->has_answered, 0, 0);
    server->arena = arena_create();
    server->embedding.stop_fd = eventfd(0, EFD_CLOEXEC);
    if (!server->arena || server->embedding.stop_fd < 0)
        fail_errno(error, "cannot prepare the server");
    else if (make_export(server, error) && start_on_free_ports(server, error))
        return true;
    release(server);
    return false;
}

bool ram_server_stop(struct ram_server *server, struct error *error) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += STOP_SECONDS;
    eventfd_write(server->embedding.stop_fd, 1);
    if (pthread_timedjoin_np(server->thread, NULL, &until) != 0)
        return fail(error, ETIMEDOUT, "the server did not stop within %d seconds", STOP_SECONDS);
    release(server);
    return server->has_stopped_cleanly || fail(error, EIO, "the server did not stop cleanly");
}

json_t *ram_server_connections(const struct ram_server *server) {
    struct error ignored;
    int fd = control_connect(server->state_path, &ignored);
    if (fd < 0)
        return NULL;
    struct timeval limit = {.tv_sec = STATUS_SECONDS};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    json_t *status = dprintf(fd, "{\"command\": \"status\"}\n") > 0
                         ? json_loadfd(fd, JSON_DISABLE_EOF_CHECK, NULL)
                         : NULL;
    close(fd);
    json_t *connections = json_incref(json_object_get(status, "connections"));
    json_decref(status);
    return connections;
}
