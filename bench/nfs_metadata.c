/* nfs_metadata VERSION PORT MOUNT_PORT EXPORT CALL DEPTH SECONDS: keeps DEPTH calls in flight to an
 * NFS server on loopback, and prints how many it answered a second. It is much cheaper than any
 * server, because it encodes each call once.
 *
 * VERSION is 3 or 4.1, and CALL is getattr, access, lookup or mixed. The calls go to the files
 * EXPORT/a/b/c/d/N/M, for every N below 10 and M below 100, in a shuffled order. They come from a
 * user who is neither root nor the files' owner. */
#include "nfs/wire/access.h"
#include "nfs/wire/v3.h"
#include "nfs/wire/v4.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { DIRECTORIES = 10, FILES_EACH = 100, FILES = DIRECTORIES * FILES_EACH };
enum { CALL_BYTES_MAX = 512, DEPTH_MAX = 64, USER_ID = 1001, XID_AT = 4 };
enum call_kind { GETATTR, ACCESS, LOOKUP, MIXED };
#define LAST_FRAGMENT 0x80000000u

struct handle {
    uint32_t length_bytes;
    uint8_t bytes[NFS4_HANDLE_BYTES_MAX];
};

struct call {
    struct xdr_writer writer;
    size_t sequence_at; /* of SEQUENCE's sequence id, which the slot number follows; or 0 */
    uint8_t bytes[CALL_BYTES_MAX];
};

static bool is_v4;
static int server_fd;
static uint8_t session_id[NFS4_SESSION_ID_BYTES];
static uint32_t sequences[DEPTH_MAX], call_count;
static uint8_t input[256 * 1024], output[DEPTH_MAX * CALL_BYTES_MAX];
static size_t input_start, input_end, output_bytes;

