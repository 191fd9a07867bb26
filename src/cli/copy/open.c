/* Opening the two ends of a copy, and every reason to refuse one. */
#include "base/random.h"
#include "base/text.h"
#include "cli/copy/reader.h"
#include "store/claim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/file.h>
#include <unistd.h>

enum { PIPE_WRITER_WAIT_MS = 2000 };

static bool name_locally(struct copy_end *end, const char *standard_name) {
    text_copy(end->name, sizeof end->name,
              strcmp(end->operands[0], "-") == 0 ? standard_name : end->operands[0]);
    end->block_bytes = 1;
    return end->operand_count == 1 ||
           copy_refuse(end->job, "%s is a local file, so it has no other paths", end->name);
}

/* Takes the descriptor, which may be the -1 of a failure. */
static bool adopt_descriptor(struct copy_end *end, int fd) {
    end->fd = fd;
    if (fd < 0 || fstat(fd, &end->status) != 0)
        return copy_fail_errno(end, "open");
    end->is_file = S_ISREG(end->status.st_mode);
    end->is_stream = !end->is_file && !S_ISBLK(end->status.st_mode);
    if (S_ISFIFO(end->status.st_mode))
        (void)fcntl(fd, F_SETPIPE_SZ, (int)CHUNK_BYTES_MAX);
    return true;
}

static bool measure_size(struct copy_end *end) {
    off_t size_bytes = end->is_stream ? 0 : lseek(end->fd, 0, SEEK_END);
    end->size_bytes = (uint64_t)size_bytes;
    return size_bytes >= 0 || copy_fail_errno(end, "find the size of");
}

/* ---- Sources ---- */

static bool open_local_source(struct copy_end *end) {
    bool is_standard = strcmp(end->operands[0], "-") == 0;
    if (!name_locally(end, "standard input"))
        return false;
    /* Without O_NONBLOCK, opening a pipe would wait for ever for a writer. */
    int fd = is_standard ? dup(STDIN_FILENO)
                         : open(end->operands[0], O_RDONLY | O_NONBLOCK | O_CLOEXEC | O_NOCTTY);
    if (!adopt_descriptor(end, fd))
        return false;
    if (end->is_stream && !S_ISFIFO(end->status.st_mode) && !S_ISSOCK(end->status.st_mode))
        return copy_refuse(
            end->job, "%s has no size: the source must be a file, a block device, a pipe or a URL",
            end->name);
    if (end->is_stream && !is_standard)
        poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, PIPE_WRITER_WAIT_MS);
    end->awaits_input = is_standard;
    /* If another program has read a part of standard input, only the rest is to be copied. */
    end->is_stream |= lseek(end->fd, 0, SEEK_CUR) > 0;
    return measure_size(end);
}

bool copy_open_source(struct copy_end *end) {
    bool is_open = url_is_meant(end->operands[0])
                       ? copy_check_open(end, copy_open_remote(end, true))
                       : open_local_source(end);
    if (is_open)
        copy_watch_source(end);
    return copy_may_continue(end->job);
}

/* ---- Destinations ---- */

static bool refuse_same(struct copy_end *end) {
    return copy_refuse(end->job, "%s is both the source and the destination", end->name);
}

static bool check_room(struct copy_end *end) {
    uint64_t needed_bytes = end->job->from.size_bytes;
    return end->size_bytes >= needed_bytes ||
           copy_fail(end->job, EFBIG,
                     "the destination is too small: %s holds %" PRIu64
                     " bytes (%s), and the source needs %" PRIu64 " (%s)",
                     end->name, end->size_bytes, size_text(end->size_bytes).text, needed_bytes,
                     size_text(needed_bytes).text);
}

/* A disk has other names as a namespace than as a LUN. The origin tells on one server, and the NAA
 * across gateways. */
static bool is_one_penstock_disk(const struct backend_facts *namespace,
                                 const struct backend_facts *other) {
    return *namespace->lun_identity && (strcmp(namespace->origin, other->origin) == 0 ||
                                        strcmp(namespace->lun_identity, other->identity) == 0);
}

static bool is_same_remote(const struct copy_end *end, const struct copy_end *source) {
    if (!source->remote)
        return false;
    const struct backend_facts *a = client_facts(end->remote), *b = client_facts(source->remote);
    if (a->size_bytes != b->size_bytes)
        return false;
    if (is_one_penstock_disk(a, b) || is_one_penstock_disk(b, a))
        return true;
    if (strcmp(a->identity, b->identity) != 0)
        return false;
    /* tgt, whose vendor is IET, gives the same identity to the disks of every host. */
    bool is_identity_unique = *a->identity && strcmp(a->vendor, "IET") != 0;
    return is_identity_unique || strcmp(a->url->text, b->url->text) == 0;
}

static bool open_remote_destination(struct copy_end *end, bool in_place) {
    const struct copy_end *source = &end->job->from;
    bool is_file = strncasecmp(end->operands[0], "nfs:", 4) == 0;
    int result = is_file ? copy_claim_nfs(end) : copy_open_remote(end, false);
    if (is_file && result == -ENOENT)
        return copy_begin_nfs_replacement(end, source->size_bytes);
    if (!copy_check_open(end, result))
        return false;
    if (is_same_remote(end, source))
        return refuse_same(end);
    if (strcmp(penstock_property(end->remote, "read_only"), "yes") == 0)
        return copy_fail(end->job, EROFS, "%s is read-only%s", end->name,
                         is_file ? ", or is served as a disk" : "");
    if (!is_file)
        return check_room(end);
    end->replaces = !in_place;
    return in_place || copy_begin_nfs_replacement(end, source->size_bytes);
}

