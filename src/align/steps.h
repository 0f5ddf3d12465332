/* Which process and which step of one run is which of the other, where their numbers do not say. */
#ifndef FD_ALIGN_STEPS_H
#define FD_ALIGN_STEPS_H

#include "graph/graph.h"

/* Renumbers the attempts of run B, so that each has the number of its counterpart in run A. Returns
 * false if there are independent workers, and it cannot be told which is which. */
bool fd_pair_attempts(fd_arena *arena, fd_run runs[2]);

/* How many steps `process` spends on a trial, such as a rate finder's, before it starts as `other`
 * does; 0 if there is no trial. */
int64_t fd_trial_steps(const fd_process *process, const fd_process *other);

/* Whether one of them was recorded when every call of an optimizer ended a step, and has a step
 * that is no update of its own. */
bool fd_count_steps_differently(const fd_process *a, const fd_process *b);

/* Whether a GradScaler skipped the step's update, since its gradients overflowed. */
bool fd_was_skipped(const fd_step_graph *graph);

/* Whether the step went on past its update, waiting for an optimizer that did not come. */
bool fd_entry_ended_late(const fd_process *process, const fd_step_entry *entry);
bool fd_ended_late(const fd_rank_trace *trace, int64_t step);

/* The index of the first op after the update in such a step; in any other, the number of its ops.
 */
size_t fd_end_of_update(const fd_process *process, const fd_step_entry *entry, const fd_step *step);

/* Whether an op belongs to the next step. The awaited optimizer's state is marked last. */
static inline bool fd_follows_update(const fd_step *step, size_t index, size_t end_of_update) {
    return index >= end_of_update && step->ops[index].site->phase != FD_OPTIMIZER;
}

/* The number of the op's step, or of the next if it follows the update. */
int64_t fd_updates_before(const fd_node *node);

/* Whether only one of two partners ended this step late, or the one before it. */
bool fd_bounds_differ(const fd_rank_trace *trace, int64_t step);
/* Whether either of them did. */
bool fd_is_near_late_end(const fd_rank_trace *trace, int64_t step);

/* Whether `shorter` marks something with this role, and `longer` begins with the same values. */
bool fd_marks_begin_alike(const fd_step_graph *shorter, const fd_step_graph *longer, fd_role role);

/* One run ends a step with an update, and the other makes the same backward passes and none. */
typedef struct fd_missed_update {
    fd_node *update;    /* an op that changes a parameter; NULL if none was missed */
    fd_node *last_loss; /* the other run's, before the update that it misses */
    bool goes_on;       /* to another backward pass */
    /* The other run ends no further step, but may update its weights without an optimizer. */
    bool is_undecided;
} fd_missed_update;

/* `trace` is the one that may have the update. */
fd_missed_update fd_find_missed_update(fd_rank_trace *trace, int64_t step);

#endif
