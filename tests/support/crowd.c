#include "support/crowd.h"

#include "penstock.h"

#include <err.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define CONTENT_BYTES (8 * MIB)

struct request {
    struct member *member;
    uint64_t offset_bytes;
    const uint8_t *content;
    uint8_t *buffer;
};

struct member {
    struct crowd *crowd;
    struct penstock *disk;
    struct request *requests;
    unsigned unfinished, rounds;
};

struct crowd {
    size_t count, request_bytes;
    unsigned depth, rounds, seed;
    size_t behind_count, working_count;
    uint64_t content[CONTENT_BYTES / sizeof(uint64_t)];
    struct member members[];
};

static void fail_at_notice(void *context, const char *text) {
    errx(1, "a connection had trouble: %s", text);
}

static bool open_member(struct member *member, const char *url, const char *rdma) {
    member->disk = penstock_create();
    if (!member->disk || penstock_set_option(member->disk, "timeout", "600") != 0 ||
        penstock_set_option(member->disk, "keep_alive", "600") != 0 ||
        penstock_set_option(member->disk, "rdma", rdma) != 0)
        errx(1, "cannot make a handle");
    if (penstock_open(member->disk, url) != 0) {
        warnx("%s", penstock_error(member->disk));
        penstock_destroy(member->disk);
        return false;
    }
    penstock_on_notice(member->disk, fail_at_notice, NULL);
    return true;
}

struct crowd *crowd_open(const char *url, const char *rdma, size_t count) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    struct crowd *crowd = calloc(1, sizeof *crowd + count * sizeof crowd->members[0]);
    for (size_t i = 0; i < array_length(crowd->content); i++)
        crowd->content[i] = i * UINT64_C(0x9e3779b97f4a7c15) + (uint64_t)getpid();
    for (; crowd->count < count; crowd->count++) {
        crowd->members[crowd->count].crowd = crowd;
        if (!open_member(&crowd->members[crowd->count], url, rdma))
            break;
    }
    return crowd;
}

size_t crowd_count(const struct crowd *crowd) {
    return crowd->count;
}

void crowd_close(struct crowd *crowd) {
    for (size_t i = 0; i < crowd->count; i++)
        penstock_destroy(crowd->members[i].disk);
    free(crowd);
}

static void check(const struct member *member, int result) {
    if (result != 0)
        errx(1, "a request failed: %s", penstock_error(member->disk));
}

static void start_round(struct member *member);

static void was_read(void *context, int result) {
    struct request *request = context;
    struct member *member = request->member;
    struct crowd *crowd = member->crowd;
    check(member, result);
    if (memcmp(request->buffer, request->content, crowd->request_bytes) != 0)
        errx(1, "a read returned other bytes than were written");
    if (--member->unfinished)
        return;
    crowd->behind_count -= ++member->rounds == crowd->rounds;
    if (crowd->behind_count)
        start_round(member);
    else
        crowd->working_count--;
}

static void was_written(void *context, int result) {
    struct request *request = context;
    struct member *member = request->member;
    check(member, result);
    check(member, penstock_queue_read(member->disk, request->buffer, member->crowd->request_bytes,
                                      request->offset_bytes, was_read, request));
}

/* Requests that share a place all write the same there. */
static void choose_place(struct request *request, size_t number) {
    struct crowd *crowd = request->member->crowd;
    size_t place_count = penstock_size(request->member->disk) / crowd->request_bytes;
    size_t part = place_count < crowd->count * crowd->depth ? number % place_count
                                                            : (size_t)rand_r(&crowd->seed);
    request->offset_bytes = number % place_count * crowd->request_bytes;
    request->content = (const uint8_t *)crowd->content +
                       part % (CONTENT_BYTES / crowd->request_bytes) * crowd->request_bytes;
}

/* The writes are durable, or an NFS client would keep a copy of each. */
static void start_round(struct member *member) {
    struct crowd *crowd = member->crowd;
    member->unfinished = crowd->depth;
    for (unsigned i = 0; i < crowd->depth; i++) {
        struct request *request = &member->requests[i];
        choose_place(request, (size_t)(member - crowd->members) * crowd->depth + i);
        check(member,
              penstock_queue_write(member->disk, request->content, crowd->request_bytes,
                                   request->offset_bytes, PENSTOCK_DURABLE, was_written, request));
    }
}

static void start_member(struct member *member) {
    const struct crowd *crowd = member->crowd;
    member->rounds = 0;
    member->requests = calloc(crowd->depth, sizeof *member->requests);
    for (unsigned i = 0; i < crowd->depth; i++)
        member->requests[i] = (struct request){member, .buffer = malloc(crowd->request_bytes)};
    start_round(member);
    penstock_poll(member->disk, 0);
}

static void run_until_done(struct crowd *crowd) {
    struct pollfd *handles = calloc(crowd->count + 1, sizeof *handles);
    for (size_t i = 0; i < crowd->count; i++)
        handles[i] = (struct pollfd){penstock_descriptor(crowd->members[i].disk), POLLIN};
    while (crowd->working_count) {
        poll(handles, crowd->count, -1);
        for (size_t i = 0; i < crowd->count; i++)
            if (handles[i].revents)
                penstock_poll(crowd->members[i].disk, 0);
    }
    free(handles);
}

unsigned crowd_work(struct crowd *crowd, size_t request_bytes, unsigned depth, unsigned rounds) {
    crowd->request_bytes = request_bytes;
    crowd->depth = depth;
    crowd->rounds = rounds;
    crowd->behind_count = crowd->working_count = crowd->count;
    for (size_t i = 0; i < crowd->count; i++)
        start_member(&crowd->members[i]);
    run_until_done(crowd);
    unsigned most_rounds = 0;
    for (struct member *member = crowd->members; member < crowd->members + crowd->count; member++) {
        most_rounds = max32(most_rounds, member->rounds);
        for (unsigned i = 0; i < depth; i++)
            free(member->requests[i].buffer);
        free(member->requests);
    }
    return most_rounds;
}
