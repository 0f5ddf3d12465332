/* Which op of one run is which op of the other. */
#ifndef FD_ALIGN_PAIR_H
#define FD_ALIGN_PAIR_H

#include "graph/graph.h"

/* NULL if it ran on one side only. Views, allocations and marks have no partners.
 * It aligns the op's step the first time that it is asked about. */
fd_node *fd_partner(fd_node *node);

/* The same, but NULL too if the two are on different source lines. */
fd_node *fd_sure_partner(fd_node *node);

/* The partner's use of the same tensor, or NULL. */
fd_value *fd_counterpart(const fd_value *value);

/* The same step of the other run, or NULL. */
fd_step_graph *fd_partner_graph(const fd_step_graph *graph);

#endif
