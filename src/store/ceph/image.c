/* Opening and closing an RBD image. */
#include "store/ceph/image.h"

#include "base/hash/digest.h"
#include "base/thread.h"
#include "store/ceph/gateway.h"
#include "store/cluster.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS_MAX = 4, CONFIG_OPTIONS_MAX = 256 };

static bool configure(struct ceph_image *image, const struct rbd_store_options *options,
                      struct error *error) {
    char connect_seconds[8];
    (void)snprintf(connect_seconds, sizeof connect_seconds, "%d", RBD_CONNECT_SECONDS);
    /* rbd_disable_zero_copy_writes keeps its default, so librbd copies each write. Over iWARP a
     * host can still change a buffer that we have submitted. Ceph would find its checksum wrong,
     * and reset the connection that all hosts of the image use, without end. */
    const char *const settings[][2] = {
        {"rbd_cache", "false"}, /* another gateway's write would make it stale */
        {"rbd_plugins", ""},    /* they are caches too */
        {"client_mount_timeout", connect_seconds},
        {"rados_mon_op_timeout", connect_seconds},
        {"rados_osd_op_timeout", "0"},   /* a write that timed out could still land */
        {"objecter_tick_interval", "1"}, /* how often the lease is renewed */
        /* admission.c limits the requests. At librados's own limits, a heartbeat would wait too. */
        {"objecter_inflight_ops", "0"},
        {"objecter_inflight_op_bytes", "0"},
    };
    int result = ceph.rados_create(&image->client, options->ceph_user);
    if (!result)
        result = ceph.rados_conf_read_file(image->client, options->ceph_config);
    for (size_t i = 0; !result && i < array_length(settings); i++)
        result = ceph.rados_conf_set(image->client, settings[i][0], settings[i][1]);
    return !result ||
           fail(error, -result, "cannot read %s: %s; set ceph_config to the cluster's ceph.conf",
                options->ceph_config ? options->ceph_config : "/etc/ceph/ceph.conf",
                errno_text(-result));
}

static bool connect_client(struct ceph_image *image, struct error *error) {
    int code = -ceph.rados_connect(image->client);
    if (code == ETIMEDOUT)
        return fail(error, code,
                    "no Ceph monitor answered for %s in %d seconds; check mon_host and the network",
                    image->name, RBD_CONNECT_SECONDS);
    if (code == EACCES || code == EPERM || code == ENOENT || code == EIO || code == EINVAL)
        return fail(error, code,
                    "Ceph did not accept the key for %s: %s; check ceph_user, and the keyring and "
                    "mon_host that ceph_config names",
                    image->name, errno_text(code));
    return !code ||
           fail(error, code, "cannot reach Ceph for %s: %s", image->name, errno_text(code));
}

static bool open_image(struct ceph_image *image, struct error *error) {
    char *pool = strdupa(image->name), *first = strchr(pool, '/'), *last = strrchr(pool, '/');
    if (!first)
        return fail(error, EINVAL, "'%s' names no pool; write POOL/IMAGE", image->name);
    *first = *last = '\0';
    int code = -ceph.rados_ioctx_create(image->client, pool, &image->pool);
    if (code)
        return fail(error, code, "cannot open the Ceph pool %s: %s; 'ceph osd pool ls' lists them",
                    pool, errno_text(code));
    if (first != last)
        ceph.rados_ioctx_set_namespace(image->pool, first + 1);
    ceph.rados_set_pool_full_try(image->pool); /* fail on a full pool, where it would wait */
    code = -ceph.rbd_open(image->pool, last + 1, &image->rbd, NULL);
    if (code == ENOENT)
        return fail(error, code, "there is no RBD image %s; make it with 'rbd create'",
                    image->name);
    if (!code)
        code = -ceph.rbd_get_size(image->rbd, &image->base.size_bytes);
    return !code || fail(error, code,
                         "cannot open the RBD image %s: %s; the Ceph user needs 'profile rbd' on "
                         "its pool",
                         image->name, errno_text(code));
}

/* A setting on the pool or the image overrides ours. */
static bool refuse_caches(struct ceph_image *image, struct error *error) {
    rbd_config_option_t options[CONFIG_OPTIONS_MAX];
    int count = CONFIG_OPTIONS_MAX, code = -ceph.rbd_config_image_list(image->rbd, options, &count);
    if (code)
        return fail(error, code, "cannot read the settings of %s: %s", image->name,
                    errno_text(code));
    bool is_uncached = true;
    for (const rbd_config_option_t *option = options; option < options + count; option++)
        if ((strcmp(option->name, "rbd_cache") == 0 && strcmp(option->value, "false") != 0) ||
            (strcmp(option->name, "rbd_plugins") == 0 && *option->value))
            is_uncached = fail(error, EINVAL,
                               "%s has %s set, and a cache would serve stale data; remove it with "
                               "'rbd config %s remove'",
                               image->name, option->name,
                               option->source == RBD_CONFIG_SOURCE_POOL ? "pool" : "image");
    ceph.rbd_config_image_list_cleanup(options, count);
    return is_uncached;
}

/* Reads the striping for probes, and limits COMPARE AND WRITE by it. librbd maps the offset of a
 * miscompare as if a whole block followed it, and aborts the process if that crosses into another
 * stripe. */
