/* The handle of a remote end, and the replacing of a file on NFS. */
#include "base/text.h"
#include "cli/copy/job.h"

#include <errno.h>
#include <string.h>
#include <time.h>

#define RETRY_PAUSE_NS (200 * MILLISECOND_NS)
#define CLEANUP_NS (3 * SECOND_NS)
#define SHORT_TIMEOUT_SECONDS "3"

static void handle_notice(void *context, const char *text) {
    struct copy_end *end = context;
    end->may_have_lost_cache = true;
    report_notice("%s", text);
}

/* `timeout` is the option's text, or NULL for the library's default. */
static void renew_handle(struct copy_end *end, const char *timeout) {
    struct client_flags flags = end->job->flags;
    flags.timeout = timeout;
    copy_close_remote(end);
    end->remote = create_client(&flags);
    penstock_on_notice(end->remote, handle_notice, end);
    client_ignore_create(end->remote);
}

static int take_facts(struct copy_end *end, int result) {
    if (result < 0 || !penstock_property(end->remote, "url"))
        return result;
    const struct backend_facts *facts = client_facts(end->remote);
    text_copy(end->name, sizeof end->name, facts->url->text);
    text_copy(end->version, sizeof end->version, facts->version);
    end->size_bytes = facts->size_bytes;
    end->block_bytes = facts->block_bytes;
    end->is_file = facts->is_file;
    end->timeout_ns = facts->url->options.timeout_ns;
    return result;
}

int copy_open_remote(struct copy_end *end, bool read_only) {
    renew_handle(end, end->job->flags.timeout);
    penstock_set_option(end->remote, "read_only", read_only ? "on" : "off");
    return take_facts(end, penstock_open_paths(end->remote, end->operands, end->operand_count));
}

static int run_operation(struct copy_end *end, struct nfs_path_operation *operation,
                         enum nfs_intent intent, const char *timeout) {
    renew_handle(end, timeout);
    operation->intent = intent;
    return take_facts(
        end, client_run_path_operation(end->remote, end->operands, end->operand_count, operation));
}

int copy_run_path_operation(struct copy_end *end, enum nfs_intent intent) {
    return run_operation(end, &end->path_operation, intent, end->job->flags.timeout);
}

bool copy_check_open(struct copy_end *end, int result) {
    if (open_result_is_misuse(result))
        return copy_refuse(end->job, "%s", penstock_error(end->remote));
    if (result < 0)
        return copy_fail(end->job, -result, "%s", penstock_error(end->remote));
    return !client_facts(end->remote)->holds_no_blocks ||
           copy_fail(end->job, ENOTBLK, "%s is not a disk: try another LUN", end->name);
}

/* NFSv3 has no open state, so it cannot tell who else uses a file. If the user has asked for that
 * version, the same path is therefore tried in version 4 as well. That attempt has a short timeout,
 * because a server's grace period does not hold up version 3. */
int copy_claim_nfs(struct copy_end *end) {
    int result = copy_run_path_operation(end, NFS_OVERWRITE);
    if (result < 0 || end->path_operation.version != 3 ||
        client_facts(end->remote)->url->options.nfs_version != 3)
        return result;
    struct nfs_path_operation in_version_4 = end->path_operation;
    in_version_4.version = 4;
    result = run_operation(end, &in_version_4, NFS_OVERWRITE, SHORT_TIMEOUT_SECONDS);
    if (result == -EBUSY || result == -EINTR)
        return result;
    return copy_run_path_operation(end, NFS_OVERWRITE);
}

/* A copy that was killed, or that lost its server, could not remove its partial file. */
bool copy_begin_nfs_replacement(struct copy_end *end, uint64_t size_bytes) {
    copy_run_path_operation(end, NFS_SWEEP);
    if (!copy_may_continue(end->job))
        return false;
    end->path_operation.size_bytes = size_bytes;
    end->is_partial = true;
    int result = copy_run_path_operation(end, NFS_REPLACE);
    if (result == -ENOTSUP && end->replaces)
        return copy_fail(end->job, ENOTSUP, "%s; " IN_PLACE_ADVICE, penstock_error(end->remote));
    return copy_check_open(end, result);
}

