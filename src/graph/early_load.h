/* Steps that other threads load ahead of their use.
 *
 * Only one thread at a time works on a run view. The others load into graphs that it does not list
 * yet, and share nothing with it but a lock for each pair of steps. When either step is first asked
 * for, the pair is handed over. */
#ifndef FD_GRAPH_EARLY_LOAD_H
#define FD_GRAPH_EARLY_LOAD_H

#include "graph/graph.h"
#include "trace/chunk.h"

/* A step of a trace and of its partner. */
typedef struct fd_early_load {
    fd_rank_trace *traces[2];
    const fd_step_entry *entries[2];
    fd_step_graph *graphs[2]; /* NULL until it is loaded, and if it cannot be */
    bool is_planned[2];       /* else that step is listed in its run view */
    bool starts_unloaded;     /* neither was at first */
    /* A loader holds it if a step may be asked for meanwhile, and does nothing once it is over. */
    pthread_mutex_t lock;
    bool is_over;
} fd_early_load;

/* For the thread that has the run views. */

/* NULL if either step is missing, or known to be unreadable. Each that is planned must be ended. */
fd_early_load *fd_plan_early_load(fd_arena *arena, fd_rank_trace *trace, int64_t step);
/* Waits for the loader, and lists the graphs that it has made. */
void fd_hand_over(fd_early_load *load);
/* Waits for the loader, and frees what was not handed over. */
void fd_end_early_load(fd_early_load *load);

/* For any thread. They leave it to fd_load_step to report damage. */

void fd_load_side_early(fd_early_load *load, int side);
/* In less time than one after the other. */
void fd_load_both_early(fd_early_load *load);

#endif
