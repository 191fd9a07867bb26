/* A piece is a part of a request that one command at a time carries out. Its command is made anew
 * for each attempt, because the next path or the disk's last answer may call for another. */
#pragma once

#include "base/vector.h"
#include "client/scsi/probe.h"

enum piece_method {
    METHOD_READ,
    METHOD_WRITE,
    METHOD_FLUSH,
    METHOD_UNMAP,
    METHOD_SAME_UNMAP, /* WRITE SAME of zeros, with the UNMAP bit */
    METHOD_SAME,
    METHOD_WRITE_ZEROS,
    METHOD_EXTENT,
    METHOD_RAW,
    METHOD_TEST_READY,
};

/* What a disk can do, less what it has turned out to refuse. */
struct piece_planner {
    const struct disk_description *description;
    bool refuses_same_unmap, refuses_same;
    uint8_t *zeros; /* PIECE_ZEROS_BYTES */
};
#define PIECE_ZEROS_BYTES MIB

struct piece {
    struct list_node node;
    struct scsi_disk *disk;
    struct client_request *request;
    uint64_t offset_bytes, length_bytes; /* what is left to do */
    struct vector_cursor cursor;         /* at the offset */

    enum piece_method method;
    uint32_t covered_bytes; /* by the command */
    uint64_t sent_ns;
    uint64_t troubled_ns;          /* when it began a wait that went wrong, or 0 */
    unsigned attempts, attentions; /* answered as busy, and with a unit attention */
    bool is_aborted;
    bool flushes_first; /* its command is the connection's first flush, and its own is to follow */

    struct iovec own_vector;
    uint8_t parameters[24];
    struct initiator_command command;
};

/* Takes the next piece off a request. True if it was the last. */
bool piece_cut(struct piece *piece, struct client_request *request,
               const struct piece_planner *planner);

void piece_make_command(struct piece *piece, const struct piece_planner *planner);
bool piece_changes_disk(const struct piece *piece);

/* Whether its command changes the disk, and need not be durable when it is answered. */
bool piece_may_be_cached(const struct piece *piece);

/* Replaces its command, for this attempt, by a flush. */
void piece_flush_first(struct piece *piece);

/* Whether its answer may mean that the LUN is no longer the disk that it was. */
bool piece_casts_doubt(const struct piece *piece);

/* After a good status: takes the answer and moves on. False if the data fell short. */
bool piece_take_answer(struct piece *piece, const struct piece_planner *planner);

enum piece_fallback { FALLBACK_NONE, FALLBACK_RETRY, FALLBACK_DONE };

/* After the disk refused the command as unknown or illegal. */
enum piece_fallback piece_fall_back(struct piece *piece, struct piece_planner *planner,
                                    bool lacks_opcode);

/* Whether a request whose pieces are all done is durable only after a flush. */
bool piece_needs_flush(const struct client_request *request, const struct piece_planner *planner);
enum { STAGE_FINAL_FLUSH = 1 };
