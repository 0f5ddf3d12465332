/* A job is one step of one pair of ranks. To read what another core has written costs about as much
 * as the walk itself, so wherever the work comes in many pieces, each thread walks the jobs that it
 * has prepared, when its turn comes.
 *
 * A single piece is prepared by all threads. Where it has enough jobs, each takes whole ones.
 * Otherwise they share each stage: a side's loading, and a part of the search for plain ops. */
#include "analysis/ops/prepare.h"

#include "analysis/ops/rules.h"
#include "base/workers.h"
#include "graph/early_load.h"
#include "trace/reader.h"

enum {
    RECORDS_FOR_A_THREAD = 2000, /* fewer take less time than starting one, or waking it */
    MOST_THREADS_ON_FILES = 4,   /* more would need more windows than the budget holds */
    MOST_THREADS_IN_TURNS = 4, /* the walk is about a third of the work, so more would only wait */
    BUDGET_DIVISOR = 2,        /* for the turns that are under way */
    MOST_JOBS_PLANNED = 1 << 12
};

typedef struct job_list {
    fd_arena arena;
    FD_VECTOR(fd_early_load *) all;
    size_t records;
    size_t bytes;
    size_t threads;
} job_list;

/* The threads only read the keys, so all are worked out here. */
static void add_jobs(job_list *jobs, const fd_rank_traces *traces, int64_t step) {
    for (size_t i = 0; i < traces->count; i++) {
        FD_RESERVE(&jobs->arena, jobs->all, jobs->all.count + 1);
        fd_early_load *job = fd_plan_early_load(&jobs->arena, traces->items[i], step);
        if (!job || (job->graphs[0] && job->graphs[1] && job->graphs[0]->plain)) {
            continue;
        }
        jobs->all.items[jobs->all.count++] = job;
        for (int side = 0; side < 2; side++) {
            fd_find_all_keys(job->traces[side]);
            jobs->records += job->entries[side]->op_count;
            jobs->bytes += fd_graph_bytes(job->entries[side]);
        }
    }
}

static void run_with_jobs(job_list *jobs, fd_status (*body)(void *context, fd_error *error),
                          void *context) {
    const fd_status status = fd_catch_oom(body, context, NULL);
    for (size_t i = 0; i < jobs->all.count; i++) {
        fd_end_early_load(jobs->all.items[i]);
    }
    fd_arena_free(&jobs->arena);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}

/* Returns run A's graph, or NULL if either step is missing. */
static fd_step_graph *loaded_graph(const fd_early_load *job) {
    return job->graphs[1] ? job->graphs[0] : NULL;
}

static void align(const fd_early_load *job) {
    fd_step_graph *graph = loaded_graph(job);
    if (graph) {
        fd_align(job->graphs);
        fd_edit_links(graph);
        graph->plain = FD_NEW(&graph->step.arena, uint8_t, graph->value_count);
    }
}

static void search_part(const fd_early_load *job, size_t part, size_t parts) {
    fd_step_graph *graph = loaded_graph(job);
    if (graph) {
        fd_find_plain_ops(graph, graph->step.op_count * part / parts,
                          graph->step.op_count * (part + 1) / parts);
    }
}

static void do_whole_job(void *context) {
    fd_early_load *job = context;
    if (!job->is_over) {
        fd_load_both_early(job);
        align(job);
        search_part(job, 0, 1);
    }
}

/* A single piece. */

typedef struct piece {
    job_list jobs;
    const fd_rank_traces *traces;
    int64_t step;
    bool only_loads;
} piece;

static void whole_job_task(void *context, size_t index) {
    do_whole_job(((const job_list *)context)->all.items[index]);
}

static void load_task(void *context, size_t index) {
    fd_load_side_early(((const job_list *)context)->all.items[index / 2], (int)(index % 2));
}

static void align_task(void *context, size_t index) {
    align(((const job_list *)context)->all.items[index]);
}

static void search_task(void *context, size_t index) {
    const job_list *jobs = context;
    search_part(jobs->all.items[index / jobs->threads], index % jobs->threads, jobs->threads);
}

static void count_threads(job_list *jobs) {
    const size_t worthwhile = jobs->records / RECORDS_FOR_A_THREAD;
    const size_t cores = worthwhile > 1 ? fd_core_count() : 1;
    jobs->threads = worthwhile > 1 && worthwhile < cores ? worthwhile : cores;
    if (jobs->threads > MOST_THREADS_ON_FILES &&
        jobs->bytes > jobs->all.items[0]->traces[0]->run_view->budget) {
        jobs->threads = MOST_THREADS_ON_FILES;
    }
}

static fd_status prepare_piece(void *context, fd_error *error) {
    (void)error;
    piece *work = context;
    job_list *jobs = &work->jobs;
    add_jobs(jobs, work->traces, work->step);
    count_threads(jobs);
    const size_t count = jobs->all.count;
    const bool shares_stages = count < jobs->threads;
    if (work->only_loads || shares_stages) {
        fd_share_work(2 * count, jobs->threads, load_task, jobs);
    }
    if (!work->only_loads && shares_stages) {
        fd_share_work(count, jobs->threads, align_task, jobs);
        fd_share_work(count * jobs->threads, jobs->threads, search_task, jobs);
    } else if (!work->only_loads) {
        fd_share_work(count, jobs->threads, whole_job_task, jobs);
    }
    for (size_t i = 0; i < count; i++) {
        fd_hand_over(jobs->all.items[i]);
    }
    return FD_OK;
}

