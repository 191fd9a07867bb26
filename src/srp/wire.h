/* The SCSI RDMA Protocol's information units (IUs), for both ends. A field is a byte offset, and
 * numbers are big-endian. A credit is the right to send one request, which SRP counts in its
 * request limit. */
#pragma once

#include "base/bytes.h"
#include "base/common.h"

enum srp_opcode {
    SRP_LOGIN_REQ = 0x00,
    SRP_TSK_MGMT = 0x01,
    SRP_CMD = 0x02,
    SRP_I_LOGOUT = 0x03,
    SRP_CRED_RSP = 0x41, /* takes no credit */
    SRP_T_LOGOUT = 0x80,
    SRP_CRED_REQ = 0x81, /* brings credits, and is answered with its tag */
    SRP_LOGIN_RSP = 0xc0,
    SRP_RSP = 0xc1,
    SRP_LOGIN_REJ = 0xc2,
};

/* Every IU but the login request starts like this. Logouts and credit IUs have nothing more. */
enum {
    SRP_OPCODE = 0,
    SRP_REQUEST_LIMIT_DELTA = 4, /* credits added: in SRP_LOGIN_RSP, SRP_RSP or SRP_CRED_REQ */
    SRP_REASON = 4,              /* in SRP_LOGIN_REJ or SRP_T_LOGOUT */
    SRP_TAG = 8,
    SRP_HEADER_BYTES = 16,
};

/* ---- Login ---- */

/* Linux's layout for RDMA/CM, whose private data has no room for the standard's 64 bytes. */
enum {
    SRP_LOGIN_TAG = 0,
    SRP_LOGIN_FORMATS = 8,
    SRP_LOGIN_FLAGS = 10,
    SRP_LOGIN_OPCODE = 11,
    SRP_LOGIN_MAX_IT_IU_LENGTH = 12, /* the longest IU that the host will send */
    SRP_LOGIN_HOST_PORT = 16,
    SRP_LOGIN_TARGET_PORT = 32, /* `id_ext` and then `ioc_guid` */
    SRP_LOGIN_IMMEDIATE_OFFSET = 48,
    SRP_LOGIN_BYTES = 56,
    SRP_PORT_ID_BYTES = 16,
};

enum { SRP_TAKES_DIRECT = 0x02, SRP_TAKES_INDIRECT = 0x04 }; /* descriptor formats */

enum {
    SRP_MULTICHANNEL_ACTION_MASK = 0x03,
    SRP_MULTICHANNEL_SINGLE = 0x00, /* ends the other channels between the two ports */
    SRP_MULTICHANNEL_MULTIPLE = 0x01,
    SRP_IMMEDIATE_DATA = 0x80, /* in SRP_LOGIN_RSP's flags too */
};

/* SRP_LOGIN_RSP and SRP_LOGIN_REJ. IT is from initiator to target, and TI the other way. */
enum {
    SRP_ACCEPT_MAX_IT_IU_LENGTH = 16,
    SRP_ACCEPT_MAX_TI_IU_LENGTH = 20,
    SRP_ACCEPT_FORMATS = 24,
    SRP_ACCEPT_FLAGS = 26,
    SRP_ACCEPT_BYTES = 52,
    SRP_REJECT_FORMATS = 24,
    SRP_REJECT_BYTES = 32,
};

/* What became of the nexus's other channels, in SRP_LOGIN_RSP's flags. */
enum srp_multichannel_result { SRP_OTHERS_NONE, SRP_OTHERS_ENDED, SRP_OTHERS_KEPT };

enum srp_reject_reason {
    SRP_REJECT_UNSPECIFIED = 0x00010000, /* we give this if malformed or not allowed */
    SRP_REJECT_NO_RESOURCES = 0x00010001,
    SRP_REJECT_IU_TOO_LARGE = 0x00010002,
    SRP_REJECT_NO_SUCH_TARGET = 0x00010003,
    SRP_REJECT_FORMAT = 0x00010004,
    SRP_REJECT_NO_MULTIPLE_CHANNELS = 0x00010005,
    SRP_REJECT_CHANNEL_LIMIT = 0x00010006, /* LIO gives this to a host that is not allowed */
};

enum { SRP_IU_BYTES_MIN = 64 };

/* ---- Commands and task management ---- */

