/* Recognises the files in which hypervisors keep a disk, and which are not its plain bytes. */
#pragma once

#include "base/common.h"

/* The format's name as qemu-img knows it, or NULL. */
const char *image_format_of(const uint8_t first_page[PAGE_BYTES]);
