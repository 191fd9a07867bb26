#include "base/net/stream.h"

#include "base/net/outbox.h"
#include "base/net/stream_share.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define INBOX_BYTES (LOOP_SCRATCH_BYTES - STREAM_KEPT_BYTES_MAX)
#define READ_BYTES_PER_TURN MIB /* so that one stream cannot starve the others */
#define COPY_BYTES_MAX 256      /* cheaper to copy than to give a vector of its own */
#define PREFETCH_BYTES KIB
#define KEPT_COPY_BYTES_MAX (512 * KIB) /* an empty outbox frees a buffer larger than this */

/* A large payload is usually followed by another, so the read that ends it takes little more than
 * the next header, and the next payload can go straight to its place too. */
#define LARGE_PAYLOAD_BYTES (32 * KIB)
#define HEADER_READ_BYTES 256

enum stream_state { STREAM_OPEN, STREAM_FINISHING, STREAM_CLOSED };

struct stream {
    struct loop *loop;
    const struct stream_handler *handler;
    void *owner;
    enum stream_state state;
    int close_code;
    struct watch watch;
    size_t socket_share_bytes;

    uint8_t *destination;
    size_t unplaced_bytes;
    unsigned header_reads; /* how many more reads should be short */
    size_t kept_bytes;
    bool paused, drops_input_at_close;
    uint8_t *held; /* what had been read when input paused */
    size_t held_bytes;
    struct deferred resume;

    struct outbox outbox;
    struct list markers;
    struct deferred flush;
    struct timer stall;
    bool blocked; /* the socket is full */
    uint64_t last_written_ns, last_placed_ns;
    bool keeps_writes_apart;

    uint8_t kept[STREAM_KEPT_BYTES_MAX];
};

void stream_close(struct stream *stream, int code) {
    if (stream->state == STREAM_CLOSED)
        return;
    stream->state = STREAM_CLOSED;
    stream->close_code = code;
    stream->unplaced_bytes = 0;
    loop_unwatch(stream->loop, &stream->watch);
    timer_cancel(stream->loop, &stream->stall);
    loop_defer(stream->loop, &stream->flush);
}

static bool takes_input(const struct stream *stream) {
    return stream->state == STREAM_OPEN && !stream->paused;
}

static bool may_read(const struct stream *stream) {
    size_t backlog_bytes = stream->outbox.end_copy_byte - stream->outbox.first_copy_byte;
    return takes_input(stream) && backlog_bytes < stream_share_copies_bytes();
}

static void update_watch(struct stream *stream) {
    bool reads = may_read(stream);
    uint32_t events = (reads ? EPOLLIN : 0) | (stream->blocked ? EPOLLOUT : 0) |
                      (stream->drops_input_at_close ? EPOLLRDHUP : 0);
    if (stream->state != STREAM_CLOSED && !loop_watch(stream->loop, &stream->watch, events))
        stream_close(stream, errno);
}

/* ---- Output ---- */

size_t stream_unwritten_bytes(const struct stream *stream) {
    return (size_t)(stream->outbox.queued_bytes - stream->outbox.written_bytes);
}

static void write_output(struct stream *stream) {
    stream_share_fit_socket(stream->watch.fd, &stream->socket_share_bytes);
    while (!stream->blocked && stream_unwritten_bytes(stream)) {
        struct iovec vectors[IOV_MAX];
        size_t offered_bytes;
        bool ends_record;
        struct msghdr message = {.msg_iov = vectors,
                                 .msg_iovlen = outbox_describe(&stream->outbox, vectors, IOV_MAX,
                                                               &offered_bytes, &ends_record)};
        ends_record |=
            stream->keeps_writes_apart && offered_bytes == stream_unwritten_bytes(stream);
        ssize_t written = sendmsg(stream->watch.fd, &message,
                                  MSG_NOSIGNAL | MSG_DONTWAIT | (ends_record ? MSG_EOR : 0));
        if (written < 0 && errno != EAGAIN && errno != EINTR) {
            stream_close(stream, errno);
            return;
        }
        if (written > 0) {
            outbox_consume(&stream->outbox, (size_t)written);
            timer_cancel(stream->loop, &stream->stall);
        }
        stream->blocked = written < (ssize_t)offered_bytes;
    }
    if (!stream_unwritten_bytes(stream) &&
        stream->outbox.copy_capacity_bytes >
            min_size(stream_share_copies_bytes(), KEPT_COPY_BYTES_MAX))
        outbox_free(&stream->outbox);
    if (stream->blocked && !stream->stall.running) {
        stream->last_written_ns = loop_now_ns(stream->loop);
        timer_start(stream->loop, &stream->stall, STREAM_STALL_NS);
    }
}