void fd_load_steps(const fd_rank_traces *traces, int64_t step) {
    piece work = {.traces = traces, .step = step, .only_loads = true};
    run_with_jobs(&work.jobs, prepare_piece, &work);
}

void fd_prepare_walk(const fd_rank_traces *traces, int64_t step) {
    piece work = {.traces = traces, .step = step};
    run_with_jobs(&work.jobs, prepare_piece, &work);
}

/* Turns. */

typedef struct schedule {
    job_list jobs;
    const fd_turn *turns;
    size_t count;
    size_t *first_jobs; /* of each turn, and then the end */
    bool (*take)(void *context, size_t index);
    void *context;
} schedule;

static void prepare_turn(void *context, size_t index) {
    const schedule *plan = context;
    for (size_t i = plan->first_jobs[index]; i < plan->first_jobs[index + 1]; i++) {
        fd_early_load *job = plan->jobs.all.items[i];
        /* A step that is listed already belongs to the thread whose turn it is. */
        if (job->starts_unloaded) {
            fd_with_lock(&job->lock, do_whole_job, job);
        }
    }
}

static bool take_turn(void *context, size_t index) {
    const schedule *plan = context;
    const bool goes_on = plan->take(plan->context, index);
    for (size_t i = plan->first_jobs[index]; i < plan->first_jobs[index + 1]; i++) {
        fd_end_early_load(plan->jobs.all.items[i]);
    }
    return goes_on;
}

static fd_status take_turns(void *context, fd_error *error) {
    (void)error;
    schedule *plan = context;
    plan->first_jobs = FD_NEW(&plan->jobs.arena, size_t, plan->count + 1);
    for (size_t i = 0; i < plan->count; i++) {
        for (int64_t k = 0; k < plan->turns[i].step_count; k++) {
            add_jobs(&plan->jobs, &plan->turns[i].traces, plan->turns[i].first_step + k);
        }
        plan->first_jobs[i + 1] = plan->jobs.all.count;
    }
    fd_share_in_turns(plan->count, plan->jobs.threads, prepare_turn, take_turn, plan);
    return FD_OK;
}

static size_t threads_in_turns(const fd_run_view *run_view, size_t bytes) {
    const size_t fitting = run_view->budget / BUDGET_DIVISOR / (bytes + 1);
    const size_t cores = fitting > 1 ? fd_core_count() : 1;
    const size_t threads = fitting < cores ? fitting : cores;
    return threads < MOST_THREADS_IN_TURNS ? threads : MOST_THREADS_IN_TURNS;
}

void fd_take_turns(const fd_run_view *run_view, const fd_turn *turns, size_t count, size_t bytes,
                   bool (*take)(void *context, size_t index), void *context) {
    schedule plan = {.jobs.threads = threads_in_turns(run_view, bytes),
                     .turns = turns,
                     .count = count,
                     .take = take,
                     .context = context};
    if (plan.jobs.threads > 1 && count > 1) {
        run_with_jobs(&plan.jobs, take_turns, &plan);
        return;
    }
    for (size_t i = 0; i < count && take(context, i); i++) {
    }
}

/* Steps in turns. */

enum { MOST_TURNS_PLANNED = 256 };

typedef struct step_turns {
    fd_turn turns[MOST_TURNS_PLANNED];
    bool (*take_step)(void *context);
    void *context;
} step_turns;

static bool take_steps(void *context, size_t index) {
    const step_turns *plan = context;
    bool goes_on = true;
    for (int64_t i = 0; goes_on && i < plan->turns[index].step_count; i++) {
        goes_on = plan->take_step(plan->context);
    }
    return goes_on;
}

/* Adds the size of a step, if it is sure to be walked on every rank. */
static bool measure_step(const fd_rank_traces *traces, int64_t step, size_t *records,
                         size_t *bytes) {
    for (size_t i = 0; i < traces->count; i++) {
        const fd_step_entry *a = fd_step_entry_of(traces->items[i], step);
        const fd_step_entry *b = fd_step_entry_of(traces->items[i]->partner, step);
        if (!a || !b || !((a->summary.roles & b->summary.roles) >> FD_PARAMETER & 1) ||
            a->summary.digests[FD_PARAMETER] == b->summary.digests[FD_PARAMETER]) {
            return false;
        }
        *records += a->op_count + b->op_count;
        *bytes += fd_graph_bytes(a) + fd_graph_bytes(b);
    }
    return true;
}

bool fd_take_steps_in_turns(fd_run_view *run_view, int64_t step, bool (*take_step)(void *context),
                            void *context) {
    step_turns plan;
    plan.take_step = take_step;
    plan.context = context;
    const fd_rank_traces *traces = &run_view->traces;
    size_t count = 0;
    size_t largest = 0;
    for (int64_t next = step;
         count < MOST_TURNS_PLANNED && (size_t)(next - step) * traces->count < MOST_JOBS_PLANNED;) {
        fd_turn turn = {*traces, next, 0};
        size_t records = 0;
        size_t bytes = 0;
        while (records < RECORDS_FOR_A_THREAD && measure_step(traces, next, &records, &bytes)) {
            turn.step_count++;
            next++;
        }
        if (!turn.step_count || bytes > run_view->budget / BUDGET_DIVISOR / 2) {
            break;
        }
        plan.turns[count++] = turn;
        largest = bytes > largest ? bytes : largest;
    }
    if (count) {
        fd_take_turns(run_view, plan.turns, count, largest, take_steps, &plan);
    }
    return count;
}
