/* Decides which steps and ranks to draw. Each picture has a budget of ops to read, and spends it on
 * the origins first, then on what is near them, and then evenly. */
#include "model/details.h"
#include "report/view/sampler.h"

enum {
    OPS_READ = 1500000, /* of each run, for each picture */
    MOST_KEYS = 6,      /* findings whose step and rank are drawn whatever that costs */
    CURVE_STEPS = 400,
    FEWEST_CURVE_STEPS = 12,
    MAP_STEPS = 96,
    FEWEST_MAP_STEPS = 6,
    MAP_RANKS = 128,
    OP_TABLES = 12,
    OP_TABLE_ROWS = 4000,
    TIMELINE_RANKS = 256,
    TIMELINE_ROWS = 40000
};

typedef struct plan {
    fd_sampler *sampler;
    fd_numbers steps;
    fd_numbers ranks;
    fd_numbers key_steps;
    fd_numbers key_ranks;
    size_t step_ops;     /* in the average step of one rank */
    size_t computed_ops; /* the same, without views, allocations and marks */
    int64_t focus[2];    /* the ranks that are followed through the run */
} plan;

static size_t clamped(size_t value, size_t least, size_t most) {
    return value < least ? least : value > most ? most : value;
}

static void open_run_views(fd_sampler *sampler) {
    fd_analysis *analysis = sampler->analysis;
    const fd_question question = sampler->report->question;
    const int sides = question == FD_ASKED_DIFF || question == FD_ASKED_REPLICAS ? 2 : 1;
    for (int side = 0; side < sides; side++) {
        const int of_run = question == FD_ASKED_DIFF ? side : 0;
        const int64_t attempts = fd_attempt_count(&analysis->runs[of_run]);
        fd_run_view_close(&analysis->run_views[side]);
        sampler->run_views[side] = (fd_run_view){
            .arena = &sampler->arena, .side = side, .shift = analysis->run_views[of_run].shift};
        fd_run_view_open(&sampler->run_views[side], &analysis->runs[of_run], attempts - 1);
        sampler->view->has_earlier_attempts |= attempts > 1;
    }
}

static fd_sample_point point_at(const plan *sampling, int64_t step, int64_t rank) {
    if (sampling->sampler->report->question == FD_ASKED_DIFF) {
        return (fd_sample_point){step, {rank, rank}};
    }
    return (fd_sample_point){step,
                             {rank, rank == sampling->focus[0] ? sampling->focus[1] : FD_NO_RANK}};
}

static fd_sample_point stop_of(const fd_report *report, const fd_finding *finding) {
    if (report->question != FD_ASKED_REPLICAS) {
        return (fd_sample_point){finding->step, {finding->rank, finding->rank}};
    }
    const int64_t *ranks = finding->ranks;
    return (fd_sample_point){finding->step,
                             {ranks[0], ranks[1] != ranks[0] ? ranks[1] : FD_NO_RANK}};
}

/* What follows the last optimizer step is no step, unless it computes a result. */
static void list_steps(plan *sampling, const fd_rank_trace *trace) {
    const uint64_t results = 1U << FD_LOSS | 1U << FD_MODEL_OUTPUT;
    for (size_t i = 0; trace && i < trace->process->steps.count; i++) {
        const fd_step_entry *entry = &trace->process->steps.items[i];
        if (entry->summary.ending != FD_CLOSED || (entry->summary.roles & results) || i == 0) {
            FD_PUSH(&sampling->sampler->arena, sampling->steps,
                    entry->number + trace->run_view->shift);
        }
    }
}

static void list_ranks(plan *sampling) {
    uint64_t ops = 0;
    uint64_t computed = 0;
    uint64_t steps = 1;
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &sampling->sampler->run_views[side];
        for (size_t i = 0; i < run_view->traces.count; i++) {
            const fd_process *process = run_view->traces.items[i]->process;
            FD_PUSH(&sampling->sampler->arena, sampling->ranks, process->rank);
            for (size_t k = 0; k < process->steps.count; k++) {
                const fd_step_entry *entry = &process->steps.items[k];
                ops += entry->op_count;
                computed += entry->summary.ending ? entry->summary.computed : entry->op_count;
                steps += entry->summary.ending == FD_STEPPED || k == 0;
            }
        }
    }
    fd_sort_numbers(&sampling->ranks);
    steps -= steps > 1;
    sampling->step_ops = ops / steps + 1;
    sampling->computed_ops = computed / steps + 1;
}

