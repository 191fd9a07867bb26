/* After a byte that picks the URL, the input is a list of edits to the writes of both ends. RDMA
 * goes over the built-in iWARP without its CRC, so the edits reach every layer. */
#include "client/embedded.h"
#include "fuzz/targets.h"
#include "rdma/iwarp/iwarp.h"

#include <string.h>

enum { EDITS_MAX = 16 };
enum edit_kind { SET_BYTE, ADD_TO_BYTE, SET_WORD, SET_ONES, SET_ZEROS, CUT, REPEAT, KINDS };

static struct edit { uint8_t write_number, kind, offset[2], value[4]; } edits[EDITS_MAX];
static size_t edit_count;
static unsigned write_count, write_span; /* an edit can reach the first `write_span` writes */

static size_t apply(const struct edit *edit, uint8_t *bytes, size_t length_bytes) {
    /* Headers come first, so most edits stay near the start. */
    size_t offset =
        (edit->offset[0] | (edit->kind & 0x80 ? edit->offset[1] << 8 : 0)) % length_bytes;
    size_t word = offset & ~(size_t)3, word_bytes = min_size(4, length_bytes - word);
    switch ((edit->kind & 0x7f) % KINDS) {
    case SET_BYTE:
        bytes[offset] = edit->value[0];
        break;
    case ADD_TO_BYTE:
        bytes[offset] += edit->value[0] % 9 - 4;
        break;
    case SET_WORD:
        memcpy(bytes + word, edit->value, word_bytes);
        break;
    case SET_ONES:
    case SET_ZEROS:
        memset(bytes + word, (edit->kind & 0x7f) % KINDS == SET_ONES ? 0xff : 0, word_bytes);
        break;
    case CUT:
        return offset + 1;
    default:
        memcpy(bytes + length_bytes, bytes, length_bytes);
        return 2 * length_bytes;
    }
    return length_bytes;
}

static size_t tamper(uint8_t *bytes, size_t length_bytes) {
    size_t new_bytes = length_bytes;
    for (size_t i = 0; i < edit_count && new_bytes == length_bytes; i++)
        if (edits[i].write_number % write_span == write_count && length_bytes)
            new_bytes = apply(&edits[i], bytes, length_bytes);
    write_count++;
    return new_bytes;
}

/* A request's buffer is freed as it ends, so that the sanitiser sees any later touch. */
struct fuzz_request {
    uint8_t *buffer;
    int result;
    bool has_ended;
};

static void ended(void *context, int result) {
    struct fuzz_request *request = context;
    free(request->buffer);
    *request = (struct fuzz_request){NULL, result, true};
}

static int await(struct fuzz_request *request, int queued_result) {
    if (queued_result < 0)
        ended(request, queued_result);
    harness_await(&request->has_ended);
    request->has_ended = false;
    return request->result;
}

static bool work(struct penstock *disk, size_t long_bytes) {
    const size_t sizes[] = {512, long_bytes};
    struct fuzz_request first = {0}, second = {0};
    int failures = 0;
    for (size_t i = 0; i < array_length(sizes); i++) {
        first.buffer = memset(malloc(sizes[i]), 1, sizes[i]);
        second.buffer = calloc(1, sizes[i]);
        int wrote = penstock_queue_write(disk, first.buffer, sizes[i], 0, 0, ended, &first);
        int read = penstock_queue_read(disk, second.buffer, sizes[i], 64 * KIB, ended, &second);
        failures += (await(&first, wrote) < 0) + (await(&second, read) < 0);
    }
    failures += await(&first, penstock_queue_zero(disk, 4 * KIB, 0, 0, ended, &first)) < 0;
    failures += await(&first, penstock_queue_flush(disk, ended, &first)) < 0;
    return !failures;
}

static void run_client(const char *url, struct input input) {
    struct fuzz_request request = {0};
    for (edit_count = 0; edit_count < EDITS_MAX && input.length_bytes; edit_count++)
        input_take(&input, &edits[edit_count], sizeof edits[0]);
    write_count = 0;
    bool is_nvme = strncmp(url, "nvme", 4) == 0;
    write_span = is_nvme ? 128 : 64;
    harness_open(strncmp(url, "nfs", 3) == 0);
    harness.tamper = tamper;
    struct penstock *disk = client_create_embedded(harness.loop, iwarp_provider(false));
    penstock_set_option(disk, "timeout", "3");
    bool worked = await(&request, penstock_queue_open(disk, &url, 1, ended, &request)) == 0 &&
                  work(disk, is_nvme ? 20 * KIB : 12 * KIB); /* more than fits in a capsule */
    if (!worked && !edit_count)
        fprintf(stderr, "%s\n", penstock_error(disk));
    require(worked || edit_count);
    client_start_destroy(disk, ended, &request);
    await(&request, 0);
    harness_close();
}

#define CHAP_URL(scheme, port)                                          \
    scheme "://host%the-host-secret@127.0.0.1:" port "/" HARNESS_TARGET \
           "/0?initiator_name=" HARNESS_GUARDED_HOST                    \
           "&target_user=store&target_secret=the-store-secret"

void fuzz_iscsi(struct input input) {
    static const char *const urls[] = {
        "iscsi://127.0.0.1:1/" HARNESS_TARGET "/0",
        "iscsi://127.0.0.1:1/" HARNESS_TARGET "/1?header_digest=on&data_digest=on",
        CHAP_URL("iscsi", "1"),
    };
    const char *url = urls[input_byte(&input) % array_length(urls)];
    run_client(url, input);
}

void fuzz_iser(struct input input) {
    const char *url =
        input_byte(&input) % 2 ? CHAP_URL("iser", "2") : "iser://127.0.0.1:2/" HARNESS_TARGET "/0";
    run_client(url, input);
}

void fuzz_srp(struct input input) {
    input_byte(&input);
    run_client("srp://127.0.0.1:3/0000000000000001/0", input);
}

void fuzz_nvme_tcp(struct input input) {
    static const char *const urls[] = {
        HARNESS_NVME_TCP_URL,
        HARNESS_NVME_TCP_URL "?header_digest=on&data_digest=on",
        HARNESS_NVME_TCP_URL HARNESS_DHCHAP_OPTIONS,
    };
    const char *url = urls[input_byte(&input) % array_length(urls)];
    run_client(url, input);
}

void fuzz_nvme_rdma(struct input input) {
    const char *url = input_byte(&input) % 2 ? HARNESS_NVME_RDMA_URL HARNESS_DHCHAP_OPTIONS
                                             : HARNESS_NVME_RDMA_URL;
    run_client(url, input);
}

void fuzz_rpc(struct input input) {
    char url[200];
    uint8_t choice = input_byte(&input);
    (void)snprintf(url, sizeof url, "nfs://127.0.0.1:%d%s/export/file?proto=%s&version=%s",
                   choice & 1 ? PORT_NFS_RDMA : PORT_NFS, harness_directory(),
                   choice & 1 ? "rdma" : "tcp", choice & 2 ? "4.1" : "3");
    run_client(url, input);
}
