/* Records every change to the disks, and decides which contents a sector may have. */
#include "sim/model.h"

#include "base/random.h"
#include "sim/check.h"

#include <stdlib.h>
#include <string.h>

enum { NOISE_OFFSETS = 4093, BODY_BYTES = SECTOR_BYTES - sizeof(uint64_t) };
#define NEVER UINT32_MAX

/* The model's clock is `moment`, which advances whenever a change begins or ends. */
struct change {
    uint32_t first_sector, sector_count;
    uint32_t began, ended;
    bool zeroes, may_land;
};

struct model {
    uint32_t moment, change_count, changes_max;
    struct change *changes; /* the first is the blank disk */
    uint32_t *outdated;     /* for each sector: a change that ended before this moment is gone */
};

struct view {
    uint32_t moment, first_sector;
    uint32_t zeroing_change; /* the last one that explained zeros, to try first */
    uint32_t outdated[];
};

static const uint8_t zeros[SECTOR_BYTES];

static const uint8_t *body_for(uint64_t stamp) {
    static uint8_t noise[NOISE_OFFSETS + BODY_BYTES];
    static bool is_made;
    for (size_t i = 0; !is_made && i < sizeof noise; i++)
        noise[i] = (uint8_t)seeded_next(&(struct seeded){i});
    is_made = true;
    return noise + stamp % NOISE_OFFSETS;
}

void sector_fill(uint8_t *bytes, uint32_t sector, uint32_t content) {
    if (content == CONTENT_ZEROS) {
        memset(bytes, 0, SECTOR_BYTES);
        return;
    }
    uint64_t stamp = (uint64_t)content << 32 | sector;
    memcpy(bytes, &stamp, sizeof stamp);
    memcpy(bytes + sizeof stamp, body_for(stamp), BODY_BYTES);
}

uint32_t sector_content(const uint8_t *bytes, uint32_t sector) {
    uint64_t stamp;
    memcpy(&stamp, bytes, sizeof stamp);
    uint32_t content = stamp >> 32;
    if (content == CONTENT_ZEROS)
        return memcmp(bytes, zeros, SECTOR_BYTES) ? CONTENT_GARBLED : CONTENT_ZEROS;
    if ((uint32_t)stamp != sector || memcmp(bytes + sizeof stamp, body_for(stamp), BODY_BYTES))
        return CONTENT_GARBLED;
    return content;
}

struct model *model_create(uint32_t sector_count, uint32_t changes_max) {
    struct model *model = allocate(1, sizeof *model);
    model->changes_max = changes_max + 1;
    model->changes = allocate(model->changes_max, sizeof *model->changes);
    model->outdated = allocate(sector_count, sizeof *model->outdated);
    model_end_change(model, model_begin_change(model, 0, sector_count, true), ENDING_DONE);
    return model;
}

void model_destroy(struct model *model) {
    free(model->changes);
    free(model->outdated);
    free(model);
}

uint32_t model_begin_change(struct model *model, uint32_t first_sector, uint32_t sector_count,
                            bool zeroes) {
    check(model->change_count < model->changes_max, "the model has no room for another change");
    model->changes[model->change_count] =
        (struct change){first_sector, sector_count, ++model->moment, NEVER, zeroes, true};
    return model->change_count++;
}

void model_end_change(struct model *model, uint32_t number, enum ending ending) {
    struct change *change = &model->changes[number];
    change->ended = ending == ENDING_LOST ? NEVER : ++model->moment;
    change->may_land = ending == ENDING_FAILED || ending == ENDING_LOST;
    if (ending != ENDING_DONE)
        return;
    uint32_t *outdated = model->outdated + change->first_sector;
    for (uint32_t i = 0; i < change->sector_count; i++)
        outdated[i] = max32(outdated[i], change->began);
}

static bool covers(const struct change *change, uint32_t sector) {
    return sector - change->first_sector < change->sector_count;
}

static const struct change *writer_of(const struct model *model, uint32_t sector,
                                      uint32_t content) {
    if (content >= model->change_count)
        return NULL;
    const struct change *change = &model->changes[content];
    return covers(change, sector) && !change->zeroes ? change : NULL;
}

void model_check_landing(const struct model *model, uint32_t sector, uint32_t content) {
    uint32_t outdated = model->outdated[sector];
    if (content == CONTENT_ZEROS) {
        for (uint32_t i = model->change_count; i-- > 0;) {
            const struct change *change = &model->changes[i];
            if (covers(change, sector) && change->zeroes && change->may_land &&
                change->ended > outdated)
                return;
        }
        check_failed("sector %u was zeroed, and no request still asks for that", sector);
    }
    const struct change *change = writer_of(model, sector, content);
    check(change, "the store was given bytes for sector %u that nobody wrote there", sector);
    check(change->may_land, "change %u reached sector %u after it was reported over", content,
          sector);
    check(change->ended > outdated, "change %u reached sector %u after a later one", content,
          sector);
}

struct view *model_take_view(struct model *model, uint32_t first_sector, uint32_t sector_count) {
    struct view *view = allocate(1, sizeof *view + sector_count * sizeof view->outdated[0]);
    view->moment = model->moment;
    view->first_sector = first_sector;
    memcpy(view->outdated, model->outdated + first_sector, sector_count * sizeof view->outdated[0]);
    return view;
}

struct view *model_take_view_of(struct model *model, uint32_t number) {
    const struct change *change = &model->changes[number];
    struct view *view = model_take_view(model, change->first_sector, change->sector_count);
    for (uint32_t i = 0; i < change->sector_count; i++)
        view->outdated[i] = change->began;
    return view;
}

static bool may_be_zeros(const struct model *model, struct view *view, uint32_t sector) {
    for (uint32_t tries = 0; tries < model->change_count; tries++) {
        const struct change *change = &model->changes[view->zeroing_change];
        if (covers(change, sector) && change->zeroes &&
            change->ended > view->outdated[sector - view->first_sector])
            return true;
        view->zeroing_change = (view->zeroing_change + 1) % model->change_count;
    }
    return false;
}

static bool was_changing(const struct model *model, const struct view *view, uint32_t sector) {
    for (uint32_t i = model->change_count; i-- > 0;) {
        const struct change *change = &model->changes[i];
        if (covers(change, sector) && (change->ended > view->moment || change->may_land))
            return true;
    }
    return false;
}

void model_check_content(const struct model *model, struct view *view, uint32_t sector,
                         uint32_t content, bool may_tear, const char *observer) {
    if (content == CONTENT_ZEROS && may_be_zeros(model, view, sector))
        return;
    check(content != CONTENT_ZEROS, "%s found zeros in sector %u, which was written", observer,
          sector);
    const struct change *change = writer_of(model, sector, content);
    if (change && change->ended > view->outdated[sector - view->first_sector])
        return;
    check(!change, "%s found the outdated change %u in sector %u", observer, content, sector);
    check(may_tear && was_changing(model, view, sector),
          "%s found bytes in sector %u that nobody wrote there", observer, sector);
}