static void list_keys(plan *sampling) {
    const fd_report *report = sampling->sampler->report;
    fd_arena *arena = &sampling->sampler->arena;
    for (size_t i = 0; i < report->findings.count && i < MOST_KEYS; i++) {
        const fd_sample_point point = stop_of(report, &report->findings.items[i]);
        FD_PUSH(arena, sampling->key_steps, point.step);
        FD_PUSH(arena, sampling->steps, point.step);
        FD_PUSH(arena, sampling->key_ranks, point.ranks[0]);
    }
    for (size_t i = 0; i < report->findings.count && report->question == FD_ASKED_SPIKES; i++) {
        if (report->findings.items[i].cause == FD_CAUSE_SPIKE) {
            FD_PUSH(arena, sampling->key_steps,
                    report->findings.items[i].details.spike->spike.step);
        }
    }
    if (report->loss_differs) {
        FD_PUSH(arena, sampling->key_steps, report->loss_step);
    }
}

static plan make_plan(fd_sampler *sampler) {
    const fd_report *report = sampler->report;
    plan sampling = {.sampler = sampler, .focus = {FD_NO_RANK, FD_NO_RANK}};
    list_ranks(&sampling);
    if (report->findings.count) {
        memcpy(sampling.focus, stop_of(report, report->findings.items).ranks,
               sizeof sampling.focus);
    } else if (sampling.ranks.count) {
        memcpy(sampling.focus, point_at(&sampling, 0, sampling.ranks.items[0]).ranks,
               sizeof sampling.focus);
    }
    list_keys(&sampling);
    for (int side = 0; side < 2; side++) {
        list_steps(&sampling, fd_find_rank(&sampler->run_views[side].traces, sampling.focus[side]));
    }
    fd_sort_numbers(&sampling.steps);
    return sampling;
}

/* In a pipeline, only the last stage has a loss. */
static int64_t rank_with_loss(const plan *sampling) {
    const fd_rank_trace *trace =
        fd_find_rank(&sampling->sampler->run_views[0].traces, sampling->focus[0]);
    const fd_run_view *run_view = &sampling->sampler->run_views[0];
    for (size_t i = 0; !(trace && trace->process->roles >> FD_LOSS & 1); i++) {
        if (i == run_view->traces.count) {
            return sampling->focus[0];
        }
        trace = run_view->traces.items[i];
    }
    return trace->process->rank;
}

static bool has_other_ranks(const fd_report *report) {
    return report->boundaries && report->boundaries->has_other_ranks;
}

static void draw_curve(const plan *sampling) {
    fd_sampler *sampler = sampling->sampler;
    /* Across layouts, a step's loss is made of all ranks'. */
    const size_t ranks = has_other_ranks(sampler->report) ? sampling->ranks.count : 1;
    const size_t most =
        clamped(OPS_READ / sampling->step_ops / ranks, FEWEST_CURVE_STEPS, CURVE_STEPS);
    const fd_numbers steps =
        fd_sample_numbers(&sampler->arena, &sampling->steps, &sampling->key_steps, most, most / 4);
    fd_sample_point point = point_at(sampling, 0, rank_with_loss(sampling));
    memcpy(sampler->view->curve_ranks, point.ranks, sizeof point.ranks);
    for (size_t i = 0; i < steps.count; i++) {
        point.step = steps.items[i];
        FD_PUSH(&sampler->report->arena, sampler->view->curve,
                fd_measure_step(sampler, point, true));
    }
}

static void draw_map(const plan *sampling) {
    fd_sampler *sampler = sampling->sampler;
    const size_t cells = OPS_READ / sampling->step_ops;
    const size_t fewest_steps = clamped(sampling->steps.count, 1, FEWEST_MAP_STEPS);
    const size_t most_ranks = clamped(cells / fewest_steps, MOST_KEYS, MAP_RANKS);
    const fd_numbers ranks = fd_sample_numbers(&sampler->arena, &sampling->ranks,
                                               &sampling->key_ranks, most_ranks, most_ranks / 4);
    const size_t most = clamped(cells / ranks.count, FEWEST_MAP_STEPS, MAP_STEPS);
    const fd_numbers steps =
        fd_sample_numbers(&sampler->arena, &sampling->steps, &sampling->key_steps, most, most / 2);
    for (size_t i = 0; i < steps.count * ranks.count; i++) {
        const fd_sample_point point =
            point_at(sampling, steps.items[i / ranks.count], ranks.items[i % ranks.count]);
        FD_PUSH(&sampler->report->arena, sampler->view->map,
                fd_measure_step(sampler, point, false));
    }
}

