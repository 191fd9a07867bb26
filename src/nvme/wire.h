/* NVMe over Fabrics on the wire, for both ends. A constant that names a field is its offset in
 * bytes. Every number is little-endian. */
#pragma once

#include "base/bytes.h"
#include "base/common.h"
#include "nvme/protocol.h"

/* ---- Submission and completion entries ---- */

enum {
    NVME_ENTRY_BYTES = 64,
    NVME_OPCODE = 0,
    NVME_FLAGS = 1,
    NVME_COMMAND_ID = 2,
    NVME_NSID = 4,
    NVME_FABRICS_TYPE = 4,
    NVME_SGL_ADDRESS = 24, /* of in-capsule data, its offset */
    NVME_SGL_LENGTH = 32,  /* three bytes if it is keyed, and otherwise four */
    NVME_SGL_KEY = 35,
    NVME_SGL_TYPE = 39,
    NVME_DWORD_10 = 40,
    NVME_DWORD_11 = 44,
    NVME_DWORD_12 = 48,

    NVME_COMPLETION_BYTES = 16,
    NVME_COMPLETION_RESULT = 0,
    NVME_COMPLETION_QUEUE_HEAD = 8,
    NVME_COMPLETION_QUEUE_ID = 10,
    NVME_COMPLETION_COMMAND_ID = 12,
    NVME_COMPLETION_STATUS = 14, /* shifted left by one bit */
};

#define NVME_ALL_NAMESPACES UINT32_MAX

enum {
    NVME_FUSED_MASK = 0x03,
    NVME_FUSED_FIRST = 0x01,
    NVME_FUSED_SECOND = 0x02,
    NVME_POINTER_MASK = 0xc0,
    NVME_POINTER_IS_SGL = 0x40,
};

enum nvme_sgl_type {
    NVME_SGL_IN_CAPSULE = 0x01,
    NVME_SGL_KEYED = 0x40,
    NVME_SGL_KEYED_INVALIDATE = 0x4f,
    NVME_SGL_TRANSPORT = 0x5a,
};

/* The low two bits of an opcode, or of a fabrics command's type. */
enum nvme_direction { NVME_NO_DATA, NVME_DATA_OUT, NVME_DATA_IN, NVME_DATA_BOTH_WAYS };

enum nvme_io_opcode {
    NVME_FLUSH = 0x00,
    NVME_WRITE = 0x01,
    NVME_READ = 0x02,
    NVME_COMPARE = 0x05,
    NVME_WRITE_ZEROES = 0x08,
    NVME_DATASET_MANAGEMENT = 0x09,
    NVME_RESERVATION_REGISTER = 0x0d,
    NVME_RESERVATION_REPORT = 0x0e,
    NVME_RESERVATION_ACQUIRE = 0x11,
    NVME_RESERVATION_RELEASE = 0x15,
};

enum nvme_admin_opcode {
    NVME_GET_LOG_PAGE = 0x02,
    NVME_IDENTIFY = 0x06,
    NVME_ABORT = 0x08,
    NVME_SET_FEATURES = 0x09,
    NVME_GET_FEATURES = 0x0a,
    NVME_EVENT_REQUEST = 0x0c,
    NVME_KEEP_ALIVE = 0x18,
    NVME_FABRICS = 0x7f, /* on any queue */
    /* Penstock's own. Ends the asking host's controller whose id is in dword 10, if there is one.
     * The status is NVME_INTERRUPTED, which means "ask again", until none of that controller's
     * writes can overtake a later one. */
    NVME_END_CONTROLLER = 0xc0,
};

enum nvme_fabrics_type {
    NVME_PROPERTY_SET = 0x00,
    NVME_CONNECT = 0x01,
    NVME_PROPERTY_GET = 0x04,
    NVME_AUTHENTICATION_SEND = 0x05,
    NVME_AUTHENTICATION_RECEIVE = 0x06,
};

static inline enum nvme_direction nvme_direction(const uint8_t *entry) {
    return entry[entry[NVME_OPCODE] == NVME_FABRICS ? NVME_FABRICS_TYPE : NVME_OPCODE] & 3;
}

