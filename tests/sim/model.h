/* What the disks may hold. Requests overlap freely, so a sector may have several right answers: any
 * change to it that had not ended before a later, successful one began.
 *
 * Every sector that is written spells out its change and its place, in a stamp followed by bytes
 * that depend on the stamp. All disks share one range of sector numbers.
 */
#pragma once

#include "base/common.h"

enum { SECTOR_BYTES = 512 };

/* A sector's content is named by the change that wrote it, or by one of these. */
#define CONTENT_ZEROS 0
#define CONTENT_GARBLED UINT32_MAX

void sector_fill(uint8_t *bytes, uint32_t sector, uint32_t content);
uint32_t sector_content(const uint8_t *bytes, uint32_t sector);

enum ending {
    ENDING_DONE,
    ENDING_ABORTED, /* any part may have landed, and no more will */
    ENDING_FAILED,  /* the rest may still land, but not on top of a later change */
    ENDING_LOST,    /* the rest may land at any time */
};

struct model *model_create(uint32_t sector_count, uint32_t changes_max);
void model_destroy(struct model *model);

/* Returns the change's number, which is also the content of what it writes unless it zeroes. */
uint32_t model_begin_change(struct model *model, uint32_t first_sector, uint32_t sector_count,
                            bool zeroes);
void model_end_change(struct model *model, uint32_t number, enum ending ending);

/* Checks that a store may be given this content now. */
void model_check_landing(const struct model *model, uint32_t sector, uint32_t content);

/* A view records which changes had already been overwritten, in a range of sectors, at one moment.
 * A read that begins then may return none of them. Release it with free. */
struct view *model_take_view(struct model *model, uint32_t first_sector, uint32_t sector_count);

/* The same, as if this change alone had succeeded. */
struct view *model_take_view_of(struct model *model, uint32_t number);

/* Checks content that `observer` saw at some time since the view was taken. With `may_tear`,
 * a sector that was being changed meanwhile may be garbled. */
void model_check_content(const struct model *model, struct view *view, uint32_t sector,
                         uint32_t content, bool may_tear, const char *observer);
