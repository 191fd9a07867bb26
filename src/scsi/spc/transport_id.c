#include "block/state/reservations.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define ISID_SEPARATOR ",i,0x"

enum { ID_BYTES_MIN = 24, WITH_ISID = 0x40, ISID_DIGITS = 2 * SCSI_ISID_BYTES };

size_t transport_id_write(uint8_t *bytes, const struct registrant *id) {
    if (id->is_srp) {
        bytes[0] = SCSI_PROTOCOL_ID_SRP;
        memcpy(bytes + 8, id->host_port_id, SCSI_PORT_ID_BYTES);
        return ID_BYTES_MIN;
    }
    char *text = (char *)bytes + 4;
    int length = snprintf(text, NAME_BYTES_MAX, "%s", id->host_name);
    if (!id->any_port_id)
        length += snprintf(text + length, sizeof ISID_SEPARATOR + ISID_DIGITS,
                           ISID_SEPARATOR "%012" PRIx64, get_be64(id->host_port_id) >> 16);
    size_t length_bytes = max_size(4 + round_up((size_t)length + 1, 4), ID_BYTES_MIN);
    bytes[0] = id->any_port_id ? SCSI_PROTOCOL_ID_ISCSI : WITH_ISID | SCSI_PROTOCOL_ID_ISCSI;
    put_be16(bytes + 2, (uint16_t)(length_bytes - 4));
    return length_bytes;
}

static bool read_iscsi_name(const char *text, struct registrant *id) {
    size_t name_length = strlen(text);
    if (!id->any_port_id) {
        const char *separator = strcasestr(text, ISID_SEPARATOR);
        const char *digits = separator ? separator + strlen(ISID_SEPARATOR) : "";
        if (strlen(digits) != ISID_DIGITS ||
            strspn(digits, "0123456789abcdefABCDEF") != ISID_DIGITS)
            return false;
        put_be64(id->host_port_id, strtoull(digits, NULL, 16) << 16);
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
    memset(id->host_port_id, 0, sizeof id->host_port_id);
    memset(id->host_name, 0, sizeof id->host_name);
    id->is_srp = bytes[0] == SCSI_PROTOCOL_ID_SRP;
    id->any_port_id = bytes[0] == SCSI_PROTOCOL_ID_ISCSI;
    if (id->is_srp) {
        memcpy(id->host_port_id, bytes + 8, SCSI_PORT_ID_BYTES);
        (void)snprintf(id->host_name, sizeof id->host_name, "ib.%016" PRIx64 "%016" PRIx64,
                       get_be64(bytes + 8), get_be64(bytes + 16));
        return ID_BYTES_MIN;
    }
    size_t length_bytes = 4U + get_be16(bytes + 2);
    bool is_valid = (bytes[0] & ~WITH_ISID) == SCSI_PROTOCOL_ID_ISCSI && length_bytes % 4 == 0 &&
                    length_bytes <= available_bytes && memchr(bytes + 4, 0, length_bytes - 4) &&
                    read_iscsi_name((const char *)bytes + 4, id);
    return is_valid ? length_bytes : 0;
}
