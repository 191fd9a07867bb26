/* A mounted NFS client with a session. Each call is a byte for the procedure, one for the number of
 * words, and those words in a short form that can name real handles, names and state. */
#include "fuzz/targets.h"
#include "rpc/xdr.h"

#include <unistd.h>

enum { NFS_PROGRAM = 100003, MOUNT_PROGRAM = 100005, REPLY_HEADER_BYTES = 28, HANDLES = 3 };
enum { EXCHANGE_ID = 42, CREATE_SESSION = 43, SEQUENCE = 53, RECLAIM_COMPLETE = 58, PUTFH = 22 };
enum { V3_PROCEDURES = 23, MOUNT_PROCEDURES = 7, V3_LOOKUP = 3, OPEN = 18, LOCK = 12 };

static const char *const names[] = {"file", "directory", "link", "new", "..", ".", "a/b", ""};

static int fd;
static uint8_t message[64 * KIB], reply[4 * KIB], session[16], stateid[16];
static struct xdr_writer call;
static uint32_t xid, sequence;
static uint64_t client_id;
static struct {
    uint32_t length_bytes;
    uint8_t bytes[128];
} handles[HANDLES];

#define put(...)                                            \
    do {                                                    \
        const uint32_t words[] = {__VA_ARGS__};             \
        for (size_t at = 0; at < array_length(words); at++) \
            xdr_put32(&call, words[at]);                    \
    } while (0)

static void begin(uint32_t program, uint32_t version, uint32_t procedure, uint32_t user) {
    call = xdr_writer(message, sizeof message);
    put(0, ++xid, 0, 2, program, version, procedure, 1, 20, 0, 0, user, user, 0, 0, 0);
}

static struct xdr_reader finish(void) {
    put_be32(message, 0x80000000 | (xdr_written_bytes(&call) - 4));
    harness_write(fd, message, xdr_written_bytes(&call));
    struct xdr_reader results = xdr_reader(reply, harness_read(fd, reply, sizeof reply));
    xdr_take(&results, REPLY_HEADER_BYTES);
    return results;
}

static void keep_handle(unsigned index) {
    struct xdr_reader results = finish();
    require(xdr_get32(&results) == 0);
    handles[index].length_bytes = xdr_get_at_most(&results, sizeof handles[0].bytes);
    xdr_get_fixed(&results, handles[index].bytes, handles[index].length_bytes);
}

static void put_handle(unsigned index) {
    xdr_put_opaque(&call, handles[index % HANDLES].bytes, handles[index % HANDLES].length_bytes);
}

static void begin_compound(uint32_t operation_count, uint32_t user) {
    begin(NFS_PROGRAM, 4, 1, user);
    put(0, 2, 1 + operation_count, SEQUENCE);
    xdr_put_fixed(&call, session, sizeof session);
    put(sequence + 1, 0, 0, false);
}

/* Keeps the stateid of an OPEN or LOCK that follows PUTFH. */
static void finish_compound(void) {
    struct xdr_reader results = finish();
    xdr_take(&results, 16);
    sequence += xdr_get32(&results) == 0 && !results.failed;
    xdr_take(&results, 36 + 8);
    uint32_t operation = xdr_get32(&results);
    if ((operation == OPEN || operation == LOCK) && xdr_get32(&results) == 0)
        xdr_get_fixed(&results, stateid, sizeof stateid);
}

static void mount(void) {
    char path[80];
    (void)snprintf(path, sizeof path, "%s/export", harness_directory());
    begin(MOUNT_PROGRAM, 3, 1, 0);
    xdr_put_string(&call, path);
    keep_handle(0);
    for (unsigned i = 1; i < HANDLES; i++) {
        begin(NFS_PROGRAM, 3, V3_LOOKUP, 0);
        put_handle(0);
        xdr_put_string(&call, names[i - 1]);
        keep_handle(i);
    }
    begin(NFS_PROGRAM, 4, 1, 0);
    put(0, 1, 1, EXCHANGE_ID, 0, 0, 1, 'c' << 24, 0, 0, 0);
    struct xdr_reader results = finish();
    xdr_take(&results, 20);
    client_id = xdr_get64(&results);
    begin(NFS_PROGRAM, 4, 1, 0);
    put(0, 1, 1, CREATE_SESSION, client_id >> 32, client_id, xdr_get32(&results), 0);
    for (int channel = 0; channel < 2; channel++)
        put(0, 65536, 65536, 2048, 16, 2, 0);
    put(0, 1, 0);
    results = finish();
    require(xdr_get32(&results) == 0);
    xdr_take(&results, 16);
    xdr_get_fixed(&results, session, sizeof session);
    sequence = 0;
    begin_compound(1, 0);
    put(RECLAIM_COMPLETE, false);
    finish_compound();
    require(sequence == 1);
    begin_compound(2, 0);
    put(PUTFH);
    put_handle(1);
    put(OPEN, 0, 3, 0, client_id >> 32, client_id, 1, 'o' << 24, 0, 4);
    finish_compound();
}

static void put_word(struct input *input) {
    uint8_t code = input_byte(input), raw[4];
    if (code < 0x80) {
        put(code);
    } else if (code < 0xa0) {
        put(1U << code % 32);
    } else if (code < 0xc0) {
        put(0);
    } else if (code < 0xd0) {
        xdr_put_string(&call, names[code % array_length(names)]);
    } else if (code < 0xd8) {
        put_handle(code);
    } else if (code < 0xe0) {
        xdr_put_fixed(&call, code % 4 ? stateid : session, 16);
    } else if (code < 0xe4) {
        xdr_put64(&call, client_id);
    } else if (code < 0xf0) {
        put(UINT32_MAX >> code % 2);
    } else {
        input_take(input, raw, sizeof raw);
        xdr_put_fixed(&call, raw, sizeof raw);
    }
}

static void make_call(struct input *input) {
    uint8_t choice = input_byte(input), shape = input_byte(input);
    uint32_t user = shape & 0x80 ? 1000 : 0;
    bool is_compound = choice >= 64;
    if (is_compound) {
        begin_compound(2 + choice % 4, user);
        put(PUTFH);
        put_handle(choice / 4);
    } else if (choice < 2 * V3_PROCEDURES) {
        begin(NFS_PROGRAM, 3, choice / 2, user);
        put_handle(choice % 2);
    } else {
        begin(MOUNT_PROGRAM, 3, choice % MOUNT_PROCEDURES, user);
    }
    for (unsigned count = shape % 48; count > 0; count--)
        put_word(input);
    if (is_compound)
        finish_compound();
    else
        finish();
}

void fuzz_nfs(struct input input) {
    harness_open(true);
    fd = harness_connect(PORT_NFS);
    mount();
    while (input.length_bytes)
        make_call(&input);
    close(fd);
    harness_close();
}
