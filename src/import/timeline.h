/* Diagnoses from OpGuard's Perfetto export, which holds both runs. */
#ifndef FD_IMPORT_TIMELINE_H
#define FD_IMPORT_TIMELINE_H

#include "base/input_stream.h"
#include "model/report.h"

/* `input` is at the opening bracket. It fills all of the report but the verdict; the testimony must
 * be there already. */
fd_status fd_explain_timeline(fd_input_stream *input, const fd_options *options, fd_report *report,
                              fd_error *error);

#endif
