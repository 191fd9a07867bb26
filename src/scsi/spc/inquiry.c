/* INQUIRY (SPC-4 6.6), and its pages of vital product data. */
#include "block/io/compare.h"
#include "scsi/command/transfer.h"
#include "scsi/sbc/sbc.h"
#include "scsi/spc/copy_reports.h"
#include "scsi/spc/designators.h"
#include "scsi/spc/spc.h"

#include <stdio.h>

enum {
    STANDARD_BYTES = 96,
    LONG_PAGE_BYTES = 64,
    DEVICE_NOT_CONNECTED = 0x3f,
    NO_DEVICE = 0x7f,
    /* The PIV and ASSOCIATION bits of a designator. */
    OF_TARGET_PORT = 0x90,
    OF_TARGET_DEVICE = 0xa0,
};

static void put_padded(uint8_t *field, size_t width, const char *text) {
    memset(field, ' ', width);
    memcpy(field, text, strnlen(text, width));
}

/* PERIPHERAL QUALIFIER and DEVICE TYPE. A pass-through device answers for itself, so it is
 * described here only while it is missing. */
static uint8_t peripheral(const struct path *path) {
    if (!path->disk)
        return NO_DEVICE;
    return path->passthrough ? DEVICE_NOT_CONNECTED : 0;
}

/* The block layer's transitions have the bits of TPGS. A host that may not write may not set states
 * either, so to it every change is implicit. */
static uint8_t tpgs_of(const struct path *path) {
    return path->read_only && path->disk->transitions ? TRANSITIONS_IMPLICIT
                                                      : path->disk->transitions;
}

static size_t standard_data(const struct block_task *task, uint8_t *reply) {
    enum { SAM_5 = 0x00a0, SPC_4 = 0x0460, SBC_3 = 0x04c0, ISCSI = 0x0960, SRP = 0x0940 };
    const struct block_disk *disk = task->path->disk;
    reply[0] = peripheral(task->path);
    reply[2] = 0x06; /* SPC-4 */
    reply[3] = 0x12; /* HISUP, and RESPONSE DATA FORMAT 2 */
    reply[4] = STANDARD_BYTES - 5;
    reply[5] = disk ? (uint8_t)(tpgs_of(task->path) << 4 | SCSI_INQUIRY_3PC) : 0;
    reply[6] = 0x10; /* MULTIP */
    reply[7] = 0x02; /* CMDQUE */
    put_padded(reply + 8, DISK_VENDOR_CHARACTERS, disk ? disk->identity.vendor : DEFAULT_VENDOR);
    put_padded(reply + 16, DISK_PRODUCT_CHARACTERS, disk ? disk->identity.product : "");
    put_padded(reply + 32, DISK_REVISION_CHARACTERS, disk ? disk->identity.revision : "");
    if (disk)
        (void)snprintf((char *)reply + SCSI_ORIGIN_AT, SCSI_ORIGIN_BYTES + 1,
                       SCSI_ORIGIN_MARK "%08x%08x", disk->identity.origin.server_digest,
                       disk->identity.origin.path_digest ^ task->path->medium.file_digest);
    put_be16(reply + 58, SAM_5);
    put_be16(reply + 60, registrant_is_srp(&task->session->nexus->id) ? SRP : ISCSI);
    put_be16(reply + 62, SPC_4);
    put_be16(reply + 64, SBC_3);
    return STANDARD_BYTES;
}

/* Each page's writer fills in what follows the header, and returns the whole length. */

static size_t serial_page(const struct path *path, uint8_t *page) {
    size_t length_bytes = strlen(path->disk->identity.serial);
    memcpy(page + 4, path->disk->identity.serial, length_bytes);
    return 4 + length_bytes + path->disk->identity.serial_ends_in_nul;
}

static uint8_t port_protocol(const struct block_session *session) {
    return registrant_is_srp(&session->nexus->id) ? SCSI_PROTOCOL_ID_SRP << 4
                                                  : SCSI_PROTOCOL_ID_ISCSI << 4;
}

static size_t put_port_number(const struct block_session *session, uint8_t *designator,
                              enum scsi_designator_type type, uint16_t number) {
    designator[0] = port_protocol(session) | SCSI_CODE_SET_BINARY;
    designator[1] = (uint8_t)(OF_TARGET_PORT | type);
    designator[3] = 4;
    put_be16(designator + 6, number);
    return 8;
}

static size_t put_name(const struct path *path, uint8_t *designator, uint8_t owner) {
    const struct block_session *session = path->session;
    char *text = (char *)designator + 4;
    int length = snprintf(text, NAME_BYTES_MAX, "%s", session->nexus->id.target_name);
    if (owner == OF_TARGET_PORT)
        length += snprintf(text + length, sizeof ",t,0x0000", ",t,0x%04x",
                           gateway_port(session->portal->tag, path->disk->gateway));
    designator[0] = port_protocol(session) | SCSI_CODE_SET_UTF8;
    designator[1] = owner | SCSI_DESIGNATOR_NAME;
    designator[3] = (uint8_t)round_up((size_t)length + 1, 4);
    return 4U + designator[3];
}

static size_t identification_page(const struct path *path, uint8_t *page) {
    const struct block_session *session = path->session;
    const struct catalog_portal *portal = session->portal;
    struct designators own;
    designators_of(&path->disk->identity, &own);
    uint8_t *next = mempcpy(page + 4, own.bytes, own.length_bytes);
    next += put_port_number(session, next, SCSI_DESIGNATOR_RELATIVE_PORT,
                            gateway_port(portal->relative_port, path->disk->gateway));
    if (path->disk->transitions)
        next += put_port_number(session, next, SCSI_DESIGNATOR_PORT_GROUP, path->port_group);
    if (!registrant_is_srp(&session->nexus->id))
        next += put_name(path, next, OF_TARGET_PORT);
    next += put_name(path, next, OF_TARGET_DEVICE);
    return (size_t)(next - page);
}

