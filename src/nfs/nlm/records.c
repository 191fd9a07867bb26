/* A file for each host that may hold locks, so that it can be told to reclaim them.
 *
 * The file is XDR. Its head is a version, a digest of the ranges that the host holds, the host's
 * state number and the machine's boot id. Then come the host's address, the server's address, the
 * IPv6 scope of both, and the host's name.
 *
 * The file is durable before the host's first lock. The head is then rewritten before each reply
 * that changes it, without a sync. That survives the end of the process but not of the machine, so
 * the digest counts only while the boot id is the same, or if an orderly stop has marked it final.
 */
#include "nfs/nlm/private.h"

#include "base/bytes.h"
#include "base/log.h"
#include "base/text.h"
#include "store/state_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { RECORD_VERSION = 1, RECORD_BYTES_MAX = 2048, RECORD_NAME_BYTES = 16 };
enum { HEAD_DIGEST = 4, HEAD_BOOT_ID = 12, HEAD_BYTES = HEAD_BOOT_ID + NLM_BOOT_ID_BYTES };

static const char final_mark[NLM_BOOT_ID_BYTES] = "final"; /* in place of a boot id */

struct record_path {
    char text[PATH_MAX];
};

static struct record_path path_in(const char *directory, uint64_t id) {
    struct record_path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%016" PRIx64, directory, id);
    return path;
}

static struct record_path path_of(const struct nlm_server *server, uint64_t id) {
    return path_in(server->directory, id);
}

static bool overwrite(const char *path, off_t offset_bytes, const void *bytes, size_t length_bytes,
                      int flags) {
    int fd = open(path, O_WRONLY | O_CLOEXEC | flags);
    if (fd < 0)
        return false;
    bool is_written = pwrite(fd, bytes, length_bytes, offset_bytes) == (ssize_t)length_bytes;
    close(fd);
    return is_written;
}

/* Durably puts this boot's id in a record. Otherwise a loss of power here would leave the old head,
 * and the machine that wrote it would believe its digest if the store went back there. */
static void take_over(const struct nlm_server *server, uint64_t id, const uint8_t *old_head,
                      uint32_t digest) {
    struct record_path path = path_of(server, id);
    uint8_t head[HEAD_BYTES];
    memcpy(head, old_head, sizeof head);
    put_be32(head + HEAD_DIGEST, digest);
    memcpy(head + HEAD_BOOT_ID, server->boot_id, NLM_BOOT_ID_BYTES);
    if (memcmp(head, old_head, sizeof head) != 0 &&
        !overwrite(path.text, 0, head, sizeof head, O_DSYNC))
        log_warning("NFS: cannot write %s: %s; a loss of power may cost its client its locks",
                    path.text, errno_text(errno));
}

static bool get_address(struct xdr_reader *reader, struct address *address) {
    struct address_text text = {""};
    xdr_get_fixed(reader, text.text, xdr_get_at_most(reader, sizeof text.text - 1));
    return address_parse(address, text.text, 0);
}

/* With no `server` it only checks the record. */
static bool add_host(struct nlm_server *server, uint64_t id, const uint8_t *head,
                     struct xdr_reader *reader) {
    char boot_id[NLM_BOOT_ID_BYTES];
    struct address address, local;
    if (xdr_get32(reader) != RECORD_VERSION)
        return false;
    uint32_t digest = xdr_get32(reader), state = xdr_get32(reader);
    xdr_get_fixed(reader, boot_id, sizeof boot_id);
    if (!get_address(reader, &address) || !get_address(reader, &local))
        return false;
    uint32_t scope = xdr_get32(reader);
    struct xdr_bytes name = xdr_get_opaque(reader, NLM_OBJECT_BYTES_MAX);
    if (reader->failed || !server)
        return !reader->failed;
    if (address.any.sa_family == AF_INET6)
        address.v6.sin6_scope_id = local.v6.sin6_scope_id = scope;
    bool is_this_boot = server->boot_id[0] && memcmp(boot_id, server->boot_id, sizeof boot_id) == 0;
    if (!is_this_boot && memcmp(boot_id, final_mark, sizeof boot_id) != 0)
        digest = UINT32_MAX;
    struct nlm_host *host = nlm_host_find(server, &address, &local, name);
    if (host) { /* a crash has left it two records */
        unlink(path_of(server, host->record.id).text);
        digest = UINT32_MAX;
    } else if (!(host = nlm_host_create(server, &address, &local, name))) {
        return false;
    }
    take_over(server, id, head, digest);
    host->record.id = id;
    host->record.is_stored = host->must_be_told = true;
    host->record.digest = UINT32_MAX;
    host->state = state;
    host->earlier_digest = digest;
    if (digest && !host->is_earlier)
        list_append(&server->earlier_hosts, &host->in_earlier);
    host->is_earlier = digest > 0;
    return true;
}