static void draw_op_table(const plan *sampling, fd_sample_point point) {
    fd_op_tables *op_tables = &sampling->sampler->view->op_tables;
    for (size_t i = 0; i < op_tables->count; i++) {
        const fd_op_table *drawn = &op_tables->items[i];
        if (drawn->step == point.step &&
            (drawn->ranks[0] == point.ranks[0] || drawn->ranks[0] == FD_NO_RANK) &&
            (drawn->ranks[1] == point.ranks[1] || drawn->ranks[1] == FD_NO_RANK)) {
            return;
        }
    }
    if (op_tables->count < OP_TABLES) {
        fd_add_op_table(sampling->sampler, op_tables, point, OP_TABLE_ROWS, FD_KEEP_OUTLINE);
    }
}

static void draw_op_tables(const plan *sampling) {
    const fd_report *report = sampling->sampler->report;
    for (size_t i = 0; i < report->findings.count && i < OP_TABLES; i++) {
        draw_op_table(sampling, stop_of(report, &report->findings.items[i]));
    }
    const size_t most = clamped(OPS_READ / sampling->step_ops, 2, OP_TABLES / 2);
    const fd_numbers steps = fd_sample_numbers(&sampling->sampler->arena, &sampling->steps,
                                               &sampling->key_steps, most, most / 2);
    for (size_t i = 0; i < steps.count; i++) {
        draw_op_table(sampling, point_at(sampling, steps.items[i], sampling->focus[0]));
    }
}

static void draw_timeline(const plan *sampling) {
    fd_sampler *sampler = sampling->sampler;
    const size_t fewest_steps = clamped(sampling->key_steps.count, 1, MOST_KEYS);
    const size_t most_ranks =
        clamped(OPS_READ / sampling->step_ops / fewest_steps, MOST_KEYS, TIMELINE_RANKS);
    const fd_numbers ranks = fd_sample_numbers(&sampler->arena, &sampling->ranks,
                                               &sampling->key_ranks, most_ranks, most_ranks / 4);
    const size_t affordable =
        clamped(TIMELINE_ROWS / sampling->computed_ops, 0, OPS_READ / sampling->step_ops);
    const size_t most = clamped(affordable / ranks.count, fewest_steps, SIZE_MAX);
    const fd_numbers steps =
        fd_sample_numbers(&sampler->arena, &sampling->steps, &sampling->key_steps, most, most);
    const bool has_replica = sampler->report->question == FD_ASKED_REPLICAS;
    const size_t count = steps.count * ranks.count;
    for (size_t i = 0; i < count; i++) {
        const int64_t rank = ranks.items[i % ranks.count];
        /* That rank is drawn beside the one that it is compared with. */
        if (!(has_replica && rank == sampling->focus[1])) {
            /* Steps differ in length, so each may take twice its even share. */
            fd_add_op_table(sampler, &sampler->view->timeline,
                            point_at(sampling, steps.items[i / ranks.count], rank),
                            2 * TIMELINE_ROWS / count, FD_KEEP_WINDOW);
        }
    }
}

static fd_status collect(void *context, fd_error *error) {
    (void)error;
    fd_sampler *sampler = context;
    const fd_question question = sampler->report->question;
    open_run_views(sampler);
    const plan sampling = make_plan(sampler);
    sampler->view->step_count = sampling.steps.count;
    sampler->view->rank_count = sampling.ranks.count;
    if (sampling.ranks.count && sampler->analysis->options->wants_page) {
        draw_curve(&sampling);
        if ((question == FD_ASKED_DIFF && !has_other_ranks(sampler->report)) ||
            question == FD_ASKED_RACES) {
            draw_map(&sampling);
        }
        draw_op_tables(&sampling);
        fd_add_listings(sampler);
    }
    if (sampling.ranks.count && sampler->analysis->options->wants_timeline) {
        draw_timeline(&sampling);
    }
    return FD_OK;
}

void fd_collect_view(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    report->view = FD_NEW(&report->arena, fd_view, 1);
    fd_sampler sampler = {.analysis = analysis,
                          .report = report,
                          .view = report->view,
                          .scratch.spill = analysis->scratch.spill};
    const fd_status status = fd_catch_oom(collect, &sampler, NULL);
    fd_run_view_close(&sampler.run_views[0]);
    fd_run_view_close(&sampler.run_views[1]);
    fd_arena_free(&sampler.scratch);
    fd_arena_free(&sampler.arena);
    if (status != FD_OK) {
        fd_throw_oom();
    }
}
