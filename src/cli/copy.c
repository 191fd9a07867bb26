/* A copy passes through a fixed ring of buffers: each is read, then written, then free, in the
 * order of the disk. Holes in the source are never read, and zeros in its data become holes too. */
#include "base/text.h"
#include "cli/copy_end.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SLOT_COUNT = 12, STRETCH_ATTEMPTS_MAX = 8 };
enum { OPTION_FROM_PATH = OPTION_FIRST_AFTER_CLIENT, OPTION_TO_PATH };

#define SLOT_BYTES MIB
#define HOLE_STEP_BYTES GIB          /* so that progress shows */
#define STRETCH_DATA_BYTES (4 * GIB) /* between flushes */
#define PROGRESS_NS (200 * MILLISECOND_NS)

struct slot {
    struct copy_wait wait;
    uint8_t *buffer;
    uint64_t offset_bytes, length_bytes;
    bool is_hole;
};

struct copy {
    struct copy_end from, to;
    struct error error;
    size_t grain_bytes;  /* the smallest hole: whole blocks at both ends */
    uint64_t body_bytes; /* the whole grains; a tail may follow */

    uint64_t planned_bytes, stretch_end_data_bytes;
    uint64_t reads_begun, writes_begun, slots_ended; /* each counts round the ring */
    struct slot slots[SLOT_COUNT];

    uint64_t ended_bytes, data_bytes;
    uint64_t start_ns, shown_ns;
    bool shows_progress;
};

static double seconds_spent(const struct copy *copy) {
    return (double)(monotonic_ns() - copy->start_ns) / (double)SECOND_NS;
}

static void show_progress(struct copy *copy, const char *activity) {
    if (!copy->shows_progress)
        return;
    copy->shown_ns = monotonic_ns();
    uint64_t size_bytes = copy->from.size_bytes;
    (void)fprintf(
        stderr, "\r%s: %u%% of %s, %.0f MiB/s\033[K", activity,
        size_bytes ? (unsigned)(100 * (double)copy->ended_bytes / (double)size_bytes) : 100,
        size_text(size_bytes).text, (double)copy->data_bytes / (double)MIB / seconds_spent(copy));
}

/* ---- One slot ---- */

static uint64_t whole_grains(const struct copy *copy, uint64_t length_bytes) {
    return length_bytes - length_bytes % copy->grain_bytes;
}

static void begin_read(struct copy *copy, struct slot *slot) {
    uint64_t offset_bytes = copy->planned_bytes;
    uint64_t hole_bytes = copy_hole_bytes(&copy->from, offset_bytes);
    slot->is_hole = hole_bytes >= copy->grain_bytes;
    slot->offset_bytes = offset_bytes;
    slot->length_bytes =
        whole_grains(copy, min64(copy->body_bytes - offset_bytes,
                                 slot->is_hole ? min64(hole_bytes, HOLE_STEP_BYTES) : SLOT_BYTES));
    slot->wait.end = &copy->from;
    copy->planned_bytes += slot->length_bytes;
    if (!slot->is_hole)
        copy_read(&slot->wait, slot->buffer, slot->length_bytes, offset_bytes);
}

static bool is_zero(const uint8_t *bytes, size_t length_bytes) {
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, length_bytes - 1) == 0;
}

static void begin_write(struct copy *copy, struct slot *slot) {
    size_t grain_bytes = copy->grain_bytes;
    slot->wait.end = &copy->to;
    if (slot->is_hole) {
        copy_zero(&slot->wait, slot->length_bytes, slot->offset_bytes);
        return;
    }
    for (size_t start = 0, end; start < slot->length_bytes; start = end) {
        bool zeros = is_zero(slot->buffer + start, grain_bytes);
        end = start + grain_bytes;
        while (end < slot->length_bytes && is_zero(slot->buffer + end, grain_bytes) == zeros)
            end += grain_bytes;
        if (zeros)
            copy_zero(&slot->wait, end - start, slot->offset_bytes + start);
        else
            copy_write(&slot->wait, slot->buffer + start, end - start, slot->offset_bytes + start);
        copy->data_bytes += zeros ? 0 : end - start;
    }
}

/* ---- The ring ---- */

