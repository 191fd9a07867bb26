/* libpenstock: disks over iSCSI, iSER, SRP and NVMe, and files over NFS, from an ordinary process.
 *
 * A function that returns int gives a negative errno value on failure, and penstock_error then says
 * what happened. A handle has no thread of its own and belongs to one thread at a time; separate
 * handles are independent. Offsets and lengths are bytes, and multiples of penstock_block_size.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef PENSTOCK_H
#define PENSTOCK_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* Of this header. penstock_version gives that of the library in use. */
#define PENSTOCK_VERSION_MAJOR 0
#define PENSTOCK_VERSION_MINOR 2
#define PENSTOCK_VERSION_PATCH 0
#define PENSTOCK_VERSION_AT_LEAST(major, minor) \
    (PENSTOCK_VERSION_MAJOR * 1000 + PENSTOCK_VERSION_MINOR >= (major)*1000 + (minor))

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

struct penstock;

const char *penstock_version(void);

/* NULL, with errno set, if memory or descriptors have run out. */
struct penstock *penstock_create(void);

/* Logs out and frees the handle. Unfinished requests first end with -ECANCELED. Does not flush. */
void penstock_destroy(struct penstock *disk);

/* The last failure, as one line; inside a penstock_done, that request's. It holds no secret, and
 * is valid until the next call on the handle. */
const char *penstock_error(const struct penstock *disk);

/* Before opening: "read_only", "timeout", "initiator_name" and the others in the manual. */
int penstock_set_option(struct penstock *disk, const char *name, const char *value);

/* The listener is told of lost connections, failovers and so on. The library prints nothing. */
typedef void penstock_listener(void *context, const char *text);
void penstock_on_notice(struct penstock *disk, penstock_listener *notice, void *context);

/*     iscsi://[USER%SECRET@]HOST[:PORT]/IQN/LUN     iser://...the same...
 *     srp://HOST:PORT/GUID/LUN                      nfs://HOST[:PORT]/EXPORT/FILE
 *     nvme+rdma://HOST[:PORT]/NQN/NSID              nvme+tcp://...the same...
 * After a failure the handle may be opened again. */
int penstock_open(struct penstock *disk, const char *url);

/* Several URLs of one disk. I/O takes the first that answers, and moves on when that one dies. */
int penstock_open_paths(struct penstock *disk, const char *const *urls, size_t url_count);

/* On a handle that is not open. For iscsi://HOST or iser://HOST, gives `found` the URL of each
 * target; for a URL that names a target but no LUN, the URL of each LUN. NVMe's subsystems and
 * namespaces are listed in the same way. For nfs://HOST, it gives each export; for a directory,
 * each file and directory in it. */
int penstock_discover(struct penstock *disk, const char *url, penstock_listener *found,
                      void *context);

/* It grows when the handle learns that the disk has, or writes past the end of a file. */
uint64_t penstock_size(const struct penstock *disk);
uint32_t penstock_block_size(const struct penstock *disk); /* 1 for a file */

/* "serial", "read_only" and the others in the manual, or NULL where the disk has none. */
const char *penstock_property(const struct penstock *disk, const char *name);

enum {
    PENSTOCK_DURABLE = 1, /* write, zero: on stable storage before it ends */
    PENSTOCK_NO_HOLE = 2  /* zero: keep the space allocated */
};

/* Blocking requests, of any size and memory alignment. They return 0 once all of it is done. */
int penstock_read(struct penstock *disk, void *buffer, size_t length, uint64_t offset);
int penstock_readv(struct penstock *disk, const struct iovec *vector, size_t count,
                   uint64_t offset);
int penstock_write(struct penstock *disk, const void *buffer, size_t length, uint64_t offset,
                   unsigned flags);
int penstock_writev(struct penstock *disk, const struct iovec *vector, size_t count,
                    uint64_t offset, unsigned flags);
int penstock_zero(struct penstock *disk, uint64_t length, uint64_t offset, unsigned flags);

/* Frees space, and leaves the content undefined. -EOPNOTSUPP if the disk cannot. */
int penstock_discard(struct penstock *disk, uint64_t length, uint64_t offset);

/* Makes durable every write that had ended before the call. */
int penstock_flush(struct penstock *disk);

/* Describes the run of bytes that starts at `offset`: 1 if it is known to read as zeros, otherwise
 * 0. Its length, at least one block, goes to `length`. */
