/* Validates what a disk or a subsystem tells hosts about itself: labels and identifiers. */
#include "base/bytes.h"
#include "config/validate/parts.h"

#include <stdio.h>
#include <strings.h>

/* A designator in VPD page 0x83 (SPC-4, 7.8.6). */
enum {
    DESIGNATOR_HEADER_BYTES = 4,
    DESIGNATOR_VALUE_BYTES_MAX = 252,
    CODE_SET_BINARY = 1,
    CODE_SET_ASCII = 2,
    TYPE_T10 = 1,
    TYPE_NAA = 3,
    TYPE_LU_GROUP = 6,
};

static bool read_label(const struct setting *setting, size_t characters_max, const char **label,
                       struct error *error) {
    *label = setting->text;
    if (!setting->text)
        return true;
    size_t length = 0;
    while (setting->text[length] >= ' ' && setting->text[length] <= '~')
        length++;
    if (setting->text[length] == '\0' && length <= characters_max)
        return true;
    char expected[64];
    (void)snprintf(expected, sizeof expected, "at most %zu printable ASCII characters",
                   characters_max);
    return setting_refuse(setting, expected, error);
}

/* Returns its length in bytes, or 0. */
static size_t read_naa(const struct setting *setting, uint8_t *naa, struct error *error) {
    size_t length_bytes = parse_hexadecimal(setting->text, naa, DISK_NAA_BYTES_MAX);
    unsigned type = naa[0] >> 4;
    if (length_bytes == 16 && type == 6)
        return length_bytes;
    if (length_bytes == 8 && (type == 2 || type == 3 || type == 5))
        return length_bytes;
    setting_refuse(
        setting, "32 hexadecimal digits that start with 6, or 16 that start with 2, 3 or 5", error);
    return 0;
}

static size_t read_t10(const struct config_designator *written, uint8_t *value,
                       struct error *error) {
    const char *text = NULL;
    if (!read_label(&written->t10, DESIGNATOR_VALUE_BYTES_MAX, &text, error))
        return 0;
    uint32_t length_bytes = (uint32_t)strlen(written->t10.text);
    memcpy(value, text, length_bytes);
    if (!setting_number(&written->bytes, length_bytes, DESIGNATOR_VALUE_BYTES_MAX, &length_bytes,
                        error))
        return 0;
    return length_bytes;
}

static bool encode_designator(const struct config_designator *written, uint8_t *descriptor,
                              struct error *error) {
    uint8_t *value = descriptor + DESIGNATOR_HEADER_BYTES;
    uint16_t group = 0;
    if (!!written->naa.text + !!written->t10.text + !!written->lu_group.text != 1 ||
        (written->bytes.text && !written->t10.text))
        return fail_at(error, &written->place,
                       "a designator needs exactly one of naa, t10 and lu_group, and only t10 "
                       "takes bytes");
    descriptor[0] = written->t10.text ? CODE_SET_ASCII : CODE_SET_BINARY;
    if (written->t10.text) {
        descriptor[1] = TYPE_T10;
        descriptor[3] = (uint8_t)read_t10(written, value, error);
    } else if (written->naa.text) {
        descriptor[1] = TYPE_NAA;
        descriptor[3] = (uint8_t)read_naa(&written->naa, value, error);
    } else if (setting_number16(&written->lu_group, 0, UINT16_MAX, &group, error)) {
        descriptor[1] = TYPE_LU_GROUP;
        descriptor[3] = sizeof(uint32_t);
        put_be32(value, group);
    }
    return descriptor[3] != 0;
}

static bool read_designators(struct validation *validation, struct config_disk *disk) {
    struct error *error = validation->error;
    size_t count = disk->designators_count;
    if (count == 0)
        return true;
    if (disk->kind == DISK_PASSTHROUGH || disk->naa.text)
        return fail_at(error, &disk->designators[0].place,
                       "designators cannot stand beside naa or passthrough; remove one");
    if (!within_limit(validation, disk->designators, count, CONFIG_DESIGNATORS_MAX, "designators"))
        return false;
    uint8_t *next = arena_array(validation->config->arena, count,
                                DESIGNATOR_HEADER_BYTES + DESIGNATOR_VALUE_BYTES_MAX);
    if (!next)
        return fail_for_memory(error);
    disk->options.designators = next;
    size_t naa_bytes = 0;
    for (size_t index = 0; index < count; index++) {
        if (!encode_designator(&disk->designators[index], next, error))
            return false;
        /* Hosts name a disk by its longest NAA. */
        if (next[1] == TYPE_NAA && next[3] > naa_bytes) {
            naa_bytes = next[3];
            disk->naa = disk->designators[index].naa;
        }
        next += DESIGNATOR_HEADER_BYTES + next[3];
    }
    disk->options.designator_bytes = (size_t)(next - disk->options.designators);
    return true;
}