/* The type is in the second byte, and the code in the first. */
enum nvme_status {
    NVME_SUCCESS = 0x000,
    NVME_INVALID_OPCODE = 0x001,
    NVME_INVALID_FIELD = 0x002,
    NVME_INTERNAL_ERROR = 0x006,
    NVME_ABORT_REQUESTED = 0x007,
    NVME_FUSED_FAILED = 0x009,
    NVME_FUSED_MISSING = 0x00a,
    NVME_INVALID_NAMESPACE = 0x00b,
    NVME_SEQUENCE_ERROR = 0x00c,
    NVME_SGL_LENGTH_INVALID = 0x00f,
    NVME_SGL_TYPE_INVALID = 0x011,
    NVME_ATOMIC_UNIT_EXCEEDED = 0x014,
    NVME_SGL_OFFSET_INVALID = 0x016,
    NVME_HOST_ID_INCONSISTENT = 0x018,
    NVME_ABORTED_BY_PREEMPT = 0x01b,
    NVME_WRITE_PROTECTED = 0x020,
    NVME_INTERRUPTED = 0x021,
    NVME_TRANSIENT_TRANSPORT_ERROR = 0x022,
    NVME_HOST_ID_NOT_INITIALIZED = 0x027,
    NVME_LBA_OUT_OF_RANGE = 0x080,
    NVME_CAPACITY_EXCEEDED = 0x081,
    NVME_NAMESPACE_NOT_READY = 0x082,
    NVME_RESERVATION_CONFLICT = 0x083,

    NVME_EVENT_LIMIT_EXCEEDED = 0x105,
    NVME_INVALID_LOG_PAGE = 0x109,
    NVME_FEATURE_NOT_SAVEABLE = 0x10d,
    NVME_FEATURE_NOT_CHANGEABLE = 0x10e,
    NVME_CONNECT_INCOMPATIBLE_FORMAT = 0x180,
    NVME_CONNECT_BUSY = 0x181,
    NVME_CONNECT_INVALID_PARAMETERS = 0x182,
    NVME_CONNECT_INVALID_HOST = 0x184,
    NVME_AUTHENTICATION_REQUIRED = 0x191,

    NVME_WRITE_FAULT = 0x280,
    NVME_READ_ERROR = 0x281,
    NVME_COMPARE_FAILED = 0x285,

    NVME_INTERNAL_PATH_ERROR = 0x300,
    NVME_ANA_PERSISTENT_LOSS = 0x301,
    NVME_ANA_INACCESSIBLE = 0x302,
    NVME_ANA_TRANSITION = 0x303,

    NVME_STATUS_TYPE_MASK = 0x700,
    NVME_STATUS_MASK = 0x7ff,
    NVME_RETRY_DELAY_1 = 0x0800, /* the host waits for the controller's first retry delay */
    NVME_DO_NOT_RETRY = 0x4000,
};

/* ---- I/O commands ---- */

enum {
    NVME_IO_LBA = NVME_DWORD_10,
    NVME_IO_BLOCKS = NVME_DWORD_12, /* two bytes, and one less than the count */
    NVME_IO_CONTROL = NVME_DWORD_12 + 2,
    NVME_IO_DEALLOCATE = 0x0200,
    NVME_IO_FUA = 0x4000,
    NVME_IO_BLOCKS_MAX = 65536,

    NVME_DATASET_DEALLOCATE = 0x04, /* in dword 11; dword 10 is one less than the range count */
    NVME_RANGE_BYTES = 16,
    NVME_RANGE_BLOCKS = 4,
    NVME_RANGE_LBA = 8,
};

/* ---- Connect and the properties ---- */

enum {
    NVME_CONNECT_FORMAT = 40,
    NVME_CONNECT_QUEUE_ID = 42,
    NVME_CONNECT_QUEUE_SIZE = 44, /* one less than its entries */
    NVME_CONNECT_ATTRIBUTES = 46,
    NVME_CONNECT_KEEP_ALIVE_MS = 48,
    NVME_CONNECT_NO_FLOW_CONTROL = 0x04,

