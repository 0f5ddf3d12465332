/* The way of one gradient from autograd to the optimizer: through sums, casts, buckets and
 * collectives. It keeps to the gradient's own elements, whatever shares a bucket with them. */
#ifndef FD_ANALYSIS_REPLICAS_GRADIENT_H
#define FD_ANALYSIS_REPLICAS_GRADIENT_H

#include "analysis/ops/walk.h"

typedef struct fd_route {
    fd_launches collectives; /* on the gradient's own rank */
    fd_values sources;       /* the results of backward ops that it is made of */
    bool is_received; /* some of it is another rank's, through a broadcast, a gather or a send */
    bool has_race;
} fd_route;

/* With `stops`, the route ends at collectives over those groups, and enters the other members of
 * any other reduction. With NULL it passes them all, and stays on its own rank. */
fd_route fd_route_of(fd_walk *walk, fd_value *gradient, const fd_strings *stops);

/* The first op that reads a marked gradient, or else the mark. For an update by hand, that op. NULL
 * for NULL. */
fd_node *fd_first_reader(const fd_value *gradient);

#endif