/* Takes the forms in which Linux shows one: with dashes or spaces, or after "uuid." or "eui.". */
static bool read_unique_id(const struct setting *setting, uint8_t *id, size_t id_bytes,
                           struct error *error) {
    static const uint8_t zeros[sizeof(struct disk_unique_ids)];
    const char *text = setting->text;
    char digits[64] = "";
    if (!text)
        return true;
    if (strncasecmp(text, "uuid.", 5) == 0 || strncasecmp(text, "eui.", 4) == 0)
        text = strchr(text, '.') + 1;
    for (size_t length = 0; *text && length + 1 < sizeof digits; text++)
        if (*text != '-' && *text != ' ')
            digits[length++] = *text;
    if (!*text && parse_hexadecimal(digits, id, id_bytes) == id_bytes &&
        memcmp(id, zeros, id_bytes) != 0)
        return true;
    char expected[64];
    (void)snprintf(expected, sizeof expected, "%zu hexadecimal digits, not all zero", 2 * id_bytes);
    return setting_refuse(setting, expected, error);
}

static bool read_unique_ids(struct config_disk *disk, struct error *error) {
    struct disk_unique_ids *ids = &disk->options.unique_ids;
    return read_unique_id(&disk->uuid, ids->uuid, sizeof ids->uuid, error) &&
           read_unique_id(&disk->nguid, ids->nguid, sizeof ids->nguid, error) &&
           read_unique_id(&disk->eui64, ids->eui64, sizeof ids->eui64, error);
}

bool validate_identity(struct validation *validation, struct config_disk *disk) {
    struct error *error = validation->error;
    struct block_disk_options *options = &disk->options;
    return read_label(&disk->vendor, DISK_VENDOR_CHARACTERS, &options->vendor, error) &&
           read_label(&disk->product, DISK_PRODUCT_CHARACTERS, &options->product, error) &&
           read_label(&disk->revision, DISK_REVISION_CHARACTERS, &options->revision, error) &&
           read_label(&disk->serial, DISK_SERIAL_CHARACTERS_MAX, &options->serial, error) &&
           setting_flag(&disk->serial_nul, &options->serial_ends_in_nul, error) &&
           read_designators(validation, disk) && read_unique_ids(disk, error) &&
           (!disk->naa.text || read_naa(&disk->naa, options->naa, error) != 0);
}

static bool read_oui(const struct setting *setting, uint32_t *oui, struct error *error) {
    uint8_t bytes[3];
    if (!setting->text)
        return true;
    if (parse_hexadecimal(setting->text, bytes, sizeof bytes) != sizeof bytes)
        return setting_refuse(setting, "6 hexadecimal digits", error);
    *oui = get_be24(bytes);
    return true;
}

bool validate_subsystem_identity(struct config_target *subsystem, struct error *error) {
    struct nvme_subsystem *nvme = &subsystem->nvme;
    return read_label(&subsystem->serial, NVME_SERIAL_CHARACTERS, &nvme->serial, error) &&
           read_label(&subsystem->model, NVME_MODEL_CHARACTERS, &nvme->model, error) &&
           read_label(&subsystem->firmware, NVME_FIRMWARE_CHARACTERS, &nvme->firmware, error) &&
           read_oui(&subsystem->ieee_oui, &nvme->ieee_oui, error) &&
           setting_number16(&subsystem->first_controller_id, 1, NVME_CONTROLLER_ID_MAX,
                            &nvme->first_controller_id, error) &&
           setting_number16(&subsystem->last_controller_id,
                            (uint16_t)max32(nvme->first_controller_id, 1), NVME_CONTROLLER_ID_MAX,
                            &nvme->last_controller_id, error);
}
