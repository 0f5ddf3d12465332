/* Takes each rank's losses and gradient norm through the steps, as series.
 *
 * Only like is compared with like. Each line that calls backward has a series of its own, as a
 * GAN's two losses do, and so has each number of microbatches or of trained parameters. A spike
 * lasts until the level has had time to recover, so its aftermath is no second finding. */
#include <inttypes.h>

#include "align/steps.h"
#include "analysis/spikes/series.h"
#include "analysis/spikes/spikes.h"
#include "graph/relative_error.h"
#include "model/scope.h"
#include "trace/extent.h"

typedef struct watched_series {
    fd_series series;
    int64_t onset; /* since when it has been above its noise; -1 if it is not */
} watched_series;

typedef struct spike_search {
    fd_analysis *analysis;
    fd_map numbers; /* of `all`, by rank and key, from 1 */
    FD_VECTOR(watched_series *) all;
    fd_rank_traces traces;    /* those that are searched */
    int64_t first_step;       /* likewise */
    fd_spike_details *latest; /* of this attempt, or NULL */
    bool has_judged;
    bool has_found_nan;
} spike_search;

/* The one number by which an op multiplies all its tensors, or NaN. */
static double factor_of(const fd_node *node) {
    const fd_op *op = node->op;
    if (op->argument_count == 1 && op->arguments[0].type == FD_REAL) {
        return op->arguments[0].real;
    }
    for (uint32_t i = 0; i < op->access_count; i++) {
        const fd_access *access = &op->accesses[i];
        if (access->use == FD_READS && access->slot != op->accesses[0].slot &&
            node->values[i].siblings == 1) {
            return fd_only_element(access);
        }
    }
    return NAN;
}

/* Clipping would hide every spike, so what has scaled the gradient since backward is undone. */
static double unclipped_norm(const fd_value *mark) {
    double norm = fd_not_finite(mark->access) ? INFINITY : fd_norm(mark->access);
    for (const fd_value *write = mark->previous_write;
         write && write->node->op->site->phase != FD_BACKWARD &&
         fd_node_is(write->node, FD_OP_SCALES_IN_PLACE);
         write = write->previous_write) {
        if (fd_span_overlaps(fd_access_hull(write->access), fd_access_hull(mark->access))) {
            const double factor = factor_of(write->node);
            norm /= factor > 0 ? factor : 1;
        }
    }
    return norm;
}

static const fd_values *gradients_of(const fd_step_graph *graph) {
    return &graph->marked[graph->marked[FD_GRADIENT].count ? FD_GRADIENT : FD_LEAF_GRADIENT];
}

double fd_gradient_norm(const fd_step_graph *graph) {
    if (!graph || !gradients_of(graph)->count) {
        return NAN;
    }
    double squares = 0;
    for (size_t i = 0; i < gradients_of(graph)->count; i++) {
        const double norm = unclipped_norm(gradients_of(graph)->items[i]);
        squares += isnan(norm) ? 0 : norm * norm;
    }
    return sqrt(squares);
}

/* A loss scale doubles from time to time, which is no spike. It is a power of two, by which the
 * loss is multiplied last. */
static double unscaled_loss(const fd_value *mark) {
    const double loss = fd_only_element(mark->access);
    const fd_node *writer = mark->previous_write ? mark->previous_write->node : NULL;
    if (!writer || !fd_node_is(writer, FD_OP_MULTIPLY)) {
        return loss;
    }
    const double unscaled = fd_only_element(writer->values[0].access);
    int exponent = 0;
    return frexp(loss / unscaled, &exponent) == 0.5 && exponent > 1 ? unscaled : loss;
}

static watched_series *series_of(spike_search *search, const fd_rank_trace *trace, uint64_t key) {
    fd_arena *arena = &search->analysis->arena;
    key = fd_mix(key, (uintptr_t)trace->process);
    if (!fd_map_get(&search->numbers, key)) {
        watched_series *added = FD_NEW(arena, watched_series, 1);
        added->onset = -1;
        FD_PUSH(arena, search->all, added);
        fd_map_put(arena, &search->numbers, key, search->all.count);
    }
    return search->all.items[fd_map_get(&search->numbers, key) - 1];
}

/* One number of a step. */
typedef struct measurement {
    const fd_node *mark;
    size_t terms;
    double value;
} measurement;

static double least_ratio(const spike_search *search, const measurement *measured) {
    if (measured->mark->op->site->role != FD_LOSS) {
        return FD_LEAST_GRADIENT_SPIKE;
    }
    /* With no ops, a loss scale cannot be taken out. */
    const bool may_be_scaled =
        fd_is_light(search->analysis->report) && fabs(measured->value) > FD_LEAST_SCALED_LOSS;
    return may_be_scaled ? 2 * FD_LEAST_LOSS_SPIKE : FD_LEAST_LOSS_SPIKE;
}

/* `worst` becomes this spike if it says more: a loss is its rank's own, and gradients seldom are.
 */
static void judge(spike_search *search, const measurement *measured, fd_spike *worst) {
    if (!isfinite(measured->value)) {
        return;
    }
    const fd_node *mark = measured->mark;
    const bool is_in_loss = mark->op->site->role == FD_LOSS;
    const int64_t step = mark->graph->number;
    watched_series *watched =
        series_of(search, fd_trace_of(mark),
                  fd_mix(is_in_loss ? mark->op->site->index + 1 : 0, measured->terms));
    const fd_reading reading =
        fd_series_add(&watched->series, measured->value, least_ratio(search, measured));
    search->has_judged |= !isnan(reading.excess);
    if (!(reading.excess > 1)) {
        watched->onset = -1;
    } else if (watched->onset < 0) {
        watched->onset = step;
    }
    if (reading.is_spike &&
        (!worst->trace ||
         (is_in_loss == worst->summary.is_in_loss ? reading.excess > worst->excess : is_in_loss))) {
        *worst = (fd_spike){.summary = {.is_in_loss = is_in_loss,
                                        .step = step,
                                        .last_step = step,
                                        .rank = fd_rank_of(mark),
                                        .value = measured->value,
                                        .usual = reading.level},
                            .trace = fd_trace_of(mark),
                            .serial = mark->op->serial,
                            .onset = watched->onset,
                            .excess = reading.excess};
    }
}

