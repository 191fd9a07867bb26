/* Loads a record, and replaces it with a compare-and-write of its generation. */
#include "store/ceph/record.h"

#include "base/bytes.h"

#include <errno.h>
#include <stdlib.h>

enum { GENERATION_BYTES = 8, MISMATCH_AT_START = -4095 };

int record_load(rados_ioctx_t pool, const char *object, struct cluster_record *record) {
    /* One read, so that all of it is of one generation. */
    const size_t capacity_bytes = GENERATION_BYTES + CLUSTER_RECORD_BYTES_MAX + 1;
    uint8_t *bytes = malloc(capacity_bytes);
    *record = (struct cluster_record){0};
    int result = bytes ? ceph.rados_read(pool, object, (char *)bytes, capacity_bytes, 0) : -ENOMEM;
    if (result >= 0 && (result < GENERATION_BYTES || (size_t)result == capacity_bytes))
        result = -EBADMSG;
    if (result < 0) {
        free(bytes);
        return result == -ENOENT ? 0 : -result;
    }
    record->generation = get_be64(bytes);
    record->length_bytes = (size_t)result - GENERATION_BYTES;
    record->bytes = memmove(bytes, bytes + GENERATION_BYTES, record->length_bytes);
    return 0;
}

int record_swap(rados_ioctx_t pool, const char *object, const struct cluster_record *record) {
    if (record->length_bytes > CLUSTER_RECORD_BYTES_MAX)
        return EFBIG;
    uint8_t expected[GENERATION_BYTES], *next = malloc(GENERATION_BYTES + record->length_bytes);
    if (!next)
        return ENOMEM;
    put_be64(expected, record->generation); /* a missing object compares as zeros */
    put_be64(next, record->generation + 1);
    if (record->length_bytes)
        memcpy(next + GENERATION_BYTES, record->bytes, record->length_bytes);

    rados_write_op_t operation = ceph.rados_create_write_op();
    ceph.rados_write_op_cmpext(operation, (const char *)expected, sizeof expected, 0, NULL);
    ceph.rados_write_op_write_full(operation, (const char *)next,
                                   GENERATION_BYTES + record->length_bytes);
    /* A gateway must be able to join a full pool, since hosts free its space through one. */
    int result =
        ceph.rados_write_op_operate(operation, pool, object, NULL, LIBRADOS_OPERATION_FULL_FORCE);
    ceph.rados_release_write_op(operation);
    free(next);
    return result <= MISMATCH_AT_START ? ESTALE : -result;
}