static bool is_same_local(const struct stat *a, const struct copy_end *source) {
    const struct stat *b = &source->status;
    if (S_ISBLK(a->st_mode) && S_ISBLK(b->st_mode))
        return a->st_rdev == b->st_rdev;
    return !source->remote && !S_ISSOCK(a->st_mode) && is_same_file(a, b);
}

static bool open_stream(struct copy_end *end, int fd) {
    if (!adopt_descriptor(end, fd))
        return false;
    end->is_stream = true;
    end->is_file = false;
    return !isatty(fd) ||
           copy_refuse(end->job, "a disk's content is not for a terminal: redirect it");
}

/* tgt and others take no lock on a file that they serve, and would carry on with the old one. */
static bool may_be_behind_source(const struct copy_end *end) {
    const struct copy_end *source = &end->job->from;
    if (!source->remote || source->is_file || !S_ISREG(end->status.st_mode) ||
        (uint64_t)end->status.st_size / source->block_bytes !=
            source->size_bytes / source->block_bytes)
        return false;
    int fd = open(end->operands[0], O_RDONLY | O_CLOEXEC);
    bool has_writer = fd >= 0 && copy_test_for_writers(fd) == EAGAIN;
    if (fd >= 0)
        close(fd);
    return has_writer;
}

/* Keeps servers and QEMU away from a file or device until the copy is over. */
static bool open_and_claim(struct copy_end *end, bool in_place) {
    bool is_suspect = !in_place && may_be_behind_source(end);
    /* On a block device O_EXCL means "not mounted or otherwise claimed". */
    int flags = O_RDWR | O_CLOEXEC | (S_ISBLK(end->status.st_mode) ? O_EXCL : 0);
    if (!adopt_descriptor(end, open(end->operands[0], flags)) || !measure_size(end))
        return false;
    if (flock(end->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return copy_fail(end->job, EBUSY,
                         "%s is locked, perhaps by a server or another copy; a served disk is "
                         "written through its URL",
                         end->name);
    struct error error;
    if (!claim_take(end->fd, end->operands[0], &end->status, false, &error))
        return copy_fail(end->job, error.code, "%s", error.message);
    end->old_fd = end->fd;
    end->fd = -1;
    return !is_suspect ||
           copy_fail(end->job, EBUSY,
                     "%s has the source's size and another program has it open for writing, so it "
                     "may be the source's own file; stop that program",
                     end->name);
}

static bool open_local_destination(struct copy_end *end, bool in_place) {
    const char *path = end->operands[0];
    const struct copy_end *source = &end->job->from;
    struct stat output = {0};
    if (!name_locally(end, "standard output"))
        return false;
    (void)fstat(STDOUT_FILENO, &output);
    if (end->is_output) {
        end->status = output;
    } else if (stat(path, &end->status) != 0) {
        bool names_new_file = errno == ENOENT && *path && path[strlen(path) - 1] != '/';
        return names_new_file ? copy_begin_replacement(end, source->size_bytes)
                              : copy_fail_errno(end, "open");
    }
    if (is_same_local(&end->status, source))
        return refuse_same(end);
    /* With a name such as /dev/stdout, the shell has chosen where to write. */
    end->is_output |=
        !S_ISBLK(output.st_mode) && !S_ISCHR(output.st_mode) && is_same_file(&end->status, &output);
    if (end->is_output)
        return open_stream(end, dup(STDOUT_FILENO));
    if (!S_ISREG(end->status.st_mode) && !S_ISBLK(end->status.st_mode))
        return open_stream(end, open(path, O_WRONLY | O_CLOEXEC | O_NOCTTY));
    if (!open_and_claim(end, in_place))
        return false;
    end->replaces = end->is_file && !in_place;
    if (end->replaces)
        return copy_begin_replacement(end, source->size_bytes);
    end->fd = dup(end->old_fd);
    if (end->fd < 0)
        return copy_fail_errno(end, "open");
    return end->is_file || check_room(end);
}

bool copy_open_destination(struct copy_end *end, bool in_place) {
    random_secret(&end->path_operation.token, sizeof end->path_operation.token);
    return url_is_meant(end->operands[0]) ? open_remote_destination(end, in_place)
                                          : open_local_destination(end, in_place);
}

bool copy_choose_granule(struct copy_job *job) {
    size_t from_bytes = job->from.block_bytes, to_bytes = job->to.block_bytes;
    job->granule_bytes = from_bytes;
    while (job->granule_bytes < PAGE_BYTES || job->granule_bytes % to_bytes)
        job->granule_bytes += from_bytes;
    return job->granule_bytes <= CHUNK_BYTES_MAX ||
           copy_fail(job, EINVAL, "blocks of %zu and %zu bytes do not fit: go through a file",
                     from_bytes, to_bytes);
}