static void serve_remote_ends(struct copy *copy, int timeout_ms) {
    struct penstock *remotes[] = {copy->from.remote, copy->to.remote};
    struct pollfd descriptors[array_length(remotes)];
    for (size_t i = 0; i < array_length(remotes); i++)
        descriptors[i] =
            (struct pollfd){remotes[i] ? penstock_descriptor(remotes[i]) : -1, POLLIN, 0};
    poll(descriptors, array_length(descriptors), timeout_ms);
    for (size_t i = 0; i < array_length(remotes); i++)
        if (descriptors[i].revents)
            penstock_poll(remotes[i], 0);
}

static bool stretch_has_more(const struct copy *copy) {
    return copy->planned_bytes < copy->body_bytes &&
           copy->data_bytes < copy->stretch_end_data_bytes;
}

/* Takes each stage one slot further where it can. False if all of them wait. */
static bool advance(struct copy *copy) {
    uint64_t before = copy->reads_begun + copy->writes_begun + copy->slots_ended;
    struct slot *oldest = &copy->slots[copy->slots_ended % SLOT_COUNT];
    if (copy->slots_ended < copy->writes_begun && !oldest->wait.unfinished) {
        copy->ended_bytes += oldest->length_bytes;
        copy->slots_ended++;
    }
    if (copy->reads_begun - copy->slots_ended < SLOT_COUNT && stretch_has_more(copy))
        begin_read(copy, &copy->slots[copy->reads_begun++ % SLOT_COUNT]);
    struct slot *read = &copy->slots[copy->writes_begun % SLOT_COUNT];
    if (copy->writes_begun < copy->reads_begun && !read->wait.unfinished && !copy->error.code) {
        begin_write(copy, read);
        copy->writes_begun++;
    }
    return copy->reads_begun + copy->writes_begun + copy->slots_ended != before;
}

static void copy_body(struct copy *copy) {
    while ((copy->ended_bytes < copy->planned_bytes || stretch_has_more(copy)) &&
           !copy->error.code) {
        serve_remote_ends(copy, advance(copy) ? 0 : -1);
        if (monotonic_ns() - copy->shown_ns >= PROGRESS_NS)
            show_progress(copy, "copying");
    }
}

static bool await(struct copy *copy, const struct copy_wait *wait) {
    while (wait->unfinished)
        serve_remote_ends(copy, -1);
    return !copy->error.code;
}

/* Where the source ends inside a block of the destination, the rest of that block is kept. */
static void copy_tail(struct copy *copy) {
    uint8_t *buffer = copy->slots[0].buffer;
    size_t tail_bytes = copy->from.size_bytes - copy->body_bytes,
           block_bytes = copy->to.block_bytes;
    size_t written_bytes = (tail_bytes + block_bytes - 1) / block_bytes * block_bytes;
    struct copy_wait from = {.end = &copy->from}, to = {.end = &copy->to};
    if (written_bytes > tail_bytes)
        copy_read(&to, buffer, written_bytes, copy->body_bytes);
    if (await(copy, &to))
        copy_read(&from, buffer, tail_bytes, copy->body_bytes);
    if (await(copy, &from) && !(copy->to.is_blank && is_zero(buffer, written_bytes))) {
        copy_write(&to, buffer, written_bytes, copy->body_bytes);
        copy->data_bytes += tail_bytes;
    }
    await(copy, &to);
    copy->ended_bytes += tail_bytes;
}

static void copy_stretch(struct copy *copy) {
    copy->stretch_end_data_bytes = copy->data_bytes + STRETCH_DATA_BYTES;
    /* A target may keep its write cache from a session that has never flushed. */
    if (copy->to.remote && copy->ended_bytes == 0)
        copy_flush(&copy->to);
    copy_body(copy);
    if (!copy->error.code && copy->ended_bytes == copy->body_bytes &&
        copy->body_bytes < copy->from.size_bytes)
        copy_tail(copy);
    if (!copy->error.code) {
        show_progress(copy, "flushing");
        copy_flush(&copy->to);
    }
}

/* A target that was out of reach may have lost power, and with it whatever was not yet flushed. */
static void copy_stretch_safely(struct copy *copy) {
    uint64_t start_bytes = copy->ended_bytes, data_bytes = copy->data_bytes;
    for (int attempt = 0; attempt < STRETCH_ATTEMPTS_MAX; attempt++) {
        copy->to.was_interrupted = false;
        copy_stretch(copy);
        if (copy->error.code || !copy->to.was_interrupted)
            return;
        report_notice("copying again from byte %" PRIu64 ", in case %s lost its cache", start_bytes,
                      copy->to.name);
        copy->planned_bytes = copy->ended_bytes = start_bytes;
        copy->data_bytes = data_bytes;
        copy->from.extent_end_bytes = copy->to.extent_end_bytes = 0;
    }
    fail(&copy->error, ECONNRESET, "the connection to %.400s keeps breaking", copy->to.name);
}