static bool load(const char *directory, struct nlm_server *server, uint64_t id,
                 struct error *error) {
    struct record_path path = path_in(directory, id);
    size_t length_bytes;
    char *bytes = state_file_read(path.text, RECORD_BYTES_MAX, &length_bytes, error);
    if (!bytes)
        return error->code == ENOENT; /* a running server may have just removed it */
    struct xdr_reader reader = xdr_reader((const uint8_t *)bytes, length_bytes);
    bool is_whole = add_host(server, id, (const uint8_t *)bytes, &reader);
    free(bytes);
    return is_whole || fail(error, EINVAL,
                            "%.300s is damaged, or from a later release: delete it, at the cost "
                            "of the locks that one NFS client holds",
                            path.text);
}

/* Where /proc/sys is hidden the id stays empty, and no record's digest counts. */
static void read_boot_id(struct nlm_server *server) {
    struct error error;
    size_t length_bytes;
    char *text = state_file_read("/proc/sys/kernel/random/boot_id", KIB, &length_bytes, &error);
    if (text)
        memcpy(server->boot_id, text, min_size(length_bytes, sizeof server->boot_id));
    free(text);
}

static bool load_all(const char *path, struct nlm_server *server, struct error *error) {
    DIR *directory = opendir(path);
    if (!directory)
        return errno == ENOENT || fail_errno(error, "cannot read %.300s", path);
    bool is_loaded = true;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
    for (const struct dirent *entry; is_loaded && (entry = readdir(directory));) {
        size_t digit_count = strspn(entry->d_name, "0123456789abcdef");
        if (digit_count == RECORD_NAME_BYTES && !entry->d_name[digit_count])
            is_loaded = load(path, server, strtoull(entry->d_name, NULL, 16), error);
    }
    closedir(directory);
    return is_loaded;
}

bool nlm_records_check(const char *directory, struct error *error) {
    return load_all(directory, NULL, error);
}

bool nlm_records_load(struct nlm_server *server, struct error *error) {
    read_boot_id(server);
    return load_all(server->directory, server, error);
}

static bool store(struct nlm_host *host, uint32_t digest, uint32_t state) {
    struct record_path path = path_of(host->server, host->record.id);
    struct error error;
    uint8_t bytes[RECORD_BYTES_MAX];
    struct xdr_writer writer = xdr_writer(bytes, sizeof bytes);
    xdr_put32(&writer, RECORD_VERSION);
    xdr_put32(&writer, digest);
    xdr_put32(&writer, state);
    xdr_put_fixed(&writer, host->server->boot_id, NLM_BOOT_ID_BYTES);
    if (host->record.is_stored && overwrite(path.text, 0, bytes, HEAD_BYTES, 0))
        return true;
    xdr_put_string(&writer, address_host_text(&host->address).text);
    xdr_put_string(&writer, address_host_text(&host->local).text);
    xdr_put32(&writer,
              host->address.any.sa_family == AF_INET6 ? host->address.v6.sin6_scope_id : 0);
    xdr_put_opaque(&writer, host->name.bytes, host->name.length_bytes);
    if (make_private_directory(host->server->directory, &error) &&
        state_file_replace(path.text, bytes, xdr_written_bytes(&writer), &error))
        return true;
    log_error("NFS: %s can take no lock, since a restart would lose it: %s",
              address_host_text(&host->address).text, error.message);
    return false;
}

uint32_t nlm_lock_digest(const struct nlm_host *host) {
    struct lock_counts counts = lock_count(host->server->locks, LOCK_NLM, host->client_id);
    return counts.range_count ? (uint32_t)(1 + counts.range_hash % (UINT32_MAX - 1)) : 0;
}

/* During the grace period the record keeps its earlier digest, in case of another restart. */
bool nlm_record_save(struct nlm_host *host, bool must_exist) {
    struct nlm_record *record = &host->record;
    bool is_saved = true;
    pthread_mutex_lock(&record->mutex);
    uint32_t digest = nlm_lock_digest(host);
    uint32_t state = host->state;
    bool has_changed = digest != record->digest || state != record->state;
    if (record->is_stored ? has_changed && !host->is_earlier : must_exist) {
        is_saved = store(host, digest, state);
        record->is_stored |= is_saved;
        record->digest = is_saved ? digest : UINT32_MAX;
        record->state = state;
    }
    pthread_mutex_unlock(&record->mutex);
    return is_saved;
}

/* The mark needs no sync: it reaches the disk together with the digest, or not at all. */
void nlm_record_finish(struct nlm_host *host) {
    const struct nlm_record *record = &host->record;
    if (record->is_stored && (host->is_earlier || record->digest != UINT32_MAX))
        overwrite(path_of(host->server, record->id).text, HEAD_BOOT_ID, final_mark,
                  sizeof final_mark, 0);
}

void nlm_record_remove(struct nlm_host *host) {
    struct record_path path = path_of(host->server, host->record.id);
    pthread_mutex_lock(&host->record.mutex);
    if (host->record.is_stored && unlink(path.text) != 0 && errno != ENOENT)
        log_error(
            "NFS: cannot remove %s: %s; delete it, or its client may reclaim lost locks after "
            "a restart",
            path.text, errno_text(errno));
    host->record.is_stored = false;
    pthread_mutex_unlock(&host->record.mutex);
}

void nlm_records_sync(struct nlm_server *server) {
    struct error error;
    if (!sync_parent_directory(path_of(server, 0).text, &error) && error.code != ENOENT)
        log_error("NFS: %s", error.message);
}
