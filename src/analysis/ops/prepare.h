/* Loads steps, aligns them and finds their plain ops, on all cores. The traces are of run A. */
#ifndef FD_ANALYSIS_OPS_PREPARE_H
#define FD_ANALYSIS_OPS_PREPARE_H

#include "graph/graph.h"

/* Only loads a step of the traces and their partners. */
void fd_load_steps(const fd_rank_traces *traces, int64_t step);
void fd_prepare_walk(const fd_rank_traces *traces, int64_t step);

/* A piece of work that will walk some steps of some traces. */
typedef struct fd_turn {
    fd_rank_traces traces;
    int64_t first_step;
    int64_t step_count;
} fd_turn;

/* Calls `take` for each turn in order, one at a time, until it returns false. The calls come from
 * several threads: while one takes its turn, the others prepare their own. `bytes` is about what
 * the steps of a turn take. */
void fd_take_turns(const fd_run_view *run_view, const fd_turn *turns, size_t count, size_t bytes,
                   bool (*take)(void *context, size_t index), void *context);

/* If some steps from `step` on are sure to be walked, calls `take_step` for each of them in that
 * way, and returns true. */
bool fd_take_steps_in_turns(fd_run_view *run_view, int64_t step, bool (*take_step)(void *context),
                            void *context);

#endif
