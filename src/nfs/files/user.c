/* Makes a worker act as the user of a call. If the server is root, the thread takes on that user's
 * ids, so that the kernel applies modes, ACLs and quotas. The system calls are made directly,
 * because the C library's versions change every thread. */
#include "nfs/files/private.h"

#include "base/log.h"

#include <stdlib.h>
#include <sys/syscall.h>

/* To the kernel this id means "no change", which would leave the thread as root. */
#define NO_ID UINT32_MAX

static uint32_t squash(uint32_t id, const struct export_client *client, uint32_t anonymous_id) {
    return id == NO_ID || (id == 0 && client->root_squash) ? anonymous_id : id;
}

struct file_user file_user_of(const struct file_caller *caller,
                              const struct export_client *client) {
    const struct rpc_credential *credential = caller->credential;
    if (!caller->layer->acts_as_callers)
        return (struct file_user){.uid = caller->layer->uid, .gid = caller->layer->gid};
    uint32_t anonuid = client->anonuid == NO_ID ? EXPORT_ANONYMOUS_ID : client->anonuid;
    uint32_t anongid = client->anongid == NO_ID ? EXPORT_ANONYMOUS_ID : client->anongid;
    if (client->all_squash || credential->flavour != RPC_AUTH_SYS)
        return (struct file_user){.uid = anonuid, .gid = anongid};
    struct file_user user = {.uid = squash(credential->uid, client, anonuid),
                             .gid = squash(credential->gid, client, anongid),
                             .group_count = credential->group_count};
    for (uint32_t index = 0; index < user.group_count; index++)
        user.groups[index] = squash(credential->groups[index], client, anongid);
    return user;
}

bool file_users_equal(const struct file_user *a, const struct file_user *b) {
    return a->uid == b->uid && a->gid == b->gid && a->group_count == b->group_count &&
           memcmp(a->groups, b->groups, a->group_count * sizeof *a->groups) == 0;
}

static _Thread_local struct {
    bool is_caller, is_in_query_batch;
    struct file_user caller;
} this_thread;

static bool is_server(const struct file *file) {
    const struct file_layer *layer = file->caller.layer;
    return file->user.uid == layer->uid && file->user.gid == layer->gid;
}

static bool set_uid(uid_t uid) {
    return syscall(SYS_setresuid, -1L, (long)uid, -1L) == 0;
}

static bool set_groups(gid_t gid, const gid_t *groups, size_t group_count) {
    return syscall(SYS_setgroups, group_count, groups) == 0 &&
           syscall(SYS_setresgid, -1L, (long)gid, -1L) == 0;
}

static void become_server(const struct file_layer *layer) {
    if (!this_thread.is_caller)
        return;
    int kept = errno;
    /* Only a lack of memory fails here. Going on would run other callers' jobs as this one. */
    while (!(set_uid(layer->uid) && set_groups(layer->gid, layer->groups, layer->group_count)))
        if (errno != ENOMEM && errno != EAGAIN)
            abort();
    this_thread.is_caller = false;
    errno = kept;
}

int act_as_caller(const struct file *file) {
    const struct file_user *user = &file->user;
    const struct file_layer *layer = file->caller.layer;
    if (this_thread.is_caller && file_users_equal(&this_thread.caller, user))
        return 0;
    become_server(layer);
    if (is_server(file))
        return 0;
    if (set_groups(user->gid, user->groups, user->group_count) && set_uid(user->uid)) {
        this_thread.is_caller = true;
        this_thread.caller = *user;
        return 0;
    }
    int code = file_errno();
    set_groups(layer->gid, layer->groups, layer->group_count);
    log_warning("cannot act as user %u, group %u (%s): give the server CAP_SETUID and CAP_SETGID "
                "over those ids, or run it as an ordinary user",
                user->uid, user->gid, errno_text(code));
    return code == EAGAIN ? EAGAIN : EACCES;
}

void act_as_server(const struct file *file) {
    become_server(file->caller.layer);
}

void end_query_as_caller(const struct file *file) {
    if (!this_thread.is_in_query_batch)
        act_as_server(file);
}

void begin_query_batch(void) {
    this_thread.is_in_query_batch = true;
}

void end_query_batch(const struct file_layer *layer) {
    this_thread.is_in_query_batch = false;
    become_server(layer);
}

bool caller_owns(const struct file *file, const struct file_attributes *attributes) {
    return file->user.uid == attributes->uid;
}

int kernel_permits(int fd, int wanted) {
    return file_result(syscall(SYS_faccessat2, fd, "", wanted, AT_EMPTY_PATH | AT_EACCESS));
}

int caller_may_transfer(const struct file *file, int fd, const struct file_attributes *attributes,
                        bool is_write) {
    if (is_write && is_served_as_disk(attributes))
        return EBUSY;
    if (caller_owns(file, attributes))
        return 0;
    int code = kernel_permits(fd, is_write ? W_OK : R_OK);
    return code == EACCES && !is_write ? kernel_permits(fd, X_OK) : code;
}
