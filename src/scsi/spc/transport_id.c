#include "scsi/spc/transport_id.h"

#include "scsi/command/command.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define ISID_SEPARATOR ",i,0x"

enum { ID_BYTES_MIN = 24, WITH_ISID = 0x40, ISID_DIGITS = 2 * SCSI_ISID_BYTES };

size_t transport_id_write(uint8_t *bytes, const struct registrant *id) {
    /* SPC has no TransportID for a host that does not speak SCSI. It gets the shortest form, which
     * a reader can skip without knowing the protocol. */
    if (id->kind != SCSI_ISCSI_KIND) {
        bytes[0] = registrant_is_srp(id) ? SCSI_PROTOCOL_ID_SRP : SCSI_PROTOCOL_ID_NONE;
        memcpy(bytes + 8, id->id, SCSI_PORT_ID_BYTES);
        return ID_BYTES_MIN;
    }
    char *text = (char *)bytes + 4;
    int length = snprintf(text, NAME_BYTES_MAX, "%s", id->host_name);
    if (!id->any_id)
        length += snprintf(text + length, sizeof ISID_SEPARATOR + ISID_DIGITS,
                           ISID_SEPARATOR "%012" PRIx64, get_be64(id->id) >> 16);
    size_t length_bytes = max_size(4 + round_up((size_t)length + 1, 4), ID_BYTES_MIN);
    bytes[0] = id->any_id ? SCSI_PROTOCOL_ID_ISCSI : WITH_ISID | SCSI_PROTOCOL_ID_ISCSI;
    put_be16(bytes + 2, (uint16_t)(length_bytes - 4));
    return length_bytes;
}

static bool read_iscsi_name(const char *text, struct registrant *id) {
    size_t name_length = strlen(text);
    if (!id->any_id) {
        const char *separator = strcasestr(text, ISID_SEPARATOR);
        const char *digits = separator ? separator + strlen(ISID_SEPARATOR) : "";
        if (strlen(digits) != ISID_DIGITS ||
            strspn(digits, "0123456789abcdefABCDEF") != ISID_DIGITS)
            return false;
        put_be64(id->id, strtoull(digits, NULL, 16) << 16);
        name_length = (size_t)(separator - text);
    }
    if (!name_length || name_length >= NAME_BYTES_MAX)
        return false;
    for (size_t i = 0; i < name_length; i++)
        id->host_name[i] = (char)tolower((unsigned char)text[i]);
    return true;
}

size_t transport_id_read(const uint8_t *bytes, size_t available_bytes, struct registrant *id) {
    if (available_bytes < ID_BYTES_MIN)
        return 0;
    memset(id->id, 0, sizeof id->id);
    memset(id->host_name, 0, sizeof id->host_name);
    id->kind = bytes[0] == SCSI_PROTOCOL_ID_SRP ? SCSI_SRP_KIND : SCSI_ISCSI_KIND;
    id->any_id = bytes[0] == SCSI_PROTOCOL_ID_ISCSI;
    if (registrant_is_srp(id)) {
        memcpy(id->id, bytes + 8, SCSI_PORT_ID_BYTES);
        (void)snprintf(id->host_name, sizeof id->host_name, "ib.%016" PRIx64 "%016" PRIx64,
                       get_be64(bytes + 8), get_be64(bytes + 16));
        return ID_BYTES_MIN;
    }
    size_t length_bytes = 4U + get_be16(bytes + 2);
    if ((bytes[0] & ~WITH_ISID) != SCSI_PROTOCOL_ID_ISCSI || length_bytes % 4 ||
        length_bytes > available_bytes)
        return 0;
    bool is_terminated = memchr(bytes + 4, 0, length_bytes - 4);
    return is_terminated && read_iscsi_name((const char *)bytes + 4, id) ? length_bytes : 0;
}
