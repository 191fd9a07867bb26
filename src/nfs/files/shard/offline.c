#include "nfs/files/shard/offline.h"

#include "nfs/files/shard/cache.h"
#include "nfs/files/volume.h"

#include <sys/statfs.h>

struct rpc_export *file_layer_rpc_export(struct file_layer *layer, size_t index) {
    const struct export_entry *entry = export_at(layer, index);
    return entry ? &entry->tree->rpc : NULL;
}

int export_release(struct rpc_export *export) {
    return export_tree_release(container_of(export, struct export_tree, rpc));
}

void export_reopen(struct rpc_export *export) {
    export_tree_open(container_of(export, struct export_tree, rpc));
}

bool export_holds_descriptors(const struct rpc_export *export) {
    return container_of(export, struct export_tree, rpc)->holder_count > 0;
}

/* A network file system may answer stat from its cache, but not statfs. */
static void probe_tree(struct job *job) {
    struct export_tree *tree = container_of(job, struct export_tree, probe);
    struct statfs usage;
    (void)statfs(tree->path, &usage);
    export_tree_check(tree);
    writers_sync(tree);
}

static void finish_probe(struct job *job) {
    struct export_tree *tree = container_of(job, struct export_tree, probe);
    tree->is_being_probed = false;
    tree->layer->check_count--;
}

void export_start_probe(struct rpc_export *export, struct loop *loop) {
    struct export_tree *tree = container_of(export, struct export_tree, rpc);
    if (tree->is_being_probed)
        return;
    tree->is_being_probed = true;
    tree->probe = (struct job){.run = probe_tree, .done = finish_probe};
    tree->layer->check_count++;
    job_submit(&tree->work_queue, loop, &tree->probe);
}

bool export_is_being_probed(const struct rpc_export *export) {
    return container_of(export, struct export_tree, rpc)->is_being_probed;
}
