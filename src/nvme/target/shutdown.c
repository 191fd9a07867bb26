/* A host that has shut its controller down may take its writes for durable, and Linux sends no
 * Flush first. So the Property Set that asks for it becomes a task, which flushes each namespace.
 */
#include "block/session/paths.h"
#include "block/task/access.h"
#include "block/task/buffers.h"
#include "nvme/target/engine.h"
#include "nvme/target/task.h"

/* The session's map may change meanwhile, so the task keeps its place by NSID. */
static struct path *next_path(struct block_task *task) {
    struct block_session *session = task->session;
    uint16_t *last_nsid = task->work;
    for (size_t i = 0; i < session->map.count; i++) {
        struct path *path = session->paths[i];
        if (!path || session->map.entries[i].number <= *last_nsid)
            continue;
        *last_nsid = session->map.entries[i].number;
        path_update(path);
        if (path->medium.has_write_cache && !(path->conditions & STOP_OFFLINE))
            return path;
    }
    return NULL;
}

static void flush_next(struct block_task *task) {
    struct nvme_admin *admin = &nvme_command_of(task)->queue->controller->admin;
    struct path *path = next_path(task);
    if (path) {
        task->medium_serial = path->medium.serial;
        task_io(task, path, STORE_FLUSH, (struct byte_range){0}, NULL, flush_next);
        return;
    }
    if (admin->status & NVME_CSTS_SHUTTING_DOWN) /* unless a reset came first */
        admin->status ^= NVME_CSTS_SHUTTING_DOWN | NVME_CSTS_SHUT_DOWN;
    task_finish(task);
}

void nvme_serve_shutdown(struct block_task *task) {
    task->uses_other_paths = true;
    task->stopped_by = STOP_OFFLINE;
    if (task_work(task, sizeof(uint16_t)))
        flush_next(task);
}
