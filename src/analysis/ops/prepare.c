/* A job is one step of one pair of ranks. Where there are enough jobs, each thread takes whole
 * ones, which then stay in its cache. Otherwise the threads share each stage: a side's loading, and
 * a part of the search for plain ops. */
#include "analysis/ops/prepare.h"

#include "analysis/ops/rules.h"
#include "base/workers.h"
#include "trace/reader.h"

enum {
    RECORDS_FOR_A_THREAD = 2000,     /* fewer take less time than starting one */
    RECORDS_AHEAD_FOR_A_CORE = 3000, /* many more would have left the cache before the walk */
    BUDGET_DIVISOR = 4,              /* for the steps ahead */
    MOST_THREADS_ON_FILES = 4        /* more would need more windows than the budget holds */
};

typedef struct job {
    fd_rank_trace *trace;
    int64_t step;
    fd_step_graph *graph; /* run A's, once it is aligned */
} job;

typedef struct job_list {
    FD_VECTOR(job) all;
    size_t records;
    size_t bytes;
    size_t threads;
} job_list;

static bool is_prepared(const fd_rank_trace *trace, const fd_step_entry *entry) {
    const fd_step_graph *graph = fd_cache_slot_of(trace, entry)->graph;
    return graph && graph->plain;
}

static void add_job(fd_arena *scratch, job_list *jobs, fd_rank_trace *trace, int64_t step) {
    const fd_step_entry *a = fd_step_entry_of(trace, step);
    const fd_step_entry *b = fd_step_entry_of(trace->partner, step);
    if (a && b && !a->is_dropped && !b->is_dropped && !is_prepared(trace, a)) {
        FD_PUSH(scratch, jobs->all, (job){.trace = trace, .step = step});
        jobs->records += a->op_count + b->op_count;
        jobs->bytes += fd_graph_bytes(a) + fd_graph_bytes(b);
    }
}

static job_list jobs_of(fd_arena *scratch, const fd_rank_traces *traces, int64_t step) {
    job_list jobs = {0};
    for (size_t i = 0; i < traces->count; i++) {
        add_job(scratch, &jobs, traces->items[i], step);
    }
    return jobs;
}

static bool will_be_walked(const fd_rank_trace *trace, int64_t step) {
    const fd_step_entry *a = fd_step_entry_of(trace, step);
    const fd_step_entry *b = fd_step_entry_of(trace->partner, step);
    return a && b && (a->summary.roles & b->summary.roles) >> FD_PARAMETER & 1 &&
           a->summary.digests[FD_PARAMETER] != b->summary.digests[FD_PARAMETER];
}

static void add_steps_ahead(fd_arena *scratch, job_list *jobs, const fd_rank_traces *traces,
                            int64_t step) {
    const size_t cores = fd_core_count();
    const size_t budget = traces->items[0]->run_view->budget / BUDGET_DIVISOR;
    while (cores > 1 &&
           (jobs->all.count < cores || jobs->records < cores * RECORDS_AHEAD_FOR_A_CORE)) {
        const job_list before = *jobs;
        step++;
        for (size_t i = 0; i < traces->count && will_be_walked(traces->items[i], step); i++) {
            add_job(scratch, jobs, traces->items[i], step);
        }
        if (jobs->all.count == before.all.count || jobs->bytes > budget) {
            jobs->all.count = before.all.count;
            jobs->records = before.records;
            return;
        }
    }
}

static void load_side(void *context, size_t index) {
    const job *own = &((const job_list *)context)->all.items[index / 2];
    fd_load_step(index % 2 ? own->trace->partner : own->trace, own->step);
}

static void align_job(void *context, size_t index) {
    job *own = &((job_list *)context)->all.items[index];
    fd_step_graph *graph = fd_load_step(own->trace, own->step);
    if (graph && graph->step.op_count) {
        fd_partner(graph->nodes);
        graph->plain = FD_NEW(&graph->step.arena, uint8_t, graph->value_count);
        /* The threads that search it must find its links there. */
        fd_edit_links(graph);
        own->graph = graph;
    }
}

static void search_part(void *context, size_t index) {
    const job_list *jobs = context;
    fd_step_graph *graph = jobs->all.items[index / jobs->threads].graph;
    const size_t part = index % jobs->threads;
    if (graph) {
        fd_find_plain_ops(graph, graph->step.op_count * part / jobs->threads,
                          graph->step.op_count * (part + 1) / jobs->threads);
    }
}

static void do_whole_job(void *context, size_t index) {
    const job *own = &((const job_list *)context)->all.items[index];
    fd_load_both_steps(own->trace, own->step);
    align_job(context, index);
    if (own->graph) {
        fd_find_plain_ops(own->graph, 0, own->graph->step.op_count);
    }
}

static void count_threads(job_list *jobs) {
    const size_t worthwhile = jobs->records / RECORDS_FOR_A_THREAD;
    const size_t cores = worthwhile > 1 ? fd_core_count() : 1;
    jobs->threads = worthwhile > 1 && worthwhile < cores ? worthwhile : cores;
    if (jobs->threads > MOST_THREADS_ON_FILES &&
        jobs->bytes > jobs->all.items->trace->run_view->budget) {
        jobs->threads = MOST_THREADS_ON_FILES;
    }
}

static void share(job_list *jobs, size_t parts_of_each, void (*task)(void *context, size_t index)) {
    if (!jobs->all.count) {
        return;
    }
    const fd_rank_trace *trace = jobs->all.items->trace;
    fd_run_view *const run_views[] = {trace->run_view, trace->partner->run_view};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    run_views[0]->lock = run_views[1]->lock = &lock;
    fd_share_work(jobs->all.count * parts_of_each, jobs->threads, task, jobs);
    run_views[0]->lock = run_views[1]->lock = NULL;
    pthread_mutex_destroy(&lock);
}

void fd_load_steps(fd_arena *scratch, const fd_rank_traces *traces, int64_t step) {
    job_list jobs = jobs_of(scratch, traces, step);
    count_threads(&jobs);
    share(&jobs, 2, load_side);
}

void fd_prepare_walk(fd_arena *scratch, const fd_rank_traces *traces, int64_t step,
                     bool looks_ahead) {
    job_list jobs = jobs_of(scratch, traces, step);
    if (looks_ahead && jobs.all.count) {
        add_steps_ahead(scratch, &jobs, traces, step);
    }
    count_threads(&jobs);
    if (jobs.all.count >= jobs.threads) {
        share(&jobs, 1, do_whole_job);
        return;
    }
    share(&jobs, 2, load_side);
    share(&jobs, 1, align_job);
    share(&jobs, jobs.threads, search_part);
}
