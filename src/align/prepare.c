#include "align/prepare.h"

#include "align/pair.h"
#include "base/workers.h"

/* Fewer take less time than a thread takes to start. */
enum { RECORDS_FOR_A_THREAD = 1000 };

typedef struct order {
    const fd_tracks *tracks;
    int64_t first;
    int64_t last;
} order;

static void prepare_rank(void *context, size_t index) {
    const order *asked = context;
    for (int64_t step = asked->first; step <= asked->last; step++) {
        const fd_page *page = fd_track_page(asked->tracks->items[index], step);
        if (page && page->step.op_count) {
            fd_partner(page->nodes);
        }
    }
}

void fd_prepare_steps(const fd_tracks *tracks, int64_t first, int64_t last) {
    size_t records = 0;
    for (size_t i = 0; i < tracks->count; i++) {
        const fd_step_entry *entry = fd_track_entry(tracks->items[i], last);
        records += entry ? entry->op_count : 0;
    }
    if (tracks->count < 2 || records < (size_t)2 * RECORDS_FOR_A_THREAD) {
        return;
    }
    const size_t cores = fd_core_count();
    const size_t worthwhile = records / RECORDS_FOR_A_THREAD;
    fd_cohort *const cohorts[] = {tracks->items[0]->cohort, tracks->items[0]->partner->cohort};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    cohorts[0]->lock = cohorts[1]->lock = &lock;
    fd_share_work(tracks->count, worthwhile < cores ? worthwhile : cores, prepare_rank,
                  &(order){tracks, first, last});
    cohorts[0]->lock = cohorts[1]->lock = NULL;
    pthread_mutex_destroy(&lock);
}
