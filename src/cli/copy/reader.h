/* Reads one end in order, through a fixed ring of buffers. Holes are never read. */
#pragma once

#include "base/bytes.h"
#include "cli/copy/job.h"

#include <string.h>

enum { READER_CHUNKS = 12 };
#define CHUNK_BYTES_MAX MIB

/* It starts on a granule, and only the last is not whole granules long. */
struct chunk {
    struct copy_requests requests; /* it is not used again until these are over */
    uint8_t *buffer;
    uint64_t offset_bytes, length_bytes;
    bool is_hole;
};

struct copy_reader {
    struct copy_end *end;
    uint64_t planned_bytes, end_bytes;
    uint64_t begun_count, taken_count; /* each counts round the ring */
    uint8_t *buffers;
    struct chunk chunks[READER_CHUNKS];
};

/* Free a reader only when its end has no request left, or is closed. It may be all zeros. */
bool reader_init(struct copy_reader *reader, struct copy_end *end);
void reader_free(struct copy_reader *reader);

/* Starts, or starts again. A stream is read to its end, whatever `end_bytes` is. */
void reader_seek(struct copy_reader *reader, uint64_t offset_bytes, uint64_t end_bytes);

/* NULL at the end, and once the job has failed. The chunk is good until the next call. */
struct chunk *reader_next(struct copy_reader *reader);

/* Reads both to their first difference, or to the end of the shorter if that is the only one. True
 * if they differ, which is of no meaning if the job has failed. */
bool readers_differ(struct copy_reader *a, struct copy_reader *b, uint64_t *offset_bytes);
