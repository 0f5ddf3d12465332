/* The files that a report can be made into, beside its text and its JSON. */
#ifndef FIRSTDIFF_OUTPUTS_H
#define FIRSTDIFF_OUTPUTS_H

#include "firstdiff/diff.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fd_output_kind {
    FD_OUTPUT_HTML = 0,     /* one self-contained page */
    FD_OUTPUT_PERFETTO = 1, /* a timeline, in Chrome's trace event format */
    FD_OUTPUT_EVIDENCE = 2  /* a packet that `firstdiff explain` reads */
} fd_output_kind;

/* Has the analysis gather what this output shows, which it can only do while the runs are open.
 * Without it the output holds the findings alone. */
FD_API void fd_options_output(fd_options *options, fd_output_kind kind);

FD_API fd_status fd_report_write_html(const fd_report *report, FILE *out, fd_error *error);
FD_API fd_status fd_report_write_perfetto(const fd_report *report, FILE *out, fd_error *error);

/* Fails as fd_report_save would for this path, so that a long analysis need not be wasted. */
FD_API fd_status fd_output_check(fd_output_kind kind, const char *path, fd_error *error);
/* The file appears whole or not at all, and is compressed if its name ends in ".gz". It replaces
 * only an empty file or an earlier output of its kind; for any other the status is FD_EXISTS. */
FD_API fd_status fd_report_save(const fd_report *report, fd_output_kind kind, const char *path,
                                fd_error *error);

#ifdef __cplusplus
}
#endif
#endif
