/* Finds parameters that ranks of one run should agree on, and do not. */
#ifndef FIRSTDIFF_REPLICAS_H
#define FIRSTDIFF_REPLICAS_H

#include "firstdiff/diff.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These three overrule what fd_replicas works out. The last pattern that matches a name counts. */

/* "PATTERN": all ranks that hold such a parameter must agree on it. "PATTERN@0,1/2,3": the ranks of
 * each of these groups must. */
FD_API fd_status fd_options_replicated(fd_options *options, const char *rule, fd_error *error);
/* No two ranks need agree on parameters that match this shell pattern. */
FD_API fd_status fd_options_sharded(fd_options *options, const char *pattern, fd_error *error);
/* "NAME,NAME": these parameters, which pipeline stages hold under different names, must agree. */
FD_API fd_status fd_options_tied(fd_options *options, const char *names, fd_error *error);

/* FD_DIVERGED means that a parameter or its optimizer state differs between two replicas. */
FD_API fd_status fd_replicas(const char *run, const fd_options *options, fd_report **out,
                             fd_error *error);

#ifdef __cplusplus
}
#endif
#endif
