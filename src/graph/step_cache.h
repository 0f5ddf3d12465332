/* Which graphs stay loaded. No pointer into a graph may be kept across any of these. In each,
 * `other` is the run view that this one is paired with, or NULL. */
#ifndef FD_GRAPH_STEP_CACHE_H
#define FD_GRAPH_STEP_CACHE_H

#include "graph/graph.h"
#include "trace/reader.h"

/* The bytes that an analysis may keep in memory, from FIRSTDIFF_MEMORY_MB. */
fd_status fd_memory_budget(size_t *bytes, fd_error *error);

/* For a search that looks as far as so many bytes of steps reach. A smaller budget than the default
 * must not make it find less. */
size_t fd_search_budget(const fd_run_view *run_view);

/* Drops every graph. */
void fd_run_view_close(fd_run_view *run_view);
/* At the end of a step, drops the graphs that the next is unlikely to need. */
void fd_run_view_trim(fd_run_view *run_view, fd_run_view *other, int64_t current_step);
/* Between two ranks of a step: releases the graphs if they take over half of the budget. */
void fd_run_view_shrink(fd_run_view *run_view, fd_run_view *other);
/* Drops all graphs but those of pinned traces. */
void fd_run_view_release(fd_run_view *run_view, fd_run_view *other);

#endif