enum {
    SRP_COMMAND_FORMATS = 5,   /* data-out in the high four bits, data-in in the low four */
    SRP_COMMAND_OUT_COUNT = 6, /* of the descriptors that follow an indirect one */
    SRP_COMMAND_IN_COUNT = 7,
    SRP_LUN = 20,
    SRP_COMMAND_ATTRIBUTE = 29,
    SRP_COMMAND_ADDITIONAL_CDB_LENGTH = 31, /* in bytes, once the low two bits are cleared */
    SRP_COMMAND_CDB = 32,
    SRP_COMMAND_BYTES = 48, /* then the additional CDB, and the data-out and data-in descriptors */

    SRP_MANAGEMENT_FUNCTION = 30,
    SRP_MANAGEMENT_TASK_TAG = 32,
    SRP_MANAGEMENT_BYTES = 48,
};

enum { SRP_OUT_FORMAT_SHIFT = 4, SRP_IN_FORMAT_MASK = 0x0f };
enum srp_format { SRP_NO_DATA, SRP_DIRECT, SRP_INDIRECT, SRP_IMMEDIATE };
enum { SRP_SIMPLE = 0, SRP_HEAD_OF_QUEUE = 1, SRP_ORDERED = 2, SRP_ACA = 4 };
enum { SRP_ATTRIBUTE_MASK = 0x07 };

enum {
    SRP_DESCRIPTOR_ADDRESS = 0,
    SRP_DESCRIPTOR_KEY = 8,
    SRP_DESCRIPTOR_LENGTH = 12,
    SRP_DESCRIPTOR_BYTES = 16,
    /* An indirect descriptor: a direct one for the whole table in the host's memory, the length of
     * the data, and then copies of the table's first entries. */
    SRP_INDIRECT_LENGTH = 16,
    SRP_INDIRECT_BYTES = 20,
    /* An immediate one is just a length. The data is at the offset that the login named. */
    SRP_IMMEDIATE_BYTES = 4,
};

enum srp_function {
    SRP_ABORT_TASK = 0x01,
    SRP_ABORT_TASK_SET = 0x02,
    SRP_CLEAR_TASK_SET = 0x04,
    SRP_LUN_RESET = 0x08,
    SRP_CLEAR_ACA = 0x40,
};

/* ---- Responses ---- */

enum {
    SRP_RESPONSE_FLAGS = 18,
    SRP_RESPONSE_STATUS = 19,
    SRP_RESPONSE_OUT_RESIDUAL = 20,
    SRP_RESPONSE_IN_RESIDUAL = 24,
    SRP_RESPONSE_SENSE_LENGTH = 28,
    SRP_RESPONSE_RESULT_LENGTH = 32,
    SRP_RESPONSE_BYTES = 36, /* then the response data, and the sense data */
    SRP_RESULT_CODE = 3,
    SRP_RESULT_BYTES = 4,
};

enum {
    SRP_HAS_RESULT = 0x01,
    SRP_HAS_SENSE = 0x02,
    SRP_OUT_OVERFLOW = 0x04,
    SRP_OUT_UNDERFLOW = 0x08,
    SRP_IN_OVERFLOW = 0x10,
    SRP_IN_UNDERFLOW = 0x20,
};

/* RSP_CODE, in the response data. */
enum srp_result {
    SRP_FUNCTION_COMPLETE = 0x00,
    SRP_FIELDS_INVALID = 0x02,
    SRP_FUNCTION_NOT_SUPPORTED = 0x04,
    SRP_FUNCTION_FAILED = 0x05,
};

/* Zeroes an IU of `length_bytes`, and fills in its opcode and tag. */
static inline void srp_start_iu(uint8_t *iu, size_t length_bytes, enum srp_opcode opcode,
                                uint64_t tag) {
    memset(iu, 0, length_bytes);
    iu[SRP_OPCODE] = (uint8_t)opcode;
    put_be64(iu + SRP_TAG, tag);
}

static inline void srp_put_descriptor(uint8_t *descriptor, uint64_t address, uint32_t key,
                                      uint32_t length_bytes) {
    put_be64(descriptor + SRP_DESCRIPTOR_ADDRESS, address);
    put_be32(descriptor + SRP_DESCRIPTOR_KEY, key);
    put_be32(descriptor + SRP_DESCRIPTOR_LENGTH, length_bytes);
}
