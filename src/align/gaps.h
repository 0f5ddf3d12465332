/* Pairs, in order, the ops that their keys alone could not. */
#ifndef FD_ALIGN_GAPS_H
#define FD_ALIGN_GAPS_H

#include "graph/graph.h"

typedef FD_VECTOR(fd_node *) fd_nodes;

void fd_join(fd_node *a, fd_node *b);

/* `waiting` lists each side's unpaired ops, in order. */
void fd_fill_gaps(fd_arena *scratch, const fd_step_graph *graph_a, const fd_nodes waiting[2]);

#endif
