#include "base/net/kept.h"

#include "base/list.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

struct kept_descriptor {
    struct list_node node;
    int fd;
    int type; /* 0 unless it is a socket */
    struct address address;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list all = {{&all.ends, &all.ends}};
static atomic_bool has_begun;

void kept_begin(void) {
    has_begun = true;
}

void kept_add(int fd) {
    struct kept_descriptor *kept = calloc(1, sizeof *kept);
    if (!kept) {
        close(fd);
        return;
    }
    kept->fd = fd;
    if (getsockname(fd, &kept->address.any, &(socklen_t){sizeof kept->address}) == 0)
        getsockopt(fd, SOL_SOCKET, SO_TYPE, &kept->type, &(socklen_t){sizeof kept->type});
    pthread_mutex_lock(&lock);
    list_append(&all, &kept->node);
    pthread_mutex_unlock(&lock);
}

void kept_add_or_close(int fd) {
    if (has_begun)
        kept_add(fd);
    else
        close(fd);
}

static void discard(struct kept_descriptor *kept) {
    list_remove(&kept->node);
    close(kept->fd);
    free(kept);
}

int kept_duplicate(int type, const struct address *address) {
    int fd = -1;
    pthread_mutex_lock(&lock);
    list_each (node, &all) {
        struct kept_descriptor *kept = container_of(node, struct kept_descriptor, node);
        if (kept->type != type || fd >= 0)
            continue;
        bool covers = address_covers(&kept->address, address),
             is_covered = address_covers(address, &kept->address);
        if (covers && is_covered)
            fd = fcntl(kept->fd, F_DUPFD_CLOEXEC, 0);
        else if ((covers || is_covered) && !has_begun)
            discard(kept);
    }
    pthread_mutex_unlock(&lock);
    return fd;
}

void kept_each(void (*callback)(void *context, int fd), void *context) {
    pthread_mutex_lock(&lock);
    list_each (node, &all)
        callback(context, container_of(node, struct kept_descriptor, node)->fd);
    pthread_mutex_unlock(&lock);
}

void kept_close_all(void) {
    pthread_mutex_lock(&lock);
    list_each (node, &all)
        discard(container_of(node, struct kept_descriptor, node));
    pthread_mutex_unlock(&lock);
}
