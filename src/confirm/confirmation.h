/* Puts one finding to the test of real tensors. The command plans, has each run run again, and
 * then judges; the reports are written from what that leaves here. All of it runs under
 * fd_catch_oom. */
#ifndef FD_CONFIRM_CONFIRMATION_H
#define FD_CONFIRM_CONFIRMATION_H

#include "base/assert.h"
#include "confirm/elements.h"
#include "confirm/rerun_command.h"
#include "model/report.h"
#include "trace/dump_request.h"
#include "trace/safetensors.h"

/* A tensor that the trace says an op has. */
typedef struct fd_expected {
    const char *name; /* in the op's file */
    const fd_layout *layout;
    uint64_t storage;
    uint64_t digest;
    bool has_digest;
    bool is_input;
    uint64_t saved_digest;
    bool matches_trace; /* the rerun's is the trace's */
} fd_expected;

/* An op that a rerun is to save. */
typedef struct fd_saved_op {
    const fd_site *site; /* NULL if this part is not wanted */
    int64_t step;
    uint64_t serial;
    bool draws;
    FD_VECTOR(fd_expected) tensors;
    const char *path; /* once it is saved */
    fd_safetensors_file saved;
} fd_saved_op;

typedef enum fd_rerun_result {
    FD_NOT_RERUN,
    FD_REPRODUCED,
    FD_SAME_INPUTS, /* and other results */
    FD_DEVIATED,
    FD_NOT_REACHED,
    FD_NOT_SAVED /* for want of room */
} fd_rerun_result;

typedef struct fd_rerun {
    fd_run run; /* as it was recorded */
    const fd_process *process;
    fd_saved_op saved_ops[FD_PART_COUNT];
    fd_dump_request dump_request;
    fd_rerun_command launch;

    const char *folder; /* the command fills these two */
    const char *ending; /* "exited with status 1"; NULL if we stopped it */
    fd_run repeated;
    fd_rerun_result result;
    bool departs_early;      /* before the finding's op */
    bool has_other_setup;    /* its sources or settings are not the trace's */
    const char *explanation; /* sentences */
    uint64_t replays;
    uint64_t distinct_replays;
} fd_rerun;

typedef struct fd_comparison {
    const char *title;
    fd_part part;
    int only_side; /* the run whose op is compared before and after; -1 for A against B */
    const char *names[2];
    const fd_tensor *tensors[2];
    fd_discrepancy found;
} fd_comparison;

typedef enum fd_replay_verdict {
    FD_NOT_REPLAYED,
    FD_NONDETERMINISTIC_KERNEL,
    FD_ANOTHER_KERNEL,
    FD_ONE_OFF_FAULT,
    FD_UNSETTLED
} fd_replay_verdict;

/* All zeros is an empty one. */
typedef struct fd_confirmation {
    fd_arena arena;
    const fd_report *report;
    const fd_finding *finding; /* NULL if there is nothing to confirm */
    fd_rerun reruns[2];
    fd_step steps[2]; /* scratch */

    fd_verdict verdict;
    const char *summary;
    const char *folder; /* or NULL */
    FD_VECTOR(fd_comparison) comparisons;
    fd_replay_verdict replay_verdict;
    const char *replay_explanation; /* NULL unless the cause is `operator` */
    const char *script;             /* or NULL */
    fd_strings notes;
} fd_confirmation;

/* Chooses what each rerun is to save. A run that need not run again is left with no op to save. */
fd_status fd_plan_reruns(fd_confirmation *confirmation, uint64_t replays, fd_error *error);
fd_status fd_judge_reruns(fd_confirmation *confirmation, fd_error *error);
/* Writes the stand-alone script that runs an `operator` finding's op on its saved inputs, if a
 * rerun has described the call: a copy of `template` with the op's name filled in. It sets
 * `script`. */
fd_status fd_write_script(fd_confirmation *confirmation, const char *template, fd_error *error);
void fd_confirmation_free(fd_confirmation *confirmation);

void fd_write_confirmation_text(const fd_confirmation *confirmation, fd_arena *arena, FILE *out,
                                bool colour);
void fd_write_confirmation_json(const fd_confirmation *confirmation, fd_arena *arena, FILE *out);

static inline bool fd_is_planned(const fd_rerun *rerun) {
    return rerun->saved_ops[FD_PART_OP].site || rerun->saved_ops[FD_PART_STATE].site;
}

static inline char fd_rerun_letter(const fd_confirmation *confirmation, const fd_rerun *rerun) {
    FD_ASSERT(rerun == &confirmation->reruns[0] || rerun == &confirmation->reruns[1]);
    return rerun == &confirmation->reruns[0] ? 'A' : 'B';
}

/* From 1. */
static inline size_t fd_finding_number(const fd_confirmation *confirmation) {
    return (size_t)(confirmation->finding - confirmation->report->findings.items) + 1;
}

/* The rest is shared by the files of this folder. */

/* Into `steps[slot]`, in place of what that held. */
fd_status fd_load_scratch_step(fd_confirmation *confirmation, int slot, const fd_process *process,
                               const fd_step_entry *entry, fd_error *error);
/* NULL if the run has none. */
const fd_process *fd_process_at(const fd_run *run, int64_t rank, int64_t attempt);
const fd_expected *fd_expected_named(const fd_saved_op *saved_op, const char *name);
/* Whether both runs have this part, as the same op, so that its tensors pair by name. */
bool fd_is_same_op(const fd_confirmation *confirmation, fd_part part);
/* "aten::mm", "gradient up.weight" */
const char *fd_site_title(fd_arena *arena, const fd_site *site);
/* Opens what the rerun saved, and says whether that is what its trace holds. */
fd_status fd_verify_rerun(fd_confirmation *confirmation, fd_rerun *rerun, fd_error *error);
void fd_judge_replays(fd_confirmation *confirmation);

#endif