static void require(bool condition, const char *what) {
    if (condition)
        return;
    (void)fprintf(stderr, "nfs_metadata: cannot %s\n", what);
    exit(1);
}

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void connect_to(const char *port) {
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)strtoul(port, NULL, 10)),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    server_fd = socket(AF_INET, SOCK_STREAM, 0);
    require(connect(server_fd, (struct sockaddr *)&address, sizeof address) == 0, "connect");
    setsockopt(server_fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* ---- RPC ---- */

static void put_array(struct xdr_writer *writer, const uint32_t *words, size_t count) {
    for (size_t index = 0; index < count; index++)
        xdr_put32(writer, words[index]);
}

#define put_words(writer, ...) \
    put_array(writer, (uint32_t[]){__VA_ARGS__}, array_length(((uint32_t[]){__VA_ARGS__})))

static struct xdr_writer *begin(struct call *call, uint32_t program, uint32_t version,
                                uint32_t procedure) {
    *call = (struct call){.writer = xdr_writer(call->bytes, sizeof call->bytes)};
    put_words(&call->writer, 0, 0, 0, 2, program, version, procedure); /* mark, XID, CALL, RPC 2 */
    put_words(&call->writer, 1, 20, 0, 0, USER_ID, USER_ID, 0, 0, 0);  /* AUTH_SYS, no verifier */
    return &call->writer;
}

/* The XID tells the reply's slot. */
static void queue_call(const struct call *call, uint32_t slot) {
    size_t length_bytes = xdr_written_bytes(&call->writer);
    uint8_t *bytes = memcpy(output + output_bytes, call->bytes, length_bytes);
    output_bytes += length_bytes;
    put_be32(bytes, LAST_FRAGMENT | (uint32_t)(length_bytes - XDR_UNIT_BYTES));
    put_be32(bytes + XID_AT, ++call_count * DEPTH_MAX + slot);
    if (call->sequence_at) {
        put_be32(bytes + call->sequence_at, ++sequences[slot]);
        put_be32(bytes + call->sequence_at + XDR_UNIT_BYTES, slot);
    }
}

static bool has_whole_reply(void) {
    size_t unread_bytes = input_end - input_start;
    return unread_bytes >= XDR_UNIT_BYTES &&
           unread_bytes - XDR_UNIT_BYTES >= (get_be32(input + input_start) & ~LAST_FRAGMENT);
}

/* Returns what follows the status, which must be a success. Queued calls go out when no reply is
 * left to read. */
static struct xdr_reader next_reply(uint32_t *slot) {
    while (!has_whole_reply()) {
        require(!output_bytes || write(server_fd, output, output_bytes) == (ssize_t)output_bytes,
                "send");
        memmove(input, input + input_start, input_end -= input_start);
        output_bytes = input_start = 0;
        ssize_t read_bytes = read(server_fd, input + input_end, sizeof input - input_end);
        require(read_bytes > 0, "receive");
        input_end += (size_t)read_bytes;
    }
    size_t length_bytes = get_be32(input + input_start) & ~LAST_FRAGMENT;
    struct xdr_reader reply = xdr_reader(input + input_start + XDR_UNIT_BYTES, length_bytes);
    input_start += XDR_UNIT_BYTES + length_bytes;
    *slot = xdr_get32(&reply) % DEPTH_MAX;
    require(xdr_get32(&reply) == 1, "understand a reply");
    for (int word = 0; word < 5; word++) /* accepted, an empty verifier, and two statuses */
        require(xdr_get32(&reply) == 0 && !reply.failed, "go on after a failed call");
    return reply;
}

static struct xdr_reader make_call(const struct call *call) {
    uint32_t slot;
    queue_call(call, 0);
    return next_reply(&slot);
}

/* ---- NFS ---- */

static struct xdr_writer *begin_compound(struct call *call, uint32_t operation_count) {
    struct xdr_writer *writer = begin(call, NFS4_PROGRAM, NFS4_VERSION, NFS4_PROCEDURE_COMPOUND);
    put_words(writer, 0, 1, operation_count); /* no tag, and the minor version */
    return writer;
}

/* An empty handle stands for the root. */
static struct xdr_writer *begin_at(struct call *call, const struct handle *handle,
                                   uint32_t operation_count) {
    struct xdr_writer *writer = begin_compound(call, 2 + operation_count);
    xdr_put32(writer, NFS4_OP_SEQUENCE);
    xdr_put_fixed(writer, session_id, sizeof session_id);
    call->sequence_at = xdr_written_bytes(writer);
    put_words(writer, 0, 0, 0, false, handle->length_bytes ? NFS4_OP_PUTFH : NFS4_OP_PUTROOTFH);
    if (handle->length_bytes)
        xdr_put_opaque(writer, handle->bytes, handle->length_bytes);
    return writer;
}

/* Version 4's calls have the operations and attributes that Linux's client asks for. */
static void encode(struct call *call, enum call_kind kind, const struct handle *handle,
                   const char *name) {
    static const uint32_t procedures[] = {NFS3_GETATTR, NFS3_ACCESS, NFS3_LOOKUP};
    struct xdr_writer *writer = is_v4 ? begin_at(call, handle, 1 + kind)
                                      : begin(call, NFS3_PROGRAM, NFS3_VERSION, procedures[kind]);
    if (!is_v4)
        xdr_put_opaque(writer, handle->bytes, handle->length_bytes);
    else if (kind != GETATTR)
        xdr_put32(writer, kind == ACCESS ? NFS4_OP_ACCESS : NFS4_OP_LOOKUP);
    if (kind == ACCESS)
        xdr_put32(writer,
                  NFS_ACCESS_READ | NFS_ACCESS_MODIFY | NFS_ACCESS_EXTEND | NFS_ACCESS_EXECUTE);
    if (kind == LOOKUP)
        xdr_put_string(writer, name);
    if (is_v4 && kind == LOOKUP)
        xdr_put32(writer, NFS4_OP_GETFH);
    if (is_v4)
        put_words(writer, NFS4_OP_GETATTR, 2, 0x0010011a, 0x0030a23a);
}

static struct handle get_handle(struct xdr_reader *reply) {
    struct handle handle = {.length_bytes = xdr_get_at_most(reply, NFS4_HANDLE_BYTES_MAX)};
    xdr_get_fixed(reply, handle.bytes, handle.length_bytes);
    require(!reply->failed, "read a handle");
    return handle;
}

static struct handle look_up(struct handle directory, const char *name) {
    enum { V4_BYTES_BEFORE_HANDLE = 8 + 44 + 3 * 8 }; /* the head, SEQUENCE, and three statuses */
    struct call call;
    encode(&call, LOOKUP, &directory, name);
    struct xdr_reader reply = make_call(&call);
    xdr_take(&reply, is_v4 ? V4_BYTES_BEFORE_HANDLE : 0);
    return get_handle(&reply);
}

static struct handle walk(struct handle handle, char *path) {
    for (char *name; (name = strsep(&path, "/"));)
        handle = *name ? look_up(handle, name) : handle;
    return handle;
}

static struct handle mount_v3(const char *port, const char *mount_port, const char *path) {
    struct call call;
    connect_to(mount_port);
    xdr_put_string(begin(&call, MOUNT_PROGRAM, MOUNT_VERSION, MOUNT_MNT), path);
    struct xdr_reader reply = make_call(&call);
    close(server_fd);
    connect_to(port);
    return get_handle(&reply);
}

static struct handle mount_v4(const char *port, char *path) {
    enum { BYTES_BEFORE_RESULTS = 16 };
    struct call call;
    connect_to(port);
    uint32_t owner = (uint32_t)getpid();
    put_words(begin_compound(&call, 1), NFS4_OP_EXCHANGE_ID, 0, 0, 4, owner, 0, 0, 0);
    struct xdr_reader reply = make_call(&call);
    xdr_take(&reply, BYTES_BEFORE_RESULTS);
    struct xdr_writer *writer = begin_compound(&call, 1);
    xdr_put32(writer, NFS4_OP_CREATE_SESSION);
    xdr_put64(writer, xdr_get64(&reply));
    xdr_put32(writer, xdr_get32(&reply));
    xdr_put32(writer, 0);
    for (int channel = 0; channel < 2; channel++)
        put_words(writer, 0, 65536, 65536, 2048, 16, DEPTH_MAX, 0);
    put_words(writer, 0, 1, 0); /* no callback program, and AUTH_NONE for it */
    reply = make_call(&call);
    xdr_take(&reply, BYTES_BEFORE_RESULTS);
    xdr_get_fixed(&reply, session_id, sizeof session_id);
    return walk((struct handle){0}, path);
}

/* ---- The load ---- */

static struct call calls[FILES];

static void prepare_calls(struct handle root, enum call_kind kind) {
    enum { STRIDE = 617 }; /* prime to FILES, so that every place is filled */
    char path[] = "a/b/c/d", name[16];
    struct handle above = walk(root, path), directory = {0};
    for (unsigned index = 0; index < FILES; index++) {
        (void)snprintf(name, sizeof name, "%u", index / FILES_EACH);
        if (index % FILES_EACH == 0)
            directory = look_up(above, name);
        (void)snprintf(name, sizeof name, "%u", index % FILES_EACH);
        struct handle file = look_up(directory, name);
        enum call_kind own_kind = kind == MIXED ? index % MIXED : kind;
        encode(&calls[index * STRIDE % FILES], own_kind, own_kind == LOOKUP ? &directory : &file,
               name);
    }
}

static void run_load(uint32_t depth, double seconds) {
    unsigned long answered_count = 0;
    double start = now_seconds();
    for (uint32_t slot = 0; slot < depth; slot++)
        queue_call(&calls[call_count % FILES], slot);
    for (uint32_t slot; depth > 0; answered_count++) {
        next_reply(&slot);
        if (now_seconds() - start < seconds)
            queue_call(&calls[call_count % FILES], slot);
        else
            depth--;
    }
    printf("%.0f\n", (double)answered_count / (now_seconds() - start));
}

int main(int count, char **arguments) {
    static const char *const kinds[] = {"getattr", "access", "lookup", "mixed"};
    require(count == 8, "understand the command line");
    enum call_kind kind = GETATTR;
    while (kind < MIXED && strcmp(arguments[5], kinds[kind]) != 0)
        kind++;
    uint32_t depth = (uint32_t)strtoul(arguments[6], NULL, 10);
    require(strcmp(arguments[5], kinds[kind]) == 0 && depth <= DEPTH_MAX, "make that load");
    is_v4 = strcmp(arguments[1], "3") != 0;
    prepare_calls(is_v4 ? mount_v4(arguments[2], arguments[4])
                        : mount_v3(arguments[2], arguments[3], arguments[4]),
                  kind);
    run_load(depth, strtod(arguments[7], NULL));
    return 0;
}
