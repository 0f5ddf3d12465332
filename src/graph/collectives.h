/* The ranks that meet in a collective, and their launches of it. */
#ifndef FD_GRAPH_COLLECTIVES_H
#define FD_GRAPH_COLLECTIVES_H

#include "graph/graph.h"

typedef FD_VECTOR(fd_node *) fd_launches;

/* The traces, by rank, that a launch's results may come from. It loads nothing. */
fd_rank_traces fd_sources_of_launch(const fd_node *launch);
/* How many of them they do come from, in a run that lacks no rank. */
size_t fd_contributor_count(const fd_node *launch);
/* The launch by which that trace contributes to this one's results, or NULL. */
fd_node *fd_contribution(const fd_node *launch, fd_rank_trace *trace);
/* All such launches, on this rank and others. */
fd_launches fd_contributors(fd_arena *arena, const fd_node *launch, bool *is_complete);

/* The size of the process's largest group that has at most so many members; 0 if it has none. */
size_t fd_widest_group(const fd_process *process, size_t most_members);

#endif
