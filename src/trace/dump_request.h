/* How a job is asked to save real tensors, and what it calls them. Requests travel in environment
 * variables: patterns from `record --dump`, or a few ops of one process from `confirm`. */
#ifndef FD_TRACE_DUMP_REQUEST_H
#define FD_TRACE_DUMP_REQUEST_H

#include "base/map.h"
#include "trace/model.h"

#define FD_DUMP_VARIABLE "FIRSTDIFF_DUMP"             /* patterns, one on each line */
#define FD_DUMP_LIMIT_VARIABLE "FIRSTDIFF_DUMP_LIMIT" /* bytes, for the whole run */
#define FD_DUMP_FOLDER "tensors"
#define FD_DUMP_STOPPED_FILE "stopped.txt" /* in that folder: why not all were saved */
#define FD_DEFAULT_DUMP_LIMIT ((uint64_t)1 << 30)

#define FD_CONFIRM_VARIABLE "FIRSTDIFF_CONFIRM"
/* These appear in the rerun's folder. The first says that the job may be ended, and holds what went
 * wrong, if anything. */
#define FD_DONE_FILE "done.txt"
#define FD_REPLAYS_FILE "replays.txt"

typedef enum fd_part {
    FD_PART_OP,
    FD_PART_WAIT,  /* the results of a collective */
    FD_PART_STATE, /* training state, where the op's own tensors show no difference */
    FD_PART_COUNT
} fd_part;

/* Not by serial number, so that it is found even if the rerun has other ops elsewhere. */
typedef struct fd_target {
    uint64_t step;
    uint64_t key;        /* fd_site_key */
    uint64_t occurrence; /* among the step's ops with that key, from 1; 0 if it is not wanted */
    uint64_t digests;    /* the sum over its tensors */
} fd_target;

typedef struct fd_dump_request {
    uint64_t supervisor; /* a process id */
    uint64_t rank;       /* plus 1; 0 for a process that states none */
    uint64_t attempt;    /* plus 1; 0 if there was only one */
    uint64_t replays;
    uint64_t limit; /* in bytes, for each part */
    fd_target targets[FD_PART_COUNT];
} fd_dump_request;

/* Leaves out the stack, which an edit elsewhere in the file would change. */
uint64_t fd_site_key(const fd_site *site);
/* "op", "wait", "state" */
const char *fd_part_name(fd_part part);
const char *fd_part_path(fd_arena *arena, const char *folder, fd_part part);

const char *fd_dump_request_text(fd_arena *arena, const fd_dump_request *request);
bool fd_read_dump_request(const char *text, fd_dump_request *request);

/* Whether an op's file has a name for this access. */
bool fd_is_saved_access(const fd_site *site, uint32_t slot, fd_use use);
/* "input.self", "output.result", and for the next of a list "output.result.1". `counts` starts
 * empty for each op. */
const char *fd_saved_name(fd_arena *arena, fd_map *counts, const fd_site *site, uint32_t slot,
                          fd_use use);

#endif
