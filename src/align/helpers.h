/* Processes that run a model for the ranks and do not train, as a sampler or a reward model may. */
#ifndef FD_ALIGN_HELPERS_H
#define FD_ALIGN_HELPERS_H

#include "graph/graph.h"

typedef struct fd_helper_pairs {
    size_t unpaired;  /* of both runs */
    size_t differing; /* pairs whose models' outputs are not all equal */
} fd_helper_pairs;

/* Gives both run views their helpers, and makes partners of those that have one role. */
fd_helper_pairs fd_pair_helpers(fd_run_view run_views[2], const fd_run runs[2]);

/* The value that left a helper which has a partner, and came into a rank as this entry; or NULL. */
fd_value *fd_sent_by_helper(const fd_value *entry);

#endif
