/* iSCSI (RFC 7143 section 11) and iSER (RFC 7145) on the wire, for both ends. A field is a byte
 * offset into a PDU's Basic Header Segment, and numbers are big-endian. */
#pragma once

#include "base/bytes.h"
#include "base/common.h"

enum { ISCSI_PORT = 3260, ISCSI_HEADER_BYTES = 48 };
#define ISCSI_NO_TAG UINT32_MAX

/* RFC 7143 section 11.2.1.2. */
enum iscsi_opcode {
    ISCSI_NOP_OUT = 0x00,
    ISCSI_COMMAND = 0x01,
    ISCSI_MANAGEMENT = 0x02,
    ISCSI_LOGIN = 0x03,
    ISCSI_TEXT = 0x04,
    ISCSI_DATA_OUT = 0x05,
    ISCSI_LOGOUT = 0x06,
    ISCSI_SNACK = 0x10,
    ISCSI_NOP_IN = 0x20,
    ISCSI_RESPONSE = 0x21,
    ISCSI_MANAGEMENT_RESPONSE = 0x22,
    ISCSI_LOGIN_RESPONSE = 0x23,
    ISCSI_TEXT_RESPONSE = 0x24,
    ISCSI_DATA_IN = 0x25,
    ISCSI_LOGOUT_RESPONSE = 0x26,
    ISCSI_R2T = 0x31,
    ISCSI_ASYNC_MESSAGE = 0x32,
    ISCSI_REJECT = 0x3f,
};

enum iscsi_field {
    ISCSI_OPCODE = 0,
    ISCSI_FLAGS = 1,
    ISCSI_RESULT = 2, /* the Response of a response PDU, or the Reason of a Reject */
    ISCSI_STATUS = 3,
    ISCSI_TOTAL_AHS_LENGTH = 4, /* of the Additional Header Segments, in words of 4 bytes */
    ISCSI_DATA_LENGTH = 5,      /* DataSegmentLength, 3 bytes */
    ISCSI_LUN = 8,
    ISCSI_TASK_TAG = 16,     /* Initiator Task Tag */
    ISCSI_TRANSFER_TAG = 20, /* Target Transfer Tag */

    /* From the initiator. */
    ISCSI_EXPECTED_LENGTH = 20, /* Expected Data Transfer Length */
    ISCSI_REFERENCED_TAG = 20,  /* Referenced Task Tag */
    ISCSI_CID = 20,
    ISCSI_CMD_SN = 24,
    ISCSI_EXP_STAT_SN = 28,
    ISCSI_CDB = 32,
    ISCSI_REF_CMD_SN = 32,

    /* From the target. */
    ISCSI_STAT_SN = 24,
    ISCSI_EXP_CMD_SN = 28,
    ISCSI_MAX_CMD_SN = 32,
    ISCSI_ASYNC_EVENT = 36,
    ISCSI_RESIDUAL = 44,
    ISCSI_DESIRED_LENGTH = 44, /* Desired Data Transfer Length, in an R2T */

    /* Data and R2T. */
    ISCSI_DATA_SN = 36, /* also R2TSN and ExpDataSN */
    ISCSI_BUFFER_OFFSET = 40,

    /* Login. */
    ISCSI_VERSION_MIN = 3,
    ISCSI_ISID = 8,
    ISCSI_TSIH = 14,
    ISCSI_LOGIN_STATUS = 36,
};

enum {
    ISCSI_IMMEDIATE = 0x40, /* in the opcode's byte */

    ISCSI_FINAL = 0x80,
    ISCSI_TRANSIT = 0x80,  /* login */
    ISCSI_CONTINUE = 0x40, /* login and text */
    ISCSI_READS = 0x40,
    ISCSI_WRITES = 0x20,
    ISCSI_ATTRIBUTE_MASK = 0x07,
    ISCSI_FUNCTION_MASK = 0x7f, /* management and logout */
    ISCSI_OVERFLOW = 0x04,
    ISCSI_UNDERFLOW = 0x02,
    ISCSI_HAS_STATUS = 0x01, /* the S bit of Data-In */
};

enum iscsi_attribute {
    ISCSI_UNTAGGED,
    ISCSI_SIMPLE,
    ISCSI_ORDERED,
    ISCSI_HEAD_OF_QUEUE,
    ISCSI_ACA
};

enum iscsi_stage {
    ISCSI_STAGE_SECURITY = 0,
    ISCSI_STAGE_OPERATIONAL = 1,
    ISCSI_STAGE_FULL_FEATURE = 3
};

/* Status-Class in the high byte, and Status-Detail in the low (RFC 7143 section 11.13.5). */
enum iscsi_login_status {
    ISCSI_LOGIN_OK = 0x0000,
    ISCSI_LOGIN_MOVED_TEMPORARILY = 0x0101,
    ISCSI_LOGIN_MOVED_PERMANENTLY = 0x0102,
    ISCSI_LOGIN_INITIATOR_ERROR = 0x0200,
    ISCSI_LOGIN_AUTHENTICATION_FAILED = 0x0201,
    ISCSI_LOGIN_NOT_AUTHORISED = 0x0202,
    ISCSI_LOGIN_NOT_FOUND = 0x0203,
    ISCSI_LOGIN_UNSUPPORTED_VERSION = 0x0205,
    ISCSI_LOGIN_TOO_MANY_CONNECTIONS = 0x0206,
    ISCSI_LOGIN_MISSING_PARAMETER = 0x0207,
    ISCSI_LOGIN_UNSUPPORTED_SESSION_TYPE = 0x0209,
    ISCSI_LOGIN_NO_SUCH_SESSION = 0x020a,
    ISCSI_LOGIN_INVALID_REQUEST = 0x020b,
    ISCSI_LOGIN_TARGET_ERROR = 0x0300,
    ISCSI_LOGIN_UNAVAILABLE = 0x0301,
    ISCSI_LOGIN_OUT_OF_RESOURCES = 0x0302,
};

