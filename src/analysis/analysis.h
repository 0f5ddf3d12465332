/* What every analysis holds, so that one place can release it all. */
#ifndef FD_ANALYSIS_ANALYSIS_H
#define FD_ANALYSIS_ANALYSIS_H

#include "analysis/ops/walk.h"
#include "graph/step_cache.h"
#include "model/options.h"

typedef struct fd_analysis {
    const fd_options *options;
    fd_report *report;
    fd_arena arena;
    fd_run runs[2];
    fd_run_view run_views[2];
    size_t budget; /* of bytes, for loaded steps */
    fd_walk walk;
    fd_map warned; /* keys of warnings that are given once */
} fd_analysis;

/* Opens the runs, of which the second may be NULL, and has `analyse` fill the report. */
fd_status fd_run_analysis(const char *const folders[2], fd_question question,
                          const fd_options *options, void (*analyse)(fd_analysis *analysis),
                          fd_report **out, fd_error *error);

/* How many times ranks were started in a run; 0 if nothing was recorded. */
int64_t fd_attempt_count(const fd_run *run);
/* Replaces one side's run view. */
fd_run_view *fd_open_attempt(fd_analysis *analysis, int side, int64_t attempt);
/* Says in the report what a run view lacks: ranks, an ending, steps that could not be read. */
void fd_note_gaps(fd_analysis *analysis, int side, bool is_last_attempt);

/* Calls `visit` with each step of each attempt of run A, until it returns false. */
void fd_each_step(fd_analysis *analysis,
                  bool (*visit)(fd_analysis *analysis, int64_t step, void *context), void *context);
/* The first step of any of the run view's ranks that is `step` or later; INT64_MAX if there is
 * none.
 */
int64_t fd_next_step(const fd_run_view *run_view, int64_t step);

#endif
