/* Copies a timeline's ops into a report, which outlives it. */
#ifndef FD_IMPORT_TIMELINE_CALLS_H
#define FD_IMPORT_TIMELINE_CALLS_H

#include "import/call.h"
#include "import/timeline_model.h"

/* Its tensors last only as long as the timeline. */
fd_seen_call fd_call_of_op(fd_report *report, const fd_timeline *timeline, const fd_lane *lane,
                           const fd_timed_op *op);
const fd_location *fd_location_of_op(fd_report *report, const fd_timeline *timeline,
                                     const fd_lane *lane, const fd_timed_op *op);
/* "op 12 (matmul at model.py:40)" */
const char *fd_title_of_op(fd_report *report, const fd_timeline *timeline, const fd_timed_op *op);
/* "run1/package/file.py:40" */
const char *fd_cite_op(fd_report *report, const fd_timeline *timeline, const fd_lane *lane,
                       const fd_timed_op *op);

#endif