/* Task management functions (RFC 7143 section 11.5.1). */
enum iscsi_function {
    ISCSI_ABORT_TASK = 1,
    ISCSI_ABORT_TASK_SET,
    ISCSI_CLEAR_ACA,
    ISCSI_CLEAR_TASK_SET,
    ISCSI_LUN_RESET,
    ISCSI_TARGET_WARM_RESET,
    ISCSI_TARGET_COLD_RESET,
    ISCSI_TASK_REASSIGN,
    ISCSI_QUERY_TASK, /* this and the rest are RFC 7144's */
    ISCSI_QUERY_TASK_SET,
    ISCSI_NEXUS_RESET,
    ISCSI_QUERY_ASYNCHRONOUS_EVENT,
};

enum iscsi_function_result {
    ISCSI_FUNCTION_COMPLETE = 0,
    ISCSI_FUNCTION_NO_SUCH_TASK = 1,
    ISCSI_FUNCTION_NO_SUCH_LUN = 2,
    ISCSI_FUNCTION_NO_REASSIGNMENT = 4,
    ISCSI_FUNCTION_NOT_SUPPORTED = 5,
    ISCSI_FUNCTION_SUCCEEDED = 7,
    ISCSI_FUNCTION_REJECTED = 255,
};

enum iscsi_logout_reason { ISCSI_CLOSE_SESSION, ISCSI_CLOSE_CONNECTION, ISCSI_REMOVE_FOR_RECOVERY };
enum iscsi_logout_result {
    ISCSI_LOGOUT_OK,
    ISCSI_LOGOUT_NO_SUCH_CONNECTION,
    ISCSI_LOGOUT_NO_RECOVERY
};

/* RFC 7143 section 11.17.1. */
enum iscsi_reject_reason {
    ISCSI_REJECT_DATA_DIGEST = 0x02,
    ISCSI_REJECT_PROTOCOL_ERROR = 0x04,
    ISCSI_REJECT_NOT_SUPPORTED = 0x05,
    ISCSI_REJECT_TOO_MANY_IMMEDIATE = 0x06,
    ISCSI_REJECT_INVALID_FIELD = 0x09,
};

static inline enum iscsi_opcode iscsi_opcode(const uint8_t *header) {
    return header[ISCSI_OPCODE] & 0x3f;
}

static inline uint32_t iscsi_data_bytes(const uint8_t *header) {
    return get_be24(header + ISCSI_DATA_LENGTH);
}

static inline uint32_t iscsi_ahs_bytes(const uint8_t *header) {
    return 4U * header[ISCSI_TOTAL_AHS_LENGTH];
}

static inline uint32_t iscsi_padding_bytes(uint32_t data_bytes) {
    return -data_bytes & 3;
}

static inline void iscsi_start_header(uint8_t *header, unsigned opcode, unsigned flags,
                                      uint32_t task_tag) {
    memset(header, 0, ISCSI_HEADER_BYTES);
    header[ISCSI_OPCODE] = (uint8_t)opcode;
    header[ISCSI_FLAGS] = (uint8_t)flags;
    put_be32(header + ISCSI_TASK_TAG, task_tag);
}

/* The CSG and NSG fields of a login PDU. */
static inline unsigned iscsi_current_stage(const uint8_t *header) {
    return header[ISCSI_FLAGS] >> 2 & 3;
}

static inline unsigned iscsi_next_stage(const uint8_t *header) {
    return header[ISCSI_FLAGS] & 3;
}

/* Sequence numbers wrap (RFC 1982). */
static inline bool iscsi_serial_before(uint32_t a, uint32_t b) {
    return (int32_t)(a - b) < 0;
}

/* ---- iSER: a header of its own comes before every PDU ---- */

enum { ISER_HEADER_BYTES = 28, ISER_PDU_BYTES = ISER_HEADER_BYTES + ISCSI_HEADER_BYTES };

enum iser_field {
    ISER_FLAGS = 0,
    ISER_WRITE_STAG = 4,
    ISER_WRITE_ADDRESS = 8, /* as Linux has it: of the first byte after the unsolicited data */
    ISER_READ_STAG = 16,
    ISER_READ_ADDRESS = 20,

    ISER_HELLO_VERSIONS = 1,
    ISER_HELLO_IRD_ORD = 2, /* how many RDMA READs may be outstanding */
};

enum {
    ISER_OPCODE_MASK = 0xf0,
    ISER_CONTROL = 0x10,
    ISER_HELLO = 0x20,
    ISER_HELLO_REPLY = 0x30,
    ISER_HELLO_REJECTED = 0x01,
    ISER_WRITE_STAG_VALID = 0x08,
    ISER_READ_STAG_VALID = 0x04,
    ISER_VERSION = 10,

    /* RDMA/CM's private data, and the flags in its first byte. */
    ISER_PRIVATE_BYTES = 4,
    ISER_NO_ZERO_BASED_ADDRESSES = 0x80,
    ISER_NO_REMOTE_INVALIDATION = 0x40,
};
