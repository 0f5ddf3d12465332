/* What every analysis holds, so that one place can release it all. */
#ifndef FD_CAUSE_STUDY_H
#define FD_CAUSE_STUDY_H

#include "align/memory.h"
#include "cause/options.h"
#include "cause/walk.h"

typedef struct fd_study {
    const fd_options *options;
    fd_report *report;
    fd_arena arena;
    fd_run runs[2];
    fd_cohort cohorts[2];
    size_t budget; /* of bytes, for loaded steps */
    fd_walk walk;
    fd_map warned; /* keys of warnings that are given once */
} fd_study;

/* Opens the runs, of which the second may be NULL, and has `analyse` fill the report. */
fd_status fd_run_study(const char *const folders[2], fd_question question,
                       const fd_options *options, void (*analyse)(fd_study *study), fd_report **out,
                       fd_error *error);

/* How many times ranks were started in a run; 0 if nothing was recorded. */
int64_t fd_attempt_count(const fd_run *run);
/* Replaces one side's cohort. */
fd_cohort *fd_study_open(fd_study *study, int side, int64_t attempt);
/* Says in the report what a cohort lacks: ranks, an ending, steps that could not be read. */
void fd_note_gaps(fd_study *study, int side, bool is_last_attempt);

/* Calls `visit` with each step of each attempt of run A, until it returns false. */
void fd_each_step(fd_study *study, bool (*visit)(fd_study *study, int64_t step, void *context),
                  void *context);
/* The first step of any of the cohort's ranks that is `step` or later; INT64_MAX if there is none.
 */
int64_t fd_next_step(const fd_cohort *cohort, int64_t step);

#endif
