/* One command of an NVMe host, and the forms of those that it sends for its own purposes. */
#pragma once

#include "base/list.h"
#include "base/vector.h"
#include "nvme/wire.h"

struct nvme_request {
    uint8_t entry[NVME_ENTRY_BYTES]; /* the queue fills in the flags, the id and the descriptor */
    struct vector_cursor data;
    uint32_t data_bytes;

    /* One of these is called, once. The buffers are then out of the target's reach, and the request
     * may be submitted again. The second may be NULL, and means that the connection is ending. */
    void (*answered)(struct nvme_request *request);
    void (*unanswered)(struct nvme_request *request, bool was_sent);

    /* The answer. */
    uint16_t status; /* with NVME_DO_NOT_RETRY and the retry delay */
    bool is_short;   /* less data moved than `data_bytes`; only TCP can tell */
    uint64_t result;

    struct iovec own_vector;
    struct list_node node; /* the queue's */
};

static inline enum nvme_status nvme_request_status(const struct nvme_request *request) {
    return request->status & NVME_STATUS_MASK;
}

/* Starts a command whose other fields are zero. */
static inline void nvme_request_prepare(struct nvme_request *request, uint8_t opcode, void *data,
                                        uint32_t data_bytes) {
    memset(request->entry, 0, sizeof request->entry);
    request->entry[NVME_OPCODE] = opcode;
    request->own_vector = (struct iovec){data, data_bytes};
    request->data = (struct vector_cursor){&request->own_vector, 0};
    request->data_bytes = data_bytes;
}

static inline void nvme_request_fabrics(struct nvme_request *request, enum nvme_fabrics_type type,
                                        void *data, uint32_t data_bytes) {
    nvme_request_prepare(request, NVME_FABRICS, data, data_bytes);
    request->entry[NVME_FABRICS_TYPE] = (uint8_t)type;
}

/* These two zero the buffer, so that whatever a short answer lacks reads as 0. */
static inline void nvme_request_identify(struct nvme_request *request, enum nvme_identify_kind kind,
                                         uint32_t nsid, uint8_t *data) {
    nvme_request_prepare(request, NVME_IDENTIFY, memset(data, 0, NVME_IDENTIFY_BYTES),
                         NVME_IDENTIFY_BYTES);
    put_le32(request->entry + NVME_NSID, nsid);
    request->entry[NVME_DWORD_10] = (uint8_t)kind;
}

static inline void nvme_request_log(struct nvme_request *request, enum nvme_log log,
                                    uint64_t offset_bytes, uint8_t *data, uint32_t data_bytes) {
    nvme_request_prepare(request, NVME_GET_LOG_PAGE, memset(data, 0, data_bytes), data_bytes);
    request->entry[NVME_LOG_ID] = (uint8_t)log;
    put_le32(request->entry + NVME_LOG_DWORDS, data_bytes / 4 - 1);
    put_le64(request->entry + NVME_LOG_OFFSET, offset_bytes);
}
