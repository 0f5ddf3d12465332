/* Compares two recorded runs. */
#ifndef FIRSTDIFF_DIFF_H
#define FIRSTDIFF_DIFF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "firstdiff/error.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are the command's exit statuses. */
typedef enum fd_verdict { FD_IDENTICAL = 0, FD_DIVERGED = 1, FD_INCONCLUSIVE = 2 } fd_verdict;

typedef struct fd_report fd_report;

/* Opaque, so that options can be added without breaking callers. */
typedef struct fd_options fd_options;

/* NULL if memory has run out. */
FD_API fd_options *fd_options_new(void);
FD_API void fd_options_free(fd_options *options);
/* Training state within this relative error counts as the same. */
FD_API fd_status fd_options_tolerance(fd_options *options, double tolerance, fd_error *error);
/* Lets rounding pass, and nothing else. It is the default where ops cannot be paired. */
FD_API void fd_options_auto_tolerance(fd_options *options);
/* Step s of B is step s + offset of A. Without it, the offset is found from the parameters. */
FD_API void fd_options_offset(fd_options *options, int64_t offset);
/* Compares modules' outputs and training state, and pairs no ops, as if the layouts differed. */
FD_API void fd_options_boundaries(fd_options *options);
/* Pairs the parameters and modules that a file lists, one of run A and one of run B on each line,
 * in place of those that their values would pair. It implies fd_options_boundaries. */
FD_API fd_status fd_options_map(fd_options *options, const char *path, fd_error *error);
/* Leaves out state, modules, ops and `file:line` places that match a shell pattern. */
FD_API fd_status fd_options_ignore(fd_options *options, const char *pattern, fd_error *error);
FD_API void fd_options_progress(fd_options *options,
                                void (*progress)(void *context, uint64_t done, uint64_t total),
                                void *context);

/* `options` may be NULL. On success the caller frees `*out` with fd_report_free. */
FD_API fd_status fd_diff(const char *run_a, const char *run_b, const fd_options *options,
                         fd_report **out, fd_error *error);
/* Finds accesses in one run that overlap a collective in flight, or work on another CUDA stream
 * that nothing has waited for. FD_DIVERGED means a race. */
FD_API fd_status fd_races(const char *run, const fd_options *options, fd_report **out,
                          fd_error *error);
/* Compares one run's sampler with its trainer, token by token. FD_DIVERGED means a fault. */
FD_API fd_status fd_rollouts(const char *run, const fd_options *options, fd_report **out,
                             fd_error *error);
/* Finds where the first NaN or Inf that reaches training state is made. FD_DIVERGED means one. */
FD_API fd_status fd_first_nan(const char *run, const fd_options *options, fd_report **out,
                              fd_error *error);
/* Finds the spikes in one run's loss and gradients, and follows each back to the first tensor that
 * left its own history. It also reports what fd_first_nan does. FD_DIVERGED means either. */
FD_API fd_status fd_spikes(const char *run, const fd_options *options, fd_report **out,
                           fd_error *error);

FD_API fd_verdict fd_report_verdict(const fd_report *report);
FD_API size_t fd_report_finding_count(const fd_report *report);
FD_API fd_status fd_report_write_text(const fd_report *report, FILE *out, bool colour,
                                      fd_error *error);
FD_API fd_status fd_report_write_json(const fd_report *report, FILE *out, fd_error *error);
FD_API void fd_report_free(fd_report *report);

#ifdef __cplusplus
}
#endif
#endif