    NVME_CONNECT_DATA_BYTES = 1024,
    NVME_CONNECT_HOST_ID = 0,
    NVME_CONNECT_CONTROLLER_ID = 16,
    NVME_CONNECT_SUBSYSTEM_NQN = 256,
    NVME_CONNECT_HOST_NQN = 512,
    NVME_HOST_ID_BYTES = 16,
    NVME_NQN_FIELD_BYTES = 256,
    NVME_ANY_CONTROLLER = 0xffff,
    NVME_NO_QUEUE_HEAD = 0xffff,
    NVME_ADMIN_ENTRIES = 32,

    /* In the result, beside the controller's id. */
    NVME_CONNECT_MUST_AUTHENTICATE = 1 << 17,
    NVME_CONNECT_MUST_SECURE = 1 << 18,
    NVME_CONNECT_FAULT_IS_IN_DATA = 1 << 16, /* beside the offset of an invalid parameter */

    NVME_PROPERTY_IS_WIDE = 40, /* 1 for eight bytes, and 0 for four */
    NVME_PROPERTY_OFFSET = 44,
    NVME_PROPERTY_VALUE = 48,
};

enum nvme_property { NVME_CAP = 0x00, NVME_VS = 0x08, NVME_CC = 0x14, NVME_CSTS = 0x1c };

enum {
    NVME_CC_ENABLE = 0x1,
    NVME_CC_SHUTDOWN_MASK = 0xc000,
    NVME_CC_SHUTDOWN = 0x4000,
    NVME_CC_ENTRY_SIZES = 6 << 16 | 4 << 20,
    NVME_CSTS_READY = 0x1,
    NVME_CSTS_FATAL = 0x2,
    NVME_CSTS_SHUTTING_DOWN = 0x4,
    NVME_CSTS_SHUT_DOWN = 0x8,
};

/* ---- Identify ---- */

enum { NVME_IDENTIFY_BYTES = 4096 };

enum nvme_identify_kind {
    NVME_IDENTIFY_NAMESPACE = 0,
    NVME_IDENTIFY_CONTROLLER = 1,
    NVME_IDENTIFY_NAMESPACE_LIST = 2,
    NVME_IDENTIFY_DESCRIPTORS = 3,
    NVME_IDENTIFY_SET_NAMESPACE = 5,
    NVME_IDENTIFY_SET_CONTROLLER = 6, /* the NVM command set's limits */
};

/* These keep the specification's abbreviations, which nvme-cli prints too. */
enum {
    NVME_CTRL_SN = 4,
    NVME_CTRL_MN = 24,
    NVME_CTRL_FR = 64,
    NVME_CTRL_IEEE = 73,
    NVME_CTRL_CMIC = 76,
    NVME_CTRL_MDTS = 77,
    NVME_CTRL_CNTLID = 78,
    NVME_CTRL_VER = 80,
    NVME_CTRL_OAES = 92,
    NVME_CTRL_CTRATT = 96,
    NVME_CTRL_CNTRLTYPE = 111,
    NVME_CTRL_CRDT1 = 128,
    NVME_CTRL_AERL = 259,
    NVME_CTRL_FRMW = 260,
    NVME_CTRL_LPA = 261,
    NVME_CTRL_KAS = 320,
    NVME_CTRL_ANATT = 342,
    NVME_CTRL_ANACAP = 343,
    NVME_CTRL_ANAGRPMAX = 344,
    NVME_CTRL_NANAGRPID = 348,
    NVME_CTRL_CQT = 386,
    NVME_CTRL_SQES = 512,
    NVME_CTRL_CQES = 513,
    NVME_CTRL_MAXCMD = 514,
    NVME_CTRL_NN = 516,
    NVME_CTRL_ONCS = 520,
    NVME_CTRL_FUSES = 522,
    NVME_CTRL_VWC = 525,
    NVME_CTRL_SGLS = 536,
    NVME_CTRL_MNAN = 540,
    NVME_CTRL_SUBNQN = 768,
    NVME_CTRL_IOCCSZ = 1792,
    NVME_CTRL_IORCSZ = 1796,
    NVME_CTRL_ICDOFF = 1800,
    NVME_CTRL_MSDBD = 1803,

