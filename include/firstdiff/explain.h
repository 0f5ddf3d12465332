/* Diagnoses runs that cannot be recorded again, from the evidence that is left of them. */
#ifndef FIRSTDIFF_EXPLAIN_H
#define FIRSTDIFF_EXPLAIN_H

#include "firstdiff/diff.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Reads an evidence packet, its bare observations or an OpGuard timeline; "-" is standard input.
 * `options` may be NULL. On success the caller frees `*out` with fd_report_free. */
FD_API fd_status fd_explain(const char *path, const fd_options *options, fd_report **out,
                            fd_error *error);

/* Writes a packet that fd_explain reads back to the same findings. It quotes the environment and
 * the source if the analysis was given fd_options_output(options, FD_OUTPUT_EVIDENCE). */
FD_API fd_status fd_report_write_evidence(const fd_report *report, FILE *out, fd_error *error);

#ifdef __cplusplus
}
#endif
#endif
