/* Checks the records of a server that may be running, and changes none. */
#include "nfs/server.h"

#include "nfs/files/export_record.h"
#include "nfs/files/handle.h"
#include "nfs/nlm/server.h"
#include "nfs/v4/server.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>

static bool starts_with(const char *name, const char *start) {
    return strncmp(name, start, strlen(start)) == 0;
}

static bool check_entry(const char *directory, const char *name, struct error *error) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", directory, name);
    if (strchr(name, '.')) /* a draft, or reserved space */
        return true;
    if (strcmp(name, "v4-clients") == 0)
        return nfs4_records_check(path, error);
    if (strcmp(name, "nlm") == 0)
        return nlm_records_check(path, error);
    if (starts_with(name, "name-") || starts_with(name, "mount-") || starts_with(name, "volume-"))
        return export_record_check(path, error);
    return strcmp(name, "handle-key") != 0 ||
           handle_key_load(&(struct handle_key){0}, directory, error);
}

bool nfs_check_records(const char *state_directory, struct error *error) {
    DIR *directory = opendir(state_directory);
    if (!directory)
        return errno == ENOENT || fail_errno(error, "cannot read %.300s", state_directory);
    bool is_sound = true;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
    for (const struct dirent *entry; is_sound && (entry = readdir(directory));)
        is_sound = check_entry(state_directory, entry->d_name, error);
    closedir(directory);
    return is_sound;
}