static size_t extended_page(const struct path *path, uint8_t *page) {
    page[5] = 0x07;                         /* HEADSUP, ORDSUP and SIMPSUP */
    page[6] = path->medium.has_write_cache; /* V_SUP */
    return LONG_PAGE_BYTES;
}

/* A size that its field cannot hold, or that no command could have, is left unreported. */
static uint32_t preferred_blocks(const struct path *path, uint32_t size_bytes) {
    uint32_t block_count = size_bytes >> path->medium.block_shift;
    bool is_usable = size_bytes % path_block_bytes(path) == 0 && size_bytes <= TRANSFER_BYTES_MAX;
    return is_usable ? block_count : 0;
}

static size_t limits_page(const struct path *path, uint8_t *page) {
    const struct medium *medium = &path->medium;
    const struct store_layout *layout = &medium->layout;
    uint32_t chunk_blocks = preferred_blocks(path, layout->chunk_bytes);
    page[4] = 0x01; /* WSNZ */
    page[5] = (uint8_t)compare_blocks_max(path);
    put_be16(page + 6, chunk_blocks <= UINT16_MAX ? (uint16_t)chunk_blocks : 0);
    put_be32(page + 8, (uint32_t)(TRANSFER_BYTES_MAX >> medium->block_shift));
    put_be32(page + 12, preferred_blocks(path, layout->stripe_bytes));
    if (path->disk->is_shared)
        put_be64(page + 36, SHARED_WRITE_SAME_BYTES_MAX >> medium->block_shift);
    if (medium->is_thin) {
        put_be32(page + 20, (uint32_t)(UNMAP_BYTES_MAX >> medium->block_shift));
        put_be32(page + 24, UNMAP_DESCRIPTORS_MAX);
        put_be32(page + 28, layout->discard_unit_bytes >> medium->block_shift);
        put_be32(page + 32, layout->discard_alignment_bytes >> medium->block_shift);
        page[32] |= 0x80; /* UGAVALID */
    }
    return LONG_PAGE_BYTES;
}

static size_t provisioning_page(const struct path *path, uint8_t *page) {
    enum { LBPU = 0x80, LBPWS = 0x40, LBPWS10 = 0x20, LBPRZ = 0x04, THIN = 0x02 };
    if (path->medium.is_thin) {
        page[5] = LBPU;
        if (!path->medium.layout.discard_is_a_hint)
            page[5] |= LBPWS | LBPWS10 | LBPRZ;
        page[6] = THIN;
    }
    return 8;
}

static size_t characteristics_page(const struct path *path, uint8_t *page) {
    enum { RATE_NOT_REPORTED, NOT_ROTATING };
    put_be16(page + 4, path->medium.is_rotational ? RATE_NOT_REPORTED : NOT_ROTATING);
    return LONG_PAGE_BYTES;
}

static size_t list_pages(const struct path *path, uint8_t *page);

static const struct {
    uint8_t code;
    size_t (*write)(const struct path *path, uint8_t *page);
} pages[] = {
    {SCSI_VPD_PAGES, list_pages},
    {SCSI_VPD_SERIAL, serial_page},
    {SCSI_VPD_IDENTIFICATION, identification_page},
    {SCSI_VPD_EXTENDED_INQUIRY, extended_page},
    {SCSI_VPD_THIRD_PARTY_COPY, copy_capabilities_page},
    {SCSI_VPD_BLOCK_LIMITS, limits_page},
    {SCSI_VPD_CHARACTERISTICS, characteristics_page},
    {SCSI_VPD_PROVISIONING, provisioning_page},
};

/* Where there is no device, only the list of pages is there. */
static size_t page_count(const struct path *path) {
    return peripheral(path) ? 1 : array_length(pages);
}

static size_t list_pages(const struct path *path, uint8_t *page) {
    size_t count = page_count(path);
    for (size_t i = 0; i < count; i++)
        page[4 + i] = pages[i].code;
    return 4 + count;
}

/* 0 if there is no such page. */
static size_t product_data(const struct path *path, uint8_t code, uint8_t *page) {
    for (size_t i = 0; i < page_count(path); i++) {
        if (pages[i].code != code)
            continue;
        size_t length_bytes = pages[i].write(path, page);
        page[0] = peripheral(path);
        page[1] = code;
        put_be16(page + 2, (uint16_t)(length_bytes - 4));
        return length_bytes;
    }
    return 0;
}

/* A shared disk learns its names and its gateway's number from its store. */
static bool awaits_identity(const struct path *path, const uint8_t *cdb) {
    return cdb[1] && (cdb[2] == SCSI_VPD_SERIAL || cdb[2] == SCSI_VPD_IDENTIFICATION) &&
           path->disk && path->disk->is_shared && !path->medium.serial;
}

void serve_inquiry(struct block_task *task) {
    const uint8_t *cdb = cdb_of(task);
    if (awaits_identity(task->path, cdb)) {
        task_fail(task, SENSE_OFFLINE);
        return;
    }
    uint8_t *reply = task_buffer(task, PAGE_BYTES);
    if (!reply)
        return;
    size_t length_bytes = 0;
    if (cdb[1])
        length_bytes = product_data(task->path, cdb[2], reply);
    else if (!cdb[2])
        length_bytes = standard_data(task, reply);
    if (length_bytes)
        task_reply(task, length_bytes, get_be16(cdb + 3));
    else
        task_fail_cdb(task, 2);
}