static void fire_markers(struct stream *stream) {
    for (struct list_node *node; (node = list_first(&stream->markers));) {
        struct stream_marker *marker = container_of(node, struct stream_marker, node);
        bool written = marker->position_bytes <= stream->outbox.written_bytes;
        if (!written && stream->state != STREAM_CLOSED)
            return;
        list_remove(node);
        marker->reached(marker, written);
    }
}

static void flush(struct deferred *deferred) {
    struct stream *stream = container_of(deferred, struct stream, flush);
    if (stream->state == STREAM_CLOSED) {
        fire_markers(stream);
        deferred_cancel(&stream->flush);
        stream->handler->closed(stream->owner, stream->close_code);
        return;
    }
    write_output(stream);
    fire_markers(stream);
    if (stream->state == STREAM_FINISHING && !stream_unwritten_bytes(stream))
        stream_close(stream, 0);
    update_watch(stream);
}

uint8_t *stream_append(struct stream *stream, size_t length_bytes) {
    static _Thread_local uint8_t thrown_away[STREAM_APPEND_BYTES_MAX];
    if (stream->state == STREAM_CLOSED || !length_bytes)
        return thrown_away;
    uint8_t *room = outbox_append(&stream->outbox, length_bytes);
    if (!room) {
        stream_close(stream, ENOMEM);
        return thrown_away;
    }
    loop_defer(stream->loop, &stream->flush);
    return room;
}

void stream_copy(struct stream *stream, const void *bytes, size_t length_bytes) {
    if (stream->state == STREAM_CLOSED || !length_bytes)
        return;
    uint8_t *room = outbox_append(&stream->outbox, length_bytes);
    if (room)
        memcpy(room, bytes, length_bytes);
    else
        stream_close(stream, ENOMEM);
    loop_defer(stream->loop, &stream->flush);
}

/* The kernel copies the runs one after another, and would wait for memory at the start of each.
 * Once it is under way, the processor's own prefetching keeps ahead of it. */
static void prefetch_start(const uint8_t *bytes, size_t length_bytes) {
    for (size_t at = 0; at < min_size(length_bytes, PREFETCH_BYTES); at += CACHE_LINE_BYTES)
        __builtin_prefetch(bytes + at, 0, 2);
}

void stream_send_zero_copy(struct stream *stream, const void *bytes, size_t length_bytes) {
    if (length_bytes <= COPY_BYTES_MAX || stream->state == STREAM_CLOSED) {
        stream_copy(stream, bytes, length_bytes);
        return;
    }
    prefetch_start(bytes, length_bytes);
    if (!outbox_add_zero_copy(&stream->outbox, bytes, length_bytes))
        stream_close(stream, ENOMEM);
    loop_defer(stream->loop, &stream->flush);
}

void stream_end_segment(struct stream *stream) {
    outbox_end_record(&stream->outbox);
}

void stream_keep_writes_apart(struct stream *stream) {
    stream->keeps_writes_apart = true;
}

