/* A non-blocking byte stream that reads many messages per system call and writes many per call.
 *
 * Input arrives in a buffer that all streams of a thread share, so an idle stream holds almost no
 * memory. The owner consumes what it can; at most STREAM_KEPT_BYTES_MAX (a partial header) is kept
 * for next time. A payload that has not all arrived goes to its final place by stream_place.
 *
 * Output is copied or sent with zero copy, and is written once per turn of the loop.
 */
#pragma once

#include "base/event/loop.h"

#define STREAM_KEPT_BYTES_MAX (2 * KIB)

/* A stream that can write nothing for this long is closed with ETIMEDOUT. */
#define STREAM_STALL_NS (20 * SECOND_NS)

struct stream;

struct stream_handler {
    /* Returns how many bytes it consumed. Called again while it makes progress and some remain.
     * The bytes are valid only during the call. */
    size_t (*received)(void *owner, const uint8_t *bytes, size_t length_bytes);
    void (*placed)(void *owner);
    /* Once, after every marker has fired, and never from inside another call. `code` is an errno
     * value, or 0 for the peer's end of stream. The owner then calls stream_destroy. */
    void (*closed)(void *owner, int code);
};

/* Fires when everything queued before it has been written, or never will be. */
struct stream_marker {
    void (*reached)(struct stream_marker *marker, bool written);
    uint64_t position_bytes;
    struct list_node node;
};

/* Owns `fd`, a non-blocking socket that is connected or connecting, and closes it on failure. */
struct stream *stream_create(struct loop *loop, int fd, const struct stream_handler *handler,
                             void *owner);

/* Call it from `closed`, or from outside this stream's callbacks. No callback or marker fires
 * afterwards. */
void stream_destroy(struct stream *stream);

/* Stops input and drops unwritten output. Neither zero-copy bytes nor the destination of a
 * placement are touched again. */
void stream_close(struct stream *stream, int code);

/* The same, after one try to write what is queued, which does not wait. */
void stream_write_and_close(struct stream *stream, int code);

/* From now on, input that is still unread when the peer closes its end is dropped. */
void stream_drop_input_at_close(struct stream *stream);

/* Stops input, writes what is queued, and then closes with code 0. */
void stream_finish(struct stream *stream);

/* From `received` or `placed`: the next `length_bytes` (not 0) after those consumed go to
 * `destination`, or nowhere if that is NULL. Then `placed` is called. */
void stream_place(struct stream *stream, void *destination, size_t length_bytes);

/* The rest of the placement in progress goes nowhere, so its destination is free at once. */
void stream_abandon_placement(struct stream *stream);

/* Holds back all unconsumed input, and reads no more. A placement may be set while paused. Input
 * resumes later in the turn, never from inside stream_resume. */
void stream_pause(struct stream *stream);
void stream_resume(struct stream *stream);

/* Room for bytes to send, at most STREAM_APPEND_BYTES_MAX, valid until the next call on the stream.
 * Never NULL: without memory the stream closes and the room is thrown away. Input pauses while much
 * appended output is unwritten, so a peer that does not read cannot make it grow. */
#define STREAM_APPEND_BYTES_MAX (2 * KIB)
uint8_t *stream_append(struct stream *stream, size_t length_bytes);

void stream_copy(struct stream *stream, const void *bytes, size_t length_bytes); /* any length */

/* Sends without copying. The bytes must stay until a later marker fires. */
void stream_send_zero_copy(struct stream *stream, const void *bytes, size_t length_bytes);

/* Call it straight after queuing something. What follows then starts a new TCP segment, at the cost
 * of one more system call. */
void stream_end_segment(struct stream *stream);

/* From now on, whatever is queued while nothing is unwritten starts a new TCP segment. */
void stream_keep_writes_apart(struct stream *stream);

void stream_mark(struct stream *stream, struct stream_marker *marker);
size_t stream_unwritten_bytes(const struct stream *stream);

/* For how long the peer has taken none of the waiting output, or sent none of a placement. */
uint64_t stream_silence_ns(const struct stream *stream);
