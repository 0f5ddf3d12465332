/* The way of one gradient from autograd to the optimizer. */
#ifndef FD_ANALYSIS_REPLICAS_GRADIENT_PATH_H
#define FD_ANALYSIS_REPLICAS_GRADIENT_PATH_H

#include "analysis/ops/walk.h"

typedef struct fd_gradient_path {
    fd_launches collectives; /* on the gradient's own rank */
    fd_values sources;       /* the results of backward ops that it is made of */
    bool is_received; /* some of it is another rank's, through a broadcast, a gather or a send */
    bool has_race;
} fd_gradient_path;

/* With `stop_groups`, the path ends at collectives over those process groups, and enters the other
 * members of any other reduction. With NULL it passes them all, and stays on its own rank. */
fd_gradient_path fd_trace_gradient(fd_walk *walk, fd_value *gradient,
                                   const fd_strings *stop_groups);

/* The reductions that a marked gradient enters within the optimizer's step, as a DTensor's Partial
 * one does. */
fd_launches fd_later_reductions(fd_arena *scratch, const fd_value *gradient);

/* The first op that reads a marked gradient, or else the mark. For an update by hand, that op. NULL
 * for NULL. */
fd_node *fd_first_reader(const fd_value *gradient);

#endif