void stream_mark(struct stream *stream, struct stream_marker *marker) {
    /* What a closed stream was given is dropped, so its marker must not count as written. */
    marker->position_bytes =
        stream->state == STREAM_CLOSED ? UINT64_MAX : stream->outbox.queued_bytes;
    list_append(&stream->markers, &marker->node);
    loop_defer(stream->loop, &stream->flush);
}

void stream_write_and_close(struct stream *stream, int code) {
    if (stream->state != STREAM_CLOSED)
        write_output(stream);
    stream_close(stream, code);
}

void stream_finish(struct stream *stream) {
    if (stream->state != STREAM_OPEN)
        return;
    stream->state = STREAM_FINISHING;
    loop_defer(stream->loop, &stream->flush);
}

static void stalled(struct timer *timer) {
    stream_close(container_of(timer, struct stream, stall), ETIMEDOUT);
}

/* ---- Input ---- */

void stream_place(struct stream *stream, void *destination, size_t length_bytes) {
    stream->destination = destination;
    stream->unplaced_bytes = length_bytes;
    stream->last_placed_ns = loop_now_ns(stream->loop);
    if (length_bytes >= LARGE_PAYLOAD_BYTES && destination)
        stream->header_reads = 2;
}

void stream_abandon_placement(struct stream *stream) {
    stream->destination = NULL;
}

static void note_placed(struct stream *stream, size_t length_bytes) {
    if (stream->destination)
        stream->destination += length_bytes;
    stream->unplaced_bytes -= length_bytes;
    if (stream->unplaced_bytes)
        stream->last_placed_ns = loop_now_ns(stream->loop);
    else
        stream->handler->placed(stream->owner);
}

static void hold(struct stream *stream, const uint8_t *bytes, size_t length_bytes) {
    stream->held = malloc(length_bytes);
    if (!stream->held) {
        stream_close(stream, ENOMEM);
        return;
    }
    memcpy(stream->held, bytes, length_bytes);
    stream->held_bytes = length_bytes;
}

static void deliver(struct stream *stream, const uint8_t *bytes, size_t length_bytes) {
    stream->kept_bytes = 0;
    while (length_bytes && takes_input(stream)) {
        size_t used_bytes = min_size(stream->unplaced_bytes, length_bytes);
        if (used_bytes) {
            if (stream->destination)
                memcpy(stream->destination, bytes, used_bytes);
            note_placed(stream, used_bytes);
        } else {
            used_bytes = stream->handler->received(stream->owner, bytes, length_bytes);
            if (!used_bytes && !stream->unplaced_bytes)
                break;
        }
        bytes += used_bytes;
        length_bytes -= used_bytes;
    }
    if (stream->state != STREAM_OPEN || !length_bytes)
        return;
    if (stream->paused) {
        hold(stream, bytes, length_bytes);
    } else if (length_bytes > sizeof stream->kept) {
        stream_close(stream, EMSGSIZE);
    } else {
        memcpy(stream->kept, bytes, length_bytes);
        stream->kept_bytes = length_bytes;
    }
}

void stream_drop_input_at_close(struct stream *stream) {
    stream->drops_input_at_close = true;
    update_watch(stream);
}

void stream_pause(struct stream *stream) {
    stream->paused = true;
    deferred_cancel(&stream->resume);
    loop_defer(stream->loop, &stream->flush);
}

void stream_resume(struct stream *stream) {
    if (stream->paused)
        loop_defer(stream->loop, &stream->resume);
}

static void resume(struct deferred *deferred) {
    struct stream *stream = container_of(deferred, struct stream, resume);
    uint8_t *held = stream->held;
    stream->held = NULL;
    stream->paused = false;
    if (held)
        deliver(stream, held, stream->held_bytes);
    free(held);
    update_watch(stream);
}