    NVME_CMIC_MANY_PORTS = 0x01,
    NVME_CMIC_MANY_CONTROLLERS = 0x02,
    NVME_CMIC_ANA = 0x08,
    NVME_CTRATT_TRAFFIC_KEEPS = 0x40, /* TBKAS: any command counts as a Keep Alive */
    NVME_ONCS_COMPARE = 0x01,
    NVME_ONCS_DATASET_MANAGEMENT = 0x04,
    NVME_ONCS_WRITE_ZEROES = 0x08,
    NVME_ONCS_RESERVATIONS = 0x20,
    NVME_SGLS_SUPPORTED = 1 << 0,
    NVME_SGLS_KEYED = 1 << 2,
    NVME_SGLS_OFFSETS = 1 << 20,
    NVME_SGLS_TRANSPORT = 1 << 21,

    NVME_NS_NSZE = 0,
    NVME_NS_NCAP = 8,
    NVME_NS_NUSE = 16,
    NVME_NS_NSFEAT = 24,
    NVME_NS_FLBAS = 26,
    NVME_NS_NMIC = 30,
    NVME_NS_RESCAP = 31,
    NVME_NS_DLFEAT = 33,
    NVME_NS_NAWUN = 34,
    NVME_NS_NAWUPF = 36,
    NVME_NS_NACWU = 38,
    NVME_NS_NABSN = 40,
    NVME_NS_NABSPF = 44,
    NVME_NS_NPWG = 64,
    NVME_NS_NPWA = 66,
    NVME_NS_NPDG = 68,
    NVME_NS_NPDA = 70,
    NVME_NS_ANAGRPID = 92,
    NVME_NS_NSATTR = 99,
    NVME_NS_NGUID = 104,
    NVME_NS_EUI64 = 120,
    NVME_NS_LBAF = 128, /* each has the metadata's size, and at byte 2 the block size's exponent */

    /* Penstock's own, in the vendor's area: NVME_ORIGIN_MARK, then the two digests of the disk's
     * origin, as SCSI's INQUIRY has them, and then its NAA. */
    NVME_NS_ORIGIN_MARK = 384,
    NVME_NS_ORIGIN_SERVER = 392,
    NVME_NS_ORIGIN_PATH = 396,
    NVME_NS_ORIGIN_NAA = 400,

    NVME_NSFEAT_ATOMICS = 0x02,
    NVME_NSFEAT_PREFERENCES = 0x10,
    NVME_DLFEAT_READS_ZEROS = 0x01,
    NVME_DLFEAT_WRITE_ZEROES = 0x08,
    NVME_NSATTR_WRITE_PROTECTED = 0x01,

    NVME_DESCRIPTOR_HEADER_BYTES = 4, /* its type, and then the length of what follows */
};

#define NVME_ORIGIN_MARK "PENSTOCK"

enum nvme_descriptor_type { NVME_ID_EUI64 = 1, NVME_ID_NGUID = 2, NVME_ID_UUID = 3 };

/* ---- Features, events and logs ---- */

enum nvme_feature {
    NVME_FEATURE_ARBITRATION = 0x01,
    NVME_FEATURE_POWER = 0x02,
    NVME_FEATURE_TEMPERATURE = 0x04,
    NVME_FEATURE_ERROR_RECOVERY = 0x05,
    NVME_FEATURE_WRITE_CACHE = 0x06,
    NVME_FEATURE_QUEUE_COUNT = 0x07,
    NVME_FEATURE_WRITE_ATOMICITY = 0x0a,
    NVME_FEATURE_EVENTS = 0x0b,
    NVME_FEATURE_KEEP_ALIVE = 0x0f,
    NVME_FEATURE_HOST_BEHAVIOR = 0x16,
    NVME_FEATURE_HOST_ID = 0x81,
    NVME_FEATURE_RESERVATION_MASK = 0x82,
    NVME_FEATURE_RESERVATION_PERSISTENCE = 0x83,
};

