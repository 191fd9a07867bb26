/* Lists the locks and waits, for the administrator. */
#include "nfs/locks/private.h"

typedef bool add_lock_entry(void *context, const struct lock_entry *entry);

static bool list_holder(const struct lock_holder *holder, add_lock_entry *add, void *context) {
    char path[PATH_MAX];
    (void)descriptor_location(holder->file->fd, path);
    /* Linux gives this for a file that was opened by handle, and has not been looked up since its
     * file system was mounted. */
    if (strcmp(path, "/") == 0)
        *path = '\0';
    struct lock_entry entry = {.owner = lock_owner_of(holder),
                               .client_name = {holder->client->name, holder->client->name_bytes},
                               .client_address = &holder->client->address,
                               .export_path = holder->handle->export_path,
                               .path = path,
                               .inode = holder->file->inode};
    for (size_t index = 0; index < holder->range_count; index++) {
        entry.range = lock_range_of(holder->ranges[index]);
        if (!add(context, &entry))
            return false;
    }
    entry.is_waiting = true;
    list_each (node, &holder->waiters) {
        entry.range = container_of(node, struct lock_waiter, in_holder)->range;
        if (!add(context, &entry))
            return false;
    }
    return true;
}

static void list_clients(struct lock_manager *manager, add_lock_entry *add, void *context) {
    list_each (in_clients, &manager->clients)
        list_each (node, &container_of(in_clients, struct lock_client, node)->holders)
            if (!list_holder(container_of(node, struct lock_holder, node), add, context))
                return;
}

void lock_list(struct lock_manager *manager, add_lock_entry *add, void *context) {
    pthread_mutex_lock(&manager->mutex);
    list_clients(manager, add, context);
    pthread_mutex_unlock(&manager->mutex);
}

void lock_list_clients(struct lock_manager *manager, enum lock_protocol protocol,
                       lock_client_callback *add, void *context) {
    pthread_mutex_lock(&manager->mutex);
    list_each (node, &manager->clients) {
        const struct lock_client *client = container_of(node, struct lock_client, node);
        if (client->protocol == protocol)
            add(context, (struct xdr_bytes){client->name, client->name_bytes}, &client->address,
                client->counts);
    }
    pthread_mutex_unlock(&manager->mutex);
}

static size_t count_in_export(const struct lock_holder *holder, const char *export_path) {
    if (strcmp(holder->handle->export_path, export_path) != 0)
        return 0;
    size_t count = holder->range_count;
    list_each (node, &holder->waiters)
        count++;
    return count;
}

size_t lock_count_in_export(struct lock_manager *manager, const char *export_path) {
    size_t count = 0;
    pthread_mutex_lock(&manager->mutex);
    list_each (in_clients, &manager->clients)
        list_each (node, &container_of(in_clients, struct lock_client, node)->holders)
            count += count_in_export(container_of(node, struct lock_holder, node), export_path);
    pthread_mutex_unlock(&manager->mutex);
    return count;
}