/* Returns the bytes read, or 0 if the socket has no more for now. */
static size_t read_input(struct stream *stream) {
    uint8_t *inbox = loop_scratch(stream->loop) + STREAM_KEPT_BYTES_MAX;
    size_t direct_bytes = stream->destination ? stream->unplaced_bytes : 0;
    /* A stream that pauses holds the rest of what it has read. */
    size_t inbox_bytes = stream->header_reads ? HEADER_READ_BYTES
                                              : min_size(INBOX_BYTES, stream_share_copies_bytes());
    struct iovec vectors[] = {{stream->destination, direct_bytes}, {inbox, inbox_bytes}};
    struct msghdr message = {.msg_iov = vectors, .msg_iovlen = array_length(vectors)};
    ssize_t result = direct_bytes ? recvmsg(stream->watch.fd, &message, MSG_DONTWAIT)
                                  : recv(stream->watch.fd, inbox, inbox_bytes, MSG_DONTWAIT);
    if (result <= 0) {
        if (result == 0 || (errno != EAGAIN && errno != EINTR))
            stream_close(stream, result ? errno : 0);
        return 0;
    }
    size_t read_bytes = (size_t)result, placed_bytes = min_size(read_bytes, direct_bytes);
    if (stream->header_reads && read_bytes > placed_bytes)
        stream->header_reads--;
    if (placed_bytes)
        note_placed(stream, placed_bytes);
    uint8_t *start = memcpy(inbox - stream->kept_bytes, stream->kept, stream->kept_bytes);
    deliver(stream, start, stream->kept_bytes + read_bytes - placed_bytes);
    return read_bytes == direct_bytes + inbox_bytes ? read_bytes : 0;
}

static void ready(struct watch *watch, uint32_t events) {
    struct stream *stream = container_of(watch, struct stream, watch);
    if (events & EPOLLRDHUP) {
        stream_close(stream, 0);
        return;
    }
    if (events & (EPOLLOUT | EPOLLERR | EPOLLHUP)) {
        stream->blocked = false;
        loop_defer(stream->loop, &stream->flush);
    }
    if (!(events & (EPOLLIN | EPOLLERR | EPOLLHUP)))
        return;
    /* A dead socket stays ready, and a paused stream would not read to find that out. */
    if (stream->paused && events & (EPOLLERR | EPOLLHUP))
        stream_close(stream, ECONNRESET);
    stream_share_fit_socket(stream->watch.fd, &stream->socket_share_bytes);
    for (size_t total_bytes = 0; takes_input(stream) && total_bytes < READ_BYTES_PER_TURN;) {
        size_t read_bytes = read_input(stream);
        if (!read_bytes || !may_read(stream))
            return;
        total_bytes += read_bytes;
    }
}

/* ---- Lifetime ---- */

uint64_t stream_silence_ns(const struct stream *stream) {
    uint64_t now_ns = loop_now_ns(stream->loop);
    return max64(stream->stall.running ? now_ns - stream->last_written_ns : 0,
                 stream->unplaced_bytes && !stream->paused ? now_ns - stream->last_placed_ns : 0);
}

struct stream *stream_create(struct loop *loop, int fd, const struct stream_handler *handler,
                             void *owner) {
    struct stream *stream = malloc(sizeof *stream);
    if (stream) {
        *stream = (struct stream){
            .loop = loop,
            .handler = handler,
            .owner = owner,
            .watch = {.ready = ready, .fd = fd},
            .resume.run = resume,
            .flush.run = flush,
            .stall.expired = stalled,
        };
        list_init(&stream->markers);
        if (loop_watch(loop, &stream->watch, EPOLLIN)) {
            stream_share_join();
            return stream;
        }
    }
    free(stream);
    close(fd);
    return NULL;
}

void stream_destroy(struct stream *stream) {
    if (!stream)
        return;
    loop_unwatch(stream->loop, &stream->watch);
    timer_cancel(stream->loop, &stream->stall);
    deferred_cancel(&stream->flush);
    deferred_cancel(&stream->resume);
    while (list_pop(&stream->markers))
        continue;
    close(stream->watch.fd);
    stream_share_leave();
    outbox_free(&stream->outbox);
    free(stream->held);
    free(stream);
}
