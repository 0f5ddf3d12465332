/* Reads evidence that was not recorded here into a report. There are three kinds:
 *
 * - OpGuard's packet: text with each rank's first differing call, and the source around it.
 * - OpGuard's timeline: a Chrome trace with every wrapped call of both runs.
 * - A packet of ours, which holds a finished report.
 *
 * Call these under fd_catch_oom. */
#ifndef FD_IMPORT_IMPORT_H
#define FD_IMPORT_IMPORT_H

#include "base/input_stream.h"
#include "model/report.h"

/* What the evidence shows beyond the report's own fields. */
typedef struct fd_import_result {
    bool is_own_packet; /* only then is the report's verdict set */
    bool setups_differ; /* the runs seem to differ in configuration or code */
    bool is_reordered;  /* they ran the same ops in another order */
} fd_import_result;

/* Fills an empty report. `scratch` must last until the input is closed. */
fd_status fd_import_evidence(fd_input_stream *input, fd_arena *scratch, fd_report *report,
                             fd_import_result *result, fd_error *error);
/* Appends the hypotheses that need no catalogue. They point into the report's findings, which must
 * not change afterwards. */
void fd_add_general_hypotheses(fd_report *report, const fd_import_result *result);

#endif
