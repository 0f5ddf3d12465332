#include "align/prepare.h"

#include "align/pair.h"
#include "base/workers.h"

/* Fewer take less time than a thread takes to start. */
enum { RECORDS_FOR_A_THREAD = 1000 };

typedef struct order {
    const fd_rank_traces *traces;
    int64_t first;
    int64_t last;
} order;

static void prepare_rank(void *context, size_t index) {
    const order *asked = context;
    for (int64_t step = asked->first; step <= asked->last; step++) {
        const fd_step_graph *graph = fd_load_step(asked->traces->items[index], step);
        if (graph && graph->step.op_count) {
            fd_partner(graph->nodes);
        }
    }
}

void fd_prepare_steps(const fd_rank_traces *traces, int64_t first, int64_t last) {
    size_t records = 0;
    for (size_t i = 0; i < traces->count; i++) {
        const fd_step_entry *entry = fd_step_entry_of(traces->items[i], last);
        records += entry ? entry->op_count : 0;
    }
    if (traces->count < 2 || records < (size_t)2 * RECORDS_FOR_A_THREAD) {
        return;
    }
    const size_t cores = fd_core_count();
    const size_t worthwhile = records / RECORDS_FOR_A_THREAD;
    fd_run_view *const run_views[] = {traces->items[0]->run_view,
                                      traces->items[0]->partner->run_view};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    run_views[0]->lock = run_views[1]->lock = &lock;
    fd_share_work(traces->count, worthwhile < cores ? worthwhile : cores, prepare_rank,
                  &(order){traces, first, last});
    run_views[0]->lock = run_views[1]->lock = NULL;
    pthread_mutex_destroy(&lock);
}
