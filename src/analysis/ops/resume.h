/* Lines a resumed run up with one that never stopped, and names the state that it left behind. */
#ifndef FD_ANALYSIS_OPS_RESUME_H
#define FD_ANALYSIS_OPS_RESUME_H

#include "analysis/analysis.h"

typedef struct fd_resume {
    int64_t step;
    fd_remark lost_optimizer_state; /* FD_NO_REMARK if all was restored */
    fd_remark lost_buffers;
} fd_resume;

/* Shifts run B's steps by the offset that was given, if `may_use_option`, or else is found. */
void fd_line_up_steps(fd_analysis *analysis, fd_rank_trace *trace_a, bool may_use_option,
                      fd_resume *resume);
/* Adds what was lost to the findings that it explains, or else to the warnings. */
void fd_report_resume(fd_report *report, const fd_resume *resume);

#endif
