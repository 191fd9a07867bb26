/* The signatures of the image formats. */
#include "store/image_format.h"

#include <string.h>

#define SIGNATURE(text) text, sizeof(text) - 1

const char *image_format_of(const uint8_t first_page[PAGE_BYTES]) {
    static const struct {
        const char *name;
        size_t offset_bytes;
        const char *signature;
        size_t length_bytes;
    } formats[] = {
        {"qcow2", 0, SIGNATURE("QFI\xfb\0\0\0")},
        {"qed", 0, SIGNATURE("QED\0")},
        {"vmdk", 0, SIGNATURE("KDMV")},
        {"vmdk", 0, SIGNATURE("# Disk DescriptorFile")},
        {"vhdx", 0, SIGNATURE("vhdxfile")},
        {"parallels", 0, SIGNATURE("WithoutFreeSpace")},
        {"parallels", 0, SIGNATURE("WithouFreSpacExt")},
        {"vpc", 0, SIGNATURE("conectix")},
        {"vdi", 64, SIGNATURE("\x7f\x10\xda\xbe")},
    };
    for (size_t index = 0; index < array_length(formats); index++)
        if (memcmp(first_page + formats[index].offset_bytes, formats[index].signature,
                   formats[index].length_bytes) == 0)
            return formats[index].name;
    return NULL;
}
