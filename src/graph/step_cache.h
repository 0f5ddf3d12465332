/* Which graphs stay loaded. No pointer into a graph may be kept across any of these. In each,
 * `other` is the run view that this one is paired with, or NULL. */
#ifndef FD_GRAPH_STEP_CACHE_H
#define FD_GRAPH_STEP_CACHE_H

#include "graph/graph.h"

/* The bytes that graphs may take, from FIRSTDIFF_MEMORY_MB. */
fd_status fd_memory_budget(size_t *bytes, fd_error *error);
/* About what a step will take once it is loaded. */
size_t fd_graph_bytes(const fd_step_entry *entry);

/* Drops every graph. */
void fd_run_view_close(fd_run_view *run_view);
/* At the end of a step, drops the graphs that the next is unlikely to need. */
void fd_run_view_trim(fd_run_view *run_view, fd_run_view *other, int64_t current_step);
/* Drops all graphs but those of pinned traces. */
void fd_run_view_release(fd_run_view *run_view, fd_run_view *other);

#endif