/* The bits of OAES, and of the feature that enables them. */
#define NVME_EVENTS_NAMESPACES (UINT32_C(1) << 8)
#define NVME_EVENTS_ANA (UINT32_C(1) << 11)
#define NVME_EVENTS_DISCOVERY (UINT32_C(1) << 31)

/* The result of an event request. Its third byte names the log page to read. */
enum nvme_event_result {
    NVME_EVENT_PERSISTENT_ERROR = 0x010300, /* its host should reset the controller */
    NVME_EVENT_NAMESPACES = 0x040002,
    NVME_EVENT_ANA = 0x0c0302,
    NVME_EVENT_DISCOVERY = 0x70f002,
    NVME_EVENT_RESERVATION = 0x800006,
};

enum nvme_log {
    NVME_LOG_SUPPORTED = 0x00,
    NVME_LOG_ERRORS = 0x01,
    NVME_LOG_HEALTH = 0x02,
    NVME_LOG_FIRMWARE = 0x03,
    NVME_LOG_CHANGED_NAMESPACES = 0x04,
    NVME_LOG_EFFECTS = 0x05,
    NVME_LOG_ANA = 0x0c,
    NVME_LOG_DISCOVERY = 0x70,
    NVME_LOG_RESERVATION = 0x80,
};

enum {
    NVME_LOG_ID = NVME_DWORD_10,
    NVME_LOG_FLAGS = NVME_DWORD_10 + 1,
    NVME_LOG_DWORDS = NVME_DWORD_10 + 2, /* four bytes, and one less than the count */
    NVME_LOG_OFFSET = NVME_DWORD_12,
    NVME_LOG_GROUPS_ONLY = 0x01,
    NVME_LOG_RETAIN_EVENT = 0x80,

    NVME_ANA_HEADER_BYTES = 16,
    NVME_ANA_GROUP_COUNT = 8,
    NVME_ANA_GROUP_BYTES = 32, /* its NSIDs follow */
    NVME_ANA_GROUP_ID = 0,
    NVME_ANA_NSID_COUNT = 4,
    NVME_ANA_CHANGE_COUNT = 8,
    NVME_ANA_STATE = 16,

    NVME_DISCOVERY_RECORD_BYTES = 1024, /* of the header, and of each entry */
    NVME_DISCOVERY_GENERATION = 0,
    NVME_DISCOVERY_ENTRY_COUNT = 8,
    NVME_DISCOVERY_TRTYPE = 0,
    NVME_DISCOVERY_ADRFAM = 1,
    NVME_DISCOVERY_SUBTYPE = 2,
    NVME_DISCOVERY_TREQ = 3,
    NVME_DISCOVERY_PORTID = 4,
    NVME_DISCOVERY_CNTLID = 6,
    NVME_DISCOVERY_ASQSZ = 8,
    NVME_DISCOVERY_EFLAGS = 10,
    NVME_DISCOVERY_TRSVCID = 32,
    NVME_DISCOVERY_TRSVCID_BYTES = 32,
    NVME_DISCOVERY_SUBNQN = 256,
    NVME_DISCOVERY_TRADDR = 512,
    NVME_DISCOVERY_TRADDR_BYTES = 256,
    NVME_DISCOVERY_TSAS = 768,

    NVME_TRTYPE_RDMA = 1,
    NVME_TRTYPE_TCP = 3,
    NVME_ADRFAM_IPV4 = 1,
    NVME_ADRFAM_IPV6 = 2,
    NVME_SUBTYPE_NVM = 2,
    NVME_SUBTYPE_THIS_DISCOVERY = 3,
    NVME_TREQ_NO_FLOW_CONTROL = 0x04,
};

