/* The sizes that each tensor of a step has had in the steps before a spike. */
#ifndef FD_ANALYSIS_SPIKES_HISTORY_H
#define FD_ANALYSIS_SPIKES_HISTORY_H

#include "graph/graph.h"
#include "model/details.h"

/* Of the logarithms of some sizes. */
typedef struct fd_size_range {
    double sum;
    double low;
    double high;
    uint32_t count;
    bool has_zero;
} fd_size_range;

typedef struct fd_tensor_history {
    fd_size_range sizes[FD_SIZE_MEASURE_COUNT];
} fd_tensor_history;

/* Start one as `fd_history history = {.arena = arena}`. */
typedef struct fd_history {
    fd_arena *arena;
    fd_map numbers; /* of `tensors`, by key, from 1 */
    FD_VECTOR(fd_tensor_history) tensors;
    fd_map sites; /* those that have run, by index */
    fd_map occurrences;
} fd_history;

void fd_add_size(fd_size_range *range, double size);
/* Whether a size is `excess` times as far from the usual as the range reaches. If so, it fills
 * `departure`, but for its measure. */
bool fd_leaves_range(const fd_size_range *range, double size, double excess,
                     fd_departure *departure);

/* For each of the step's values, what is the same in every step. The keys live in the step. */
const uint64_t *fd_value_keys(fd_history *history, fd_step_graph *graph);
void fd_add_to_history(fd_history *history, fd_step_graph *graph);
bool fd_leaves_history(const fd_history *history, uint64_t key, const fd_value *value,
                       double excess, fd_departure *departure);
/* NaN if it has none. */
double fd_size_of(const fd_value *value, fd_size_measure measure);

static inline bool fd_is_new_site(const fd_history *history, const fd_node *node) {
    return !fd_map_get(&history->sites, node->op->site->index);
}

#endif
