/* Each shard has one notice, which disk_changed posts. So a burst of changes costs each watching
 * session one look at its paths. */
#include "block/session/watch.h"

static void deliver_notice(struct message *notice) {
    struct server_shard *shard = container_of(notice, struct server_shard, notice);
    struct block_server *server =
        container_of(shard - shard->shard->index, struct block_server, shards);
    server_lock(server);
    shard->is_notice_posted = false;
    server_unlock(server);
    list_each (node, &shard->sessions) {
        struct block_session *session = container_of(node, struct block_session, node);
        if (session->disks_changed && session->closed)
            session_check_completions(session);
        else if (session->disks_changed)
            session->disks_changed(session);
    }
}

void session_watch(struct block_session *session, void (*changed)(struct block_session *session)) {
    struct server_shard *shard = session->server_shard;
    session->disks_changed = changed;
    server_lock(session->server);
    shard->notice.deliver = deliver_notice;
    shard->watcher_count++;
    server_unlock(session->server);
}

bool session_end_watch(struct block_session *session) {
    struct server_shard *shard = session->server_shard;
    if (!session->disks_changed)
        return true;
    server_lock(session->server);
    bool may_end = shard->watcher_count > 1 || !shard->is_notice_posted;
    shard->watcher_count -= may_end;
    server_unlock(session->server);
    return may_end;
}