static void judge_losses(spike_search *search, const fd_step_graph *graph, fd_spike *worst) {
    fd_analysis *analysis = search->analysis;
    FD_VECTOR(measurement) sums = {0};
    fd_map by_site = {0};
    for (size_t i = 0; i < graph->marked[FD_LOSS].count; i++) {
        const fd_value *term = graph->marked[FD_LOSS].items[i];
        const fd_site *site = term->node->op->site;
        if (fd_ignores_state(analysis->options, site)) {
            continue;
        }
        if (!fd_map_get(&by_site, site->index)) {
            FD_PUSH(&analysis->scratch, sums, (measurement){0});
            fd_map_put(&analysis->scratch, &by_site, site->index, sums.count);
        }
        measurement *sum = &sums.items[fd_map_get(&by_site, site->index) - 1];
        *sum = (measurement){term->node, sum->terms + 1, sum->value + unscaled_loss(term)};
    }
    for (size_t i = 0; i < sums.count; i++) {
        judge(search, &sums.items[i], worst);
    }
}

static void judge_step(spike_search *search, const fd_step_graph *graph, fd_spike *worst) {
    judge_losses(search, graph, worst);
    const fd_values *gradients = gradients_of(graph);
    if (gradients->count && !fd_was_skipped(graph)) {
        const fd_node *last = gradients->items[gradients->count - 1]->node;
        judge(search, &(measurement){last, gradients->count, fd_gradient_norm(graph)}, worst);
    }
}

static void *start(fd_analysis *analysis) {
    spike_search *search = FD_NEW(&analysis->arena, spike_search, 1);
    search->analysis = analysis;
    return search;
}

/* Takes the trace's latest steps out of the budget. Returns the first of them. */
static size_t take_steps(const fd_process *process, uint64_t *budget) {
    size_t first = process->steps.count;
    for (; first && !process->steps.items[first - 1].is_dropped; first--) {
        if (process->steps.items[first - 1].op_count > *budget) {
            *budget = 0;
            return first;
        }
        *budget -= process->steps.items[first - 1].op_count;
    }
    return 0;
}

/* With a limit, it searches whole ranks, first those that have a loss; or the end of just one. */
static bool begin_attempt(void *context, bool is_last) {
    (void)is_last;
    spike_search *search = context;
    fd_analysis *analysis = search->analysis;
    const fd_rank_traces *all = &analysis->run_views[0].traces;
    uint64_t budget =
        analysis->options->most_searched_ops ? analysis->options->most_searched_ops : UINT64_MAX;
    search->traces.count = 0;
    search->first_step = 0;
    search->latest = NULL;
    for (size_t i = 0; i < 2 * all->count && budget; i++) {
        fd_rank_trace *trace = all->items[i % all->count];
        const fd_process *process = trace->process;
        if ((bool)(process->roles >> FD_LOSS & 1) != (i < all->count)) {
            continue;
        }
        const size_t first = take_steps(process, &budget);
        if (first && !search->traces.count) {
            search->first_step = process->steps.items[first - 1].number + 1;
        }
        if (!first || !search->traces.count) {
            FD_PUSH(&analysis->arena, search->traces, trace);
        }
    }
    if (search->first_step || search->traces.count < all->count) {
        analysis->report->search_is_partial = true;
    }
    return true;
}

static fd_step_outcome search_step(void *context, int64_t step) {
    spike_search *search = context;
    fd_analysis *analysis = search->analysis;
    if (step < search->first_step) {
        return FD_STEP_SKIPPED;
    }
    fd_spike worst = {0};
    for (size_t i = 0; i < search->traces.count; i++) {
        fd_rank_trace *trace = search->traces.items[i];
        const fd_step_graph *graph = fd_load_step(trace, step);
        if (graph) {
            judge_step(search, graph, &worst);
            search->has_found_nan = search->has_found_nan || fd_find_nan(analysis, trace, step);
        }
        fd_run_view_close(trace->run_view);
    }
    fd_spike_summary *latest = search->latest ? &search->latest->spike : NULL;
    if (worst.trace && latest && step <= latest->last_step + FD_SPIKE_LEVEL_STEPS) {
        latest->last_step = step;
    } else if (worst.trace) {
        search->latest = fd_explain_spike(analysis, &worst, latest);
    }
    return FD_STEP_DONE;
}

static void conclude(void *context) {
    const spike_search *search = context;
    fd_report *report = search->analysis->report;
    fd_sort_findings(report);
    if (!search->has_judged && report->ranks) {
        fd_add_message(report, &report->lacking,
                       "A spike is judged against at least %d steps before it, and the run has too "
                       "few with a loss or gradients. Record more; without an optimizer, call "
                       "firstdiff.step() after each update.",
                       FD_SPIKE_FEWEST_STEPS);
    }
}

const fd_comparer fd_spike_comparer = {.pairing = FD_ONE_RUN,
                                       .start = start,
                                       .begin_attempt = begin_attempt,
                                       .step = search_step,
                                       .conclude = conclude};