int penstock_extent(struct penstock *disk, uint64_t offset, uint64_t *length);

/* Checks that it is still the same disk or file, and brings its size and properties up to date. */
int penstock_refresh(struct penstock *disk);

/* Makes the call that is waiting on this handle, or else the next that would, return -EINTR. A
 * request that is interrupted may be partly done; queued ones carry on. Safe from any thread and
 * from a signal handler, until penstock_destroy is called. With the option "interruptible", any
 * signal that is handled during a wait does the same. */
void penstock_interrupt(struct penstock *disk);

/* Queued requests: any number, ending in any order. If the call returns 0, `done` follows exactly
 * once, from inside a later penstock_poll or blocking call, with 0 or a negative errno value. Until
 * then the buffers and the vector are the library's. `done` may queue more, but may not block,
 * poll or destroy the handle. */
typedef void penstock_done(void *context, int result);

/* The URLs are copied. A host's name, unlike an address, is looked up before this returns. */
int penstock_queue_open(struct penstock *disk, const char *const *urls, size_t url_count,
                        penstock_done *done, void *context);
int penstock_queue_read(struct penstock *disk, void *buffer, size_t length, uint64_t offset,
                        penstock_done *done, void *context);
int penstock_queue_readv(struct penstock *disk, const struct iovec *vector, size_t count,
                         uint64_t offset, penstock_done *done, void *context);
int penstock_queue_write(struct penstock *disk, const void *buffer, size_t length, uint64_t offset,
                         unsigned flags, penstock_done *done, void *context);
int penstock_queue_writev(struct penstock *disk, const struct iovec *vector, size_t count,
                          uint64_t offset, unsigned flags, penstock_done *done, void *context);
int penstock_queue_zero(struct penstock *disk, uint64_t length, uint64_t offset, unsigned flags,
                        penstock_done *done, void *context);
int penstock_queue_discard(struct penstock *disk, uint64_t length, uint64_t offset,
                           penstock_done *done, void *context);
int penstock_queue_flush(struct penstock *disk, penstock_done *done, void *context);
int penstock_queue_refresh(struct penstock *disk, penstock_done *done, void *context);

/* `done` gets what penstock_extent would return, and `length` is the library's until then. */
int penstock_queue_extent(struct penstock *disk, uint64_t offset, uint64_t *length,
                          penstock_done *done, void *context);

/* Sends what is queued, and waits up to `timeout_ms` for at least one request to end. With -1 it
 * waits for as long as any is unfinished. Returns how many ended. */
int penstock_poll(struct penstock *disk, int timeout_ms);

/* For the caller's own loop: when this is readable, call penstock_poll(disk, 0). It never changes,
 * and it covers queued requests and timeouts too. */
int penstock_descriptor(struct penstock *disk);

/* Any memory will do for a request, but on an RDMA adapter its data is then copied. A buffer from
 * here moves with no copy where the adapter and its limits allow, and is plain memory elsewhere.
 * Any part of it may be used, with any handles and threads. It is zeroed, starts on a page, and is
 * absent from a child after fork. NULL, with errno set, on failure.
 *
 * An adapter without memory windows cannot confine a target to one request, so there the data is
 * still copied, unless you give this flag. While its connection lasts, a target that you have read
 * from can then write to the whole buffer, and one that you have written to can read all of it. */
enum { PENSTOCK_TRUST_TARGETS = 1 };
void *penstock_allocate(size_t length, unsigned flags);

/* Once no request is using the buffer. Handles may stay open. NULL is ignored. */
void penstock_free(void *buffer);

/* A raw SCSI command. The standards fix these sizes, so the structure will not change. */
struct penstock_scsi {
    uint8_t cdb[16];
    void *data;
    uint32_t length; /* of `data`: 0 to the property "max_transfer" */
    uint8_t writes;  /* 1 if the data goes to the disk */

    uint8_t status; /* the answer: 0 is GOOD, 2 is CHECK CONDITION */
    uint16_t sense_length;
    uint32_t transferred;
    uint8_t sense[252];
};

/* The result is 0 whenever the disk gave a status. A raw command is never sent twice. */
int penstock_command(struct penstock *disk, struct penstock_scsi *command);
int penstock_queue_command(struct penstock *disk, struct penstock_scsi *command,
                           penstock_done *done, void *context);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