static int transfer(struct copy *copy, uint8_t *buffers) {
    size_t from_block = copy->from.block_bytes, to_block = copy->to.block_bytes;
    copy->grain_bytes = from_block;
    while (copy->grain_bytes < PAGE_BYTES || copy->grain_bytes % to_block)
        copy->grain_bytes += from_block;
    if (copy->grain_bytes > SLOT_BYTES)
        return report_failure(EXIT_FAILURE,
                              "blocks of %zu and %zu bytes do not fit: copy through a file",
                              from_block, to_block);
    copy->body_bytes = whole_grains(copy, copy->from.size_bytes);
    for (size_t i = 0; i < SLOT_COUNT; i++)
        copy->slots[i].buffer = buffers + i * SLOT_BYTES;
    copy->shows_progress = isatty(STDERR_FILENO);
    copy->start_ns = monotonic_ns();

    do
        copy_stretch_safely(copy);
    while (copy->ended_bytes < copy->from.size_bytes && !copy->error.code);
    if (copy->shows_progress)
        (void)fputs("\r\033[K", stderr);
    if (copy->error.code)
        return report_failure(EXIT_FAILURE, "%s; the copy is incomplete", copy->error.message);
    report_notice("copied %s (%s of data) in %.1f s", size_text(copy->from.size_bytes).text,
                  size_text(copy->data_bytes).text, seconds_spent(copy));
    return EXIT_SUCCESS;
}

/* ---- The command ---- */

static void add_path(struct copy_end *end, const char *url) {
    if (end->word_count == array_length(end->words))
        exit_with_usage_error("a disk has at most %zu paths", array_length(end->words));
    end->words[end->word_count++] = url;
}

static void parse(struct copy *copy, struct client_flags *flags, int argc, char **argv) {
    static const struct option options[] = {
        {"from-path", required_argument, NULL, OPTION_FROM_PATH},
        {"to-path", required_argument, NULL, OPTION_TO_PATH},
        CLIENT_OPTIONS,
        LAST_OPTIONS,
    };
    copy->from = copy->to = (struct copy_end){.word_count = 1, .error = &copy->error, .fd = -1};
    for (int option; (option = next_option(&copy_command, argc, argv, options)) != OPTION_END;) {
        if (option == OPTION_FROM_PATH || option == OPTION_TO_PATH)
            add_path(option == OPTION_FROM_PATH ? &copy->from : &copy->to, optarg);
        else
            take_client_option(flags, option, optarg);
    }
    if (argc - optind != 2)
        exit_with_usage_error("copy takes a source and a destination: see 'penstock copy --help'");
    copy->from.words[0] = argv[optind];
    copy->to.words[0] = argv[optind + 1];
}

static int run(int argc, char **argv) {
    struct copy copy = {0};
    struct client_flags flags = {0};
    parse(&copy, &flags, argc, argv);
    uint8_t *buffers = aligned_alloc(PAGE_BYTES, SLOT_COUNT * SLOT_BYTES);
    if (!buffers)
        return report_failure(EXIT_FAILURE, "no memory for the buffers");
    int status = copy_open_source(&copy.from, &flags);
    if (status == EXIT_SUCCESS)
        status = copy_open_destination(&copy.to, &copy.from, &flags);
    if (status == EXIT_SUCCESS)
        status = transfer(&copy, buffers);
    copy.error.code = ECANCELED; /* what closing cancels is no news */
    copy_close(&copy.from);
    copy_close(&copy.to);
    free(buffers);
    return status;
}

const struct command copy_command = {
    .name = "copy",
    .summary = "copy between files, devices and remote disks",
    .help = "Usage: penstock copy [OPTION]... FROM TO\n"
            "Copies a whole file, block device or URL to another, keeping its holes, and flushes.\n"
            "A file is replaced. A disk must be large enough, and keeps what lies past the copy.\n"
            "TO may be - for standard output.\n\n"
            "  --from-path URL            another path to the source, to fail over to; may repeat\n"
            "  --to-path URL              the same for the destination\n" CLIENT_OPTIONS_HELP,
    .run = run,
};
