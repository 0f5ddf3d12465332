/* What differs between two runs other than tensors: versions, flags, environment and source. */
#ifndef FD_MODEL_ENV_DIFF_H
#define FD_MODEL_ENV_DIFF_H

#include "graph/graph.h"
#include "model/report.h"

/* Adds those that the report does not have yet. */
void fd_add_env_diffs(fd_report *report, const fd_process *a, const fd_process *b);

typedef FD_VECTOR(fd_env_diff) fd_numeric_diffs;

/* Those that can choose another kernel, as they stood at two ops. A value that is not set is NULL.
 */
fd_numeric_diffs fd_numeric_env_diffs(fd_report *report, const fd_node *a, const fd_node *b);

#endif
