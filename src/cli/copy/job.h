/* A copy or a comparison, and its two ends. Each end is a local file, device or pipe, or a remote
 * disk or file. A function that fails records why in the job, where the first reason stands. */
#pragma once

#include "cli/client.h"
#include "client/extras.h"

#include <sys/stat.h>

struct copy_end {
    struct copy_job *job;
    const char *operands[CLIENT_PATHS_MAX]; /* a file's name, or URLs */
    size_t operand_count;

    char name[256]; /* for messages: it holds no secret */
    struct penstock *_Atomic remote;
    int fd;
    struct stat status;  /* of a local end, at its opening */
    uint64_t size_bytes; /* of a stream, what has been read */
    uint32_t block_bytes;
    bool is_stream;      /* a pipe or a character device: read or written in order */
    bool is_file;        /* here or on NFS, as opposed to a disk */
    unsigned unfinished; /* requests */
    uint64_t timeout_ns; /* of a remote end */

    /* The last extent that was looked up. An end is read forwards, so its start does not matter. */
    bool extent_is_hole;
    uint64_t extent_end_bytes;

    /* A source. */
    char version[64];  /* of an NFS file or a block device, at its opening */
    bool has_writer;   /* a write through a mapping may not show, so it must be read twice */
    bool awaits_input; /* a read of this stream could block */

    /* A destination. */
    bool is_output;           /* it is the standard output */
    bool is_partial;          /* a new file, which reads as zeros and does not have its name yet */
    bool replaces;            /* it will take the name from another file */
    bool rename_is_uncertain; /* it may or may not have taken that name */
    bool may_have_lost_cache; /* the library has reported a lost connection or a power-on */
    uint64_t written_back_bytes;
    int old_fd; /* of the existing file, which is locked and claimed; or -1 */
    int directory_fd;
    char file_name[NAME_MAX + 1];
    /* Its token and partial name are used for a local file too. */
    struct nfs_path_operation path_operation;
};

struct copy_job {
    struct client_flags flags;
    struct copy_end from, to;
    struct error error;
    int failure_status;

    size_t granule_bytes; /* the smallest hole: whole blocks at both ends */
    uint64_t rate_bytes;  /* to read in a second, or 0 */
    uint64_t next_read_ns;

    /* See progress.c. */
    enum { PROGRESS_NONE, PROGRESS_ON_TERMINAL, PROGRESS_IN_JSON } progress;
    const char *activity;
    uint64_t done_bytes, data_bytes, start_ns, printed_ns;
};

/* ---- job.c ---- */

/* From here on, a signal that asks the program to end makes the job fail. */
void copy_job_init(struct copy_job *job);
void copy_job_close(struct copy_job *job);
void copy_close_remote(struct copy_end *end); /* if it has a handle */

bool copy_may_continue(struct copy_job *job); /* neither failed nor interrupted */

/* These return false. copy_refuse is for a mistake in the command. */
bool copy_fail(struct copy_job *job, int code, const char *format, ...) PRINTF_LIKE(3);
bool copy_refuse(struct copy_job *job, const char *format, ...) PRINTF_LIKE(2);
bool copy_fail_errno(struct copy_end *end, const char *action);

/* Blocks those signals for good, before a step that must not be cut short. False if one has come.
 */
bool copy_block_signals(struct copy_job *job);

/* If a signal made the job fail, ends the program as that signal would have. */
void copy_reraise_signal(void);

/* Lets the remote ends work, waiting at most that long for something to happen. True if `fd`, which
 * may be -1, has the `events`. */
bool copy_wait(struct copy_job *job, uint64_t wait_ns, int fd, short events);
bool copy_drain(struct copy_end *end); /* until it has no request left, or the job fails */

/* ---- progress.c ---- */

void copy_begin_activity(struct copy_job *job, const char *activity);
void copy_show_progress(struct copy_job *job); /* if it is time */
void copy_end_progress(struct copy_job *job);
double copy_seconds(const struct copy_job *job);

/* ---- open.c ---- */

bool copy_open_source(struct copy_end *end);
bool copy_open_destination(struct copy_end *end, bool in_place);
bool copy_choose_granule(struct copy_job *job);

/* ---- changes.c ---- */

void copy_watch_source(struct copy_end *end); /* before it is read */
bool copy_source_is_unchanged(struct copy_end *end);
bool copy_fail_for_change(struct copy_end *end);

/* Whether a program has it open for writing: 0, EAGAIN if one has, or another code if unknown. */
int copy_test_for_writers(int fd);

/* ---- remote.c ---- */

/* Both replace the end's handle, return the library's result, and record no failure. */
int copy_open_remote(struct copy_end *end, bool read_only);
int copy_run_path_operation(struct copy_end *end, enum nfs_intent intent);

bool copy_check_open(struct copy_end *end, int result); /* records one from such a result */

/* Opens an NFS file that nobody else is using. Returns like copy_run_path_operation. */
int copy_claim_nfs(struct copy_end *end);
bool copy_begin_nfs_replacement(struct copy_end *end, uint64_t size_bytes);
bool copy_publish_nfs(struct copy_end *end);
void copy_abandon_nfs(struct copy_end *end);

/* ---- replace.c ---- */

/* For a local file; `old_fd` is the one that it replaces, if any. */
bool copy_begin_replacement(struct copy_end *end, uint64_t size_bytes);
bool copy_publish(struct copy_end *end);
void copy_abandon(struct copy_end *end);

#define NAME_TAKEN_FORMAT "another program has made or changed %s meanwhile"
#define IN_PLACE_ADVICE "--in-place overwrites it instead, but a failure then leaves it damaged"

/* ---- io.c ---- */

/* Counts unfinished requests on one end. A local request is over when its call returns. */
struct copy_requests {
    struct copy_end *end;
    unsigned unfinished;
};

void copy_read(struct copy_requests *requests, uint8_t *buffer, size_t length_bytes,
               uint64_t offset_bytes);
size_t copy_read_stream(struct copy_end *end, uint8_t *buffer,
                        size_t length_bytes); /* short at the end */
void copy_write(struct copy_requests *requests, const uint8_t *buffer, size_t length_bytes,
                uint64_t offset_bytes);
void copy_zero(struct copy_requests *requests, uint64_t length_bytes, uint64_t offset_bytes);
bool copy_flush(struct copy_end *end);
bool copy_check_remote(struct copy_end *end, int result);

/* How many bytes from the offset on are known to be a hole. */
uint64_t copy_hole_bytes(struct copy_end *end, uint64_t offset_bytes);