enum nvme_ana_state {
    NVME_ANA_STATE_OPTIMIZED = 0x1,
    NVME_ANA_STATE_NON_OPTIMIZED = 0x2,
    NVME_ANA_STATE_INACCESSIBLE = 0x3,
    NVME_ANA_STATE_PERSISTENT_LOSS = 0x4,
    NVME_ANA_STATE_CHANGE = 0xf,
};

/* ---- RDMA: the private data of a connection ---- */

enum {
    NVME_RDMA_PRIVATE_BYTES = 32,
    NVME_RDMA_FORMAT = 0,
    NVME_RDMA_QUEUE_ID = 2,
    NVME_RDMA_HOST_RECEIVES = 4,
    NVME_RDMA_HOST_QUEUE_SIZE = 6, /* one less than its entries */
    NVME_RDMA_CONTROLLER_ID = 8,
    NVME_RDMA_CONTROLLER_RECEIVES = 2, /* of an acceptance */
    NVME_RDMA_REJECT_STATUS = 2,
    NVME_RDMA_REJECT_BYTES = 4,
};

enum nvme_rdma_rejection {
    NVME_RDMA_INVALID_LENGTH = 1,
    NVME_RDMA_INVALID_FORMAT = 2,
    NVME_RDMA_INVALID_QUEUE_ID = 3,
    NVME_RDMA_INVALID_QUEUE_SIZE = 4,
    NVME_RDMA_INVALID_RECEIVES = 5,
    NVME_RDMA_NO_RESOURCES = 6,
    NVME_RDMA_INVALID_IRD = 7,
};

/* ---- TCP ---- */

enum nvme_pdu_type {
    NVME_PDU_INITIALIZE_REQUEST = 0,
    NVME_PDU_INITIALIZE_RESPONSE = 1,
    NVME_PDU_HOST_TERMINATE = 2,
    NVME_PDU_CONTROLLER_TERMINATE = 3,
    NVME_PDU_COMMAND = 4,
    NVME_PDU_RESPONSE = 5,
    NVME_PDU_HOST_DATA = 6,
    NVME_PDU_CONTROLLER_DATA = 7,
    NVME_PDU_R2T = 9,
};

enum {
    NVME_PDU_TYPE = 0,
    NVME_PDU_FLAGS = 1,
    NVME_PDU_HEADER_LENGTH = 2,
    NVME_PDU_DATA_START = 3,
    NVME_PDU_LENGTH = 4,
    NVME_PDU_COMMON_BYTES = 8, /* a submission or completion entry follows */

    NVME_PDU_HAS_HEADER_DIGEST = 0x01,
    NVME_PDU_HAS_DATA_DIGEST = 0x02,
    NVME_PDU_LAST = 0x04,
    NVME_PDU_SUCCESS = 0x08,

    NVME_PDU_INITIALIZE_BYTES = 128,
    NVME_PDU_VERSION = 8,
    NVME_PDU_ALIGNMENT = 10, /* in dwords, less one */
    NVME_PDU_DIGESTS = 11,   /* with the two flags above */
    NVME_PDU_HOST_DATA_MAX = 12,
    NVME_PDU_ALIGNMENT_MAX = 31,

    NVME_PDU_SHORT_BYTES = 24, /* the header of all but the first two types and a command */
    NVME_PDU_COMMAND_ID = 8,
    NVME_PDU_TRANSFER_TAG = 10,
    NVME_PDU_DATA_OFFSET = 12,
    NVME_PDU_DATA_LENGTH = 16,
    NVME_PDU_FATAL_STATUS = 8,
    NVME_PDU_FATAL_DETAIL = 10,

    NVME_TCP_CONTROL_DATA_BYTES = 8192, /* in the capsule of an admin or fabrics command */
};

enum nvme_fatal_status {
    NVME_FATAL_INVALID_FIELD = 1, /* the detail is its offset */
    NVME_FATAL_SEQUENCE = 2,
    NVME_FATAL_HEADER_DIGEST = 3,
    NVME_FATAL_OUT_OF_RANGE = 4,
    NVME_FATAL_LIMIT_EXCEEDED = 5,
    NVME_FATAL_UNSUPPORTED = 6, /* the detail is its offset */
};
