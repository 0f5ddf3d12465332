/* Which loss, gradient, parameter, buffer or optimizer state of one run is which of the other. */
#ifndef FD_ALIGN_STATE_H
#define FD_ALIGN_STATE_H

#include "graph/graph.h"

typedef struct fd_pair {
    fd_value *sides[2];
} fd_pair;

typedef FD_VECTOR(fd_pair) fd_pairs;

typedef struct fd_state {
    fd_pairs pairs;
    fd_values alone; /* named state that the other run does not have */
} fd_state;

/* A bit for each role that counts as training state between these two processes. */
uint64_t fd_state_roles(const fd_process *a, const fd_process *b);

/* Losses come first. */
fd_state fd_pair_state(fd_arena *arena, fd_step_graph *const graphs[2], uint64_t roles);

/* The tensors that a step marks with a role. */
fd_values fd_marked(fd_arena *arena, const fd_step_graph *graph, fd_role role);

#endif