static void read_striping(struct ceph_image *image) {
    uint64_t unit_bytes = 0, count = 1;
    if (ceph.rbd_get_stripe_count(image->rbd, &count) != 0 ||
        ceph.rbd_get_stripe_unit(image->rbd, &unit_bytes) != 0)
        count = UINT64_MAX;
    rbd_image_info_t details;
    if (unit_bytes && ceph.rbd_stat(image->rbd, &details, sizeof details) == 0)
        image->probe.striping = (struct striping){unit_bytes, count, details.obj_size};
    uint64_t limit_bytes = ceph.compares_beyond_a_sector ? PAGE_BYTES : image->base.block_bytes;
    image->base.uncomparable_bytes =
        (uint32_t)min64(limit_bytes, count > 1 ? unit_bytes / 2 : UINT64_MAX) + 1;
}

/* Sets the store's id. Hosts know a disk by it, so it must never change. */
static void identify(struct ceph_image *image, const char *fsid, const char *image_id) {
    char text[256];
    uint8_t digest[SHA256_BYTES];
    (void)snprintf(text, sizeof text, "%s/%" PRId64 "/%s", fsid,
                   ceph.rados_ioctx_get_id(image->pool), image_id);
    sha256_digest(digest, text, strlen(text));
    memcpy(image->base.cluster->store_id, digest, CLUSTER_ID_BYTES);
}

static bool join(struct ceph_image *image, const char *gateway_id, struct error *error) {
    char fsid[64], image_id[32];
    uint64_t features;
    if (ceph.rados_cluster_fsid(image->client, fsid, sizeof fsid) < 0 ||
        ceph.rbd_get_id(image->rbd, image_id, sizeof image_id) != 0 ||
        ceph.rbd_get_features(image->rbd, &features) != 0)
        return fail(error, ENOTSUP, "%s has no id; copy it to format 2 with 'rbd copy'",
                    image->name);
    read_striping(image);
    struct gateway_options options = {.client = image->client,
                                      .pool = image->pool,
                                      .image = image->rbd,
                                      .admission = &image->admission,
                                      .probe = &image->probe,
                                      .image_name = image->name,
                                      .image_id = image_id,
                                      .gateway_id = gateway_id,
                                      .size_bytes = image->base.size_bytes,
                                      .must_be_alone = features & RBD_FEATURE_EXCLUSIVE_LOCK};
    image->base.cluster = gateway_join(&options, error);
    if (image->base.cluster)
        identify(image, fsid, image_id);
    else if (error->code == EBUSY)
        fail(
            error, EBUSY,
            "another gateway serves %s, and its exclusive-lock feature allows one writer; run: rbd "
            "feature disable %s%s%s%s exclusive-lock",
            image->name, image->name, features & RBD_FEATURE_JOURNALING ? " journaling" : "",
            features & RBD_FEATURE_FAST_DIFF ? " fast-diff" : "",
            features & RBD_FEATURE_OBJECT_MAP ? " object-map" : "");
    return image->base.cluster != NULL;
}

static void release(struct ceph_image *image) {
    if (image->base.cluster)
        gateway_leave(image->base.cluster);
    if (image->rbd)
        ceph.rbd_close(image->rbd);
    if (image->pool)
        ceph.rados_ioctx_destroy(image->pool);
    if (image->client)
        ceph.rados_shutdown(image->client);
    admission_destroy(&image->admission);
    free(image->name);
    free(image);
}

static atomic_uint closing_count;

static void *release_unawaited(void *image) {
    release(image);
    closing_count--;
    return NULL;
}

bool rbd_stores_are_closing(void) {
    return closing_count > 0;
}

/* While Ceph cannot be reached, closing an image blocks. So a gateway without a lease closes it on
 * a thread of its own. */
static void close_store(struct store *store) {
    struct ceph_image *image = container_of(store, struct ceph_image, base);
    pthread_t thread;
    closing_count++;
    if (!store->cluster->operations->holds_lease(store->cluster) &&
        thread_start(&thread, 0, release_unawaited, image) == 0)
        pthread_detach(thread);
    else
        release_unawaited(image);
}

struct store *rbd_store_open(const struct rbd_store_options *options, struct error *error) {
    static const struct store_operations operations = {.queue = image_queue, .close = close_store};
    if (!ceph_load(error))
        return NULL;
    struct ceph_image *image =
        calloc(1, sizeof *image + options->shard_count * sizeof image->queues[0]);
    if (!image || !(image->name = strdup(options->image))) {
        fail_errno(error, "cannot open %s", options->image);
        free(image);
        return NULL;
    }
    image->base = (struct store){.operations = &operations,
                                 .block_bytes = 512,
                                 .physical_block_bytes = PAGE_BYTES,
                                 .read_only = options->read_only,
                                 .is_thin = true};
    admission_init(&image->admission);
    work_queue_init(&image->work_queue, options->workers, THREADS_MAX);
    if (configure(image, options, error) && connect_client(image, error) &&
        open_image(image, error) && refuse_caches(image, error) &&
        join(image, options->gateway_id, error))
        return &image->base;
    release(image);
    return NULL;
}