static bool is_unreachable(int result) {
    return result == -ECONNREFUSED || result == -ECONNRESET || result == -EPIPE ||
           result == -EHOSTUNREACH || result == -ENETUNREACH || result == -ETIMEDOUT;
}

/* Tries again while the server cannot be reached, for up to `limit_ns`. */
static int run_with_retries(struct copy_end *end, enum nfs_intent intent, uint64_t limit_ns) {
    uint64_t deadline_ns = monotonic_ns() + limit_ns;
    for (;;) {
        int result = copy_run_path_operation(end, intent);
        if (!is_unreachable(result) || monotonic_ns() >= deadline_ns)
            return result;
        nanosleep(&(struct timespec){.tv_nsec = RETRY_PAUSE_NS}, NULL);
    }
}

/* The new file was given the old one's owners and mode when the copy began. It must not replace
 * another file, nor one whose owners or mode have changed since. */
static bool check_name_unchanged(struct copy_end *end) {
    uint32_t old_digest = end->path_operation.file_digest;
    int result = run_with_retries(end, NFS_OVERWRITE, end->timeout_ns);
    if (result == -ENOENT || (result == 0 && end->path_operation.file_digest == old_digest))
        return true;
    return result < 0 ? copy_fail(end->job, -result, "%s", penstock_error(end->remote))
                      : copy_fail(end->job, EBUSY, NAME_TAKEN_FORMAT, end->name);
}

/* If the partial name has gone, an earlier try may have worked and lost only its answer. */
bool copy_publish_nfs(struct copy_end *end) {
    struct backend_facts partial = *client_facts(end->remote);
    if (!check_name_unchanged(end))
        return false;
    int result = run_with_retries(end, NFS_PUBLISH, end->timeout_ns);
    if (result == -ENOENT) {
        result = run_with_retries(end, NFS_OPEN, end->timeout_ns);
        if (result == -ENOENT ||
            (result == 0 && strcmp(client_facts(end->remote)->identity, partial.identity) != 0))
            return copy_fail(end->job, ENOENT, "another program has removed the new copy of %s",
                             end->name);
    }
    end->rename_is_uncertain = is_unreachable(result);
    end->is_partial = result != 0;
    return result == 0 || copy_fail(end->job, -result, "%s", penstock_error(end->remote));
}

static void last_request_done(void *end, UNUSED int result) {
    ((struct copy_end *)end)->unfinished--;
}

/* Unlike copy_drain, this waits even though the job has failed. */
static void await_requests(struct copy_end *end, uint64_t deadline_ns) {
    while (end->unfinished && monotonic_ns() < deadline_ns)
        copy_wait(end->job, LOOP_FOREVER, -1, 0);
}

/* A handle can send CLOSE only while it is connected and has no call in flight. Without a CLOSE the
 * server keeps the file open for a lease, in which time no other copy may write to it. So the
 * requests are awaited, and then one more, which reconnects if that is needed. A flush also awaits
 * any COMMIT that the library has begun, but a partial file is not worth flushing. */
static void prepare_for_close(struct copy_end *end) {
    uint64_t deadline_ns = monotonic_ns() + CLEANUP_NS;
    await_requests(end, deadline_ns);
    int result = end->is_partial ? penstock_queue_refresh(end->remote, last_request_done, end)
                                 : penstock_queue_flush(end->remote, last_request_done, end);
    end->unfinished += result == 0;
    await_requests(end, deadline_ns);
}

void copy_abandon_nfs(struct copy_end *end) {
    prepare_for_close(end);
    if (!end->is_partial || !*end->path_operation.partial.text)
        return;
    end->job->flags.timeout = SHORT_TIMEOUT_SECONDS;
    int result = run_with_retries(end, NFS_ABANDON, CLEANUP_NS);
    if (result < 0 && result != -ENOENT)
        report_notice("%s may be left in the destination's directory, until the next copy to that "
                      "name removes it: %s",
                      end->path_operation.partial.text, penstock_error(end->remote));
}
