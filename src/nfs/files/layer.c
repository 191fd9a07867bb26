/* Creates and destroys the file layer. */
#include "base/random.h"
#include "nfs/files/paths.h"
#include "store/state_file.h"

#include <stdlib.h>
#include <sys/resource.h>

enum { OPEN_FILES_MIN = 8, OPEN_FILES_MAX = 1024, KEPT_FILES_MAX = 4096 };

/* An open file has up to two descriptors, and a kept file one. The limits leave five eighths of the
 * process's descriptors for connections. */
static void limit_descriptors(struct file_layer *layer) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    layer->open_files_max = max_size(OPEN_FILES_MIN, min64(OPEN_FILES_MAX, limit.rlim_cur / 8));
    layer->kept_files_max = min64(KEPT_FILES_MAX, limit.rlim_cur / 8);
}

/* Whether the user namespace maps a single user. Its root is then an ordinary user under another
 * name, and cannot act as callers. */
static bool is_only_user(void) {
    struct error error;
    size_t length_bytes;
    char *map = state_file_read("/proc/self/uid_map", PAGE_BYTES, &length_bytes, &error);
    const char *end = map ? strstr(map, " 1\n") : NULL;
    bool is_only = end && strchr(map, '\n') == end + 2 && end[3] == '\0';
    free(map);
    return is_only;
}

static bool read_server_user(struct file_layer *layer) {
    layer->uid = geteuid();
    layer->acts_as_callers = layer->uid == 0 && !is_only_user();
    layer->gid = getegid();
    int count = getgroups(0, NULL);
    layer->groups = calloc((size_t)count + 1, sizeof *layer->groups);
    layer->group_count = (size_t)count;
    return layer->groups && getgroups(count, layer->groups) == count;
}

static bool prepare(struct file_layer *layer, const struct file_layer_options *options,
                    struct error *error) {
    const char *state_directory = options->state_directory;
    if (access("/proc/self/fd", X_OK) != 0)
        return fail_errno(error, "NFS needs /proc to be mounted");
    if (!handle_key_load(&layer->key, state_directory, error))
        return false;
    layer->server_id = handle_key_hash(&layer->key, "server", strlen("server"));
    layer->state_directory = strdup(state_directory);
    layer->paths = path_table_create();
    layer->resolver = resolver_create(&options->resolver);
    if (!layer->state_directory || !layer->resolver || !layer->paths || !read_server_user(layer))
        return fail(error, ENOMEM, "no memory for the NFS server");
    return true;
}

struct file_layer *file_layer_create(const struct file_layer_options *options,
                                     struct error *error) {
    struct file_layer *layer = calloc(1, sizeof *layer);
    if (!layer) {
        fail(error, ENOMEM, "no memory for the NFS server");
        return NULL;
    }
    uint64_t verifier;
    random_secret(&verifier, sizeof verifier);
    atomic_init(&layer->verifier, verifier);
    layer->workers = options->workers;
    work_queue_init(&layer->check_queue, layer->workers, EXPORT_CHECK_THREADS_MAX);
    layer->io = options->io;
    layer->never_open_by_handle = options->never_open_by_handle;
    limit_descriptors(layer);
    list_init(&layer->trees);
    pthread_mutex_init(&layer->writers_lock, NULL);
    for (size_t index = 0; index < WRITER_BUCKETS; index++)
        list_init(&layer->writers[index]);
    if (prepare(layer, options, error))
        return layer;
    file_layer_destroy(layer);
    return NULL;
}

void file_layer_destroy(struct file_layer *layer) {
    if (!layer)
        return;
    exports_free(layer);
    resolver_destroy(layer->resolver);
    path_table_free(layer->paths);
    pthread_mutex_destroy(&layer->writers_lock);
    free(layer->groups);
    free(layer->state_directory);
    free(layer);
}

uint64_t file_layer_verifier(struct file_layer *layer) {
    return atomic_load(&layer->verifier);
}

uint64_t file_layer_server_id(const struct file_layer *layer) {
    return layer->server_id;
}
