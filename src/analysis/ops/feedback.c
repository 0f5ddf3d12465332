/* Differences that may have gone out to Python and come back.
 *
 *     tokens = sample(logits / temperature)
 *     reward = torch.tensor([score(row) for row in tokens.tolist()])
 *
 * With another temperature the rewards differ too, and look like new data. No arithmetic ties them
 * to the tokens, so python_values.c cannot show the link. But once a differing value has gone out,
 * whatever Python does may follow from it. So a later candidate is a consequence, unless the traces
 * speak against that:
 *
 *   - A scalar that is the same in every step, or has few digits, is a setting.
 *   - A figure, such as a logged loss, does not turn into a batch or a count.
 *   - Data that agrees again, while differing values keep going out, was one bad batch.
 *   - A value that differs by rounding does not cause a far larger difference.
 *
 * Where only the second or the third speaks against it, the candidate stays an origin, with medium
 * confidence. All this runs after the walk from the state, so that an origin which is found only by
 * way of Python is known as such. */
#include <stdlib.h>

#include "analysis/ops/results.h"
#include "analysis/ops/rules.h"
#include "graph/step_cache.h"

/* How far back summaries are looked at; how many steps are loaded; and their share of the memory
 * budget. */
enum { MOST_STEPS_BACK = 1024, MOST_STEPS_SEARCHED = 16, BUDGET_DIVISOR = 4 };

typedef enum read_kind {
    FIGURE, /* one float, such as a loss */
    COUNT,  /* one integer that is a sum, such as that of the right answers */
    FLOATS,
    CHOICE, /* other integers and flags: tokens, actions, indices */
    READ_KIND_COUNT
} read_kind;

typedef struct python_read {
    fd_pair values;
    read_kind kind;
    double error;
} python_read;

/* The reads of a step that differ. One is left out if an earlier one of its kind has at least half
 * its error, since it could explain nothing more. That keeps the list short. */
typedef FD_VECTOR(python_read) python_reads;

/* What a candidate could have been made of. */
typedef struct feedback_query {
    const fd_node *node; /* the read must come before this; NULL if Python explains nothing */
    unsigned kinds;      /* a bit for each read_kind */
    double error;        /* of what came back, or NaN */
} feedback_query;

/* The walk's `memo` has the indices into these. */
typedef struct fd_feedback {
    FD_VECTOR(python_reads) steps;
    FD_VECTOR(feedback_query) queries; /* one for each place, since making one searches a step */
} fd_feedback;

/* What was concluded of a place, in the first step in which it had a candidate. */
enum { STANDS = 1, FOLLOWS = 2, CONCLUSION_BITS = 2 };

/* False for a clock reading that is only packed into a tensor, and so differs in any two runs. */
static bool is_from_training(fd_walk *walk, fd_value *read) {
    fd_values pending = {0};
    FD_PUSH(walk->scratch, pending, read);
    for (size_t next = 0; next < pending.count; next++) {
        const fd_values writes = fd_sources_of(&walk->flow, pending.items[next]).writes;
        for (size_t i = 0; i < writes.count; i++) {
            const fd_op *op = writes.items[i]->node->op;
            if (op->module_call || op->extras->draw || op->extras->loader ||
                op->site->phase == FD_BACKWARD || op->site->phase == FD_OPTIMIZER ||
                pending.count > FD_MOST_OPS_ON_A_CLOCK_READING) {
                return true;
            }
            const fd_values inputs = fd_inputs_of(walk->scratch, writes.items[i]);
            for (size_t k = 0; k < inputs.count; k++) {
                FD_PUSH(walk->scratch, pending, inputs.items[k]);
            }
        }
    }
    return false;
}

static read_kind kind_of(fd_walk *walk, fd_value *read) {
    const fd_layout *layout = read->access->layout;
    if (fd_dtype_is_float(layout->dtype)) {
        return layout->ndim ? FLOATS : FIGURE;
    }
    const fd_values writes = fd_sources_of(&walk->flow, read).writes;
    return !layout->ndim && writes.count == 1 && fd_node_is(writes.items[0]->node, FD_OP_SUM)
               ? COUNT
               : CHOICE;
}

static double error_between(fd_walk *walk, const fd_pair *reads) {
    const double error = fd_relative_error(reads->sides[0]->access, reads->sides[1]->access);
    const fd_values a = fd_sources_of(&walk->flow, reads->sides[0]).writes;
    const fd_values b = fd_sources_of(&walk->flow, reads->sides[1]).writes;
    return isnan(error) && a.count == 1 && b.count == 1
               ? fd_relative_error(a.items[0]->access, b.items[0]->access)
               : error;
}

/* An optimizer's step count and a sampler's indices stay inside PyTorch. */
static bool reads_for_the_job(const fd_node *node) {
    return fd_kind_of(node) == FD_ESCAPE && node->op->access_count && !node->op->extras->loader &&
           node->op->site->phase != FD_OPTIMIZER;
}

static uint64_t call_key(fd_node *node) {
    return fd_mix(fd_keys_of(node)->full, fd_call_number(node));
}

/* The alignment pairs reads of equal values first, and tokens are often equal by chance. So the
 * n-th read at a place is compared with the n-th. */
static python_reads find_reads(fd_walk *walk, fd_step_graph *graph, fd_step_graph *other) {
    fd_map calls = {0};
    for (size_t i = 0; i < other->step.op_count; i++) {
        if (reads_for_the_job(&other->nodes[i])) {
            fd_map_put(walk->scratch, &calls, call_key(&other->nodes[i]), i + 1);
        }
    }
    python_reads reads = {0};
    double largest[READ_KIND_COUNT] = {-1, -1, -1, -1};
    for (size_t i = 0; i < graph->step.op_count; i++) {
        fd_node *node = &graph->nodes[i];
        if (!reads_for_the_job(node)) {
            continue;
        }
        const uint64_t index = fd_map_get(&calls, call_key(node));
        python_read read = {.values = {{node->values, index ? other->nodes[index - 1].values
                                                            : fd_counterpart(node->values)}}};
        if (!read.values.sides[1] ||
            !fd_values_differ(node->values->access, read.values.sides[1]->access)) {
            continue;
        }
        read.kind = kind_of(walk, node->values);
        read.error =
            read.kind == FIGURE || read.kind == FLOATS ? error_between(walk, &read.values) : NAN;
        read.error = isnan(read.error) ? INFINITY : read.error;
        if (read.error > 2 * largest[read.kind] && is_from_training(walk, node->values) &&
            !fd_holds_packed_number(walk, &read.values)) {
            largest[read.kind] = read.error;
            FD_PUSH(walk->scratch, reads, read);
        }
    }
    return reads;
}

static python_reads reads_of_step(fd_walk *walk, fd_rank_trace *trace, int64_t step) {
    const uint64_t key = fd_mix(fd_hash_string("feedback") + (uint64_t)step, (uintptr_t)trace);
    if (!fd_map_get(&walk->memo, key)) {
        fd_step_graph *graph = fd_load_step(trace, step);
        fd_step_graph *other = graph ? fd_partner_graph(graph) : NULL;
        const python_reads reads = other ? find_reads(walk, graph, other) : (python_reads){0};
        FD_PUSH(walk->scratch, walk->feedback->steps, reads);
        fd_map_put(walk->scratch, &walk->memo, key, walk->feedback->steps.count);
    }
    return walk->feedback->steps.items[fd_map_get(&walk->memo, key) - 1];
}

/* From the summaries alone. */
static bool may_have_differing_read(const fd_step_entry *a, const fd_step_entry *b) {
    return a->summary.ending == FD_CUT || b->summary.ending == FD_CUT ||
           ((a->summary.kinds & b->summary.kinds & 1U << FD_ESCAPE) &&
            a->summary.digests[FD_NO_ROLE] != b->summary.digests[FD_NO_ROLE]);
}

typedef struct earlier_reads {
    fd_pair any;
    fd_pair fitting;
} earlier_reads;

/* The earliest of each, in the steps that are searched. */
static earlier_reads find_earlier_reads(fd_walk *walk, const feedback_query *query) {
    const int side = fd_side_of(query->node);
    fd_rank_trace *trace = side ? fd_trace_of(query->node)->partner : fd_trace_of(query->node);
    const size_t budget =
        fd_search_budget(trace->run_view) / BUDGET_DIVISOR / trace->run_view->traces.count;
    earlier_reads found = {0};
    size_t bytes = 0;
    for (int64_t step = query->node->graph->number, searched = 0;
         searched < MOST_STEPS_SEARCHED && (searched < 2 || bytes < budget); step--) {
        const fd_step_entry *a = fd_step_entry_of(trace, step);
        const fd_step_entry *b = fd_step_entry_of(trace->partner, step);
        if (!a || !b || query->node->graph->number - step > MOST_STEPS_BACK) {
            break;
        }
        if (!may_have_differing_read(a, b)) {
            continue;
        }
        searched++;
        bytes += fd_graph_bytes(a) + fd_graph_bytes(b);
        const python_reads reads = reads_of_step(walk, trace, step);
        for (size_t i = reads.count; i-- > 0;) {
            const python_read *read = &reads.items[i];
            if (read->values.sides[side]->node->op->serial >= query->node->op->serial ||
                query->error > FD_JUMP_FACTOR * fmax(read->error, FD_ERROR_FLOOR)) {
                continue;
            }
            found.any = read->values;
            if (query->kinds >> read->kind & 1) {
                found.fitting = read->values;
            }
        }
    }
    return found;
}

/* What each kind of candidate could have been made of. */

enum { ANY_READ = (1U << READ_KIND_COUNT) - 1, DATA_READS = 1U << FLOATS | 1U << CHOICE };

/* Whether the op is given the same scalars at its first call in the step after, or else before. */
static bool repeats_arguments(const fd_node *node) {
    const uint64_t place = fd_keys_of(node)->full;
    for (int64_t offset = 1; offset >= -1; offset -= 2) {
        const fd_step_graph *graph = fd_load_step(fd_trace_of(node), node->graph->number + offset);
        for (size_t i = 0; graph && i < graph->step.op_count; i++) {
            if (fd_keys_of(&graph->nodes[i])->full == place) {
                return fd_mix_arguments(0, graph->nodes[i].op) == fd_mix_arguments(0, node->op);
            }
        }
    }
    return false;
}

static bool has_few_digits(const fd_argument *argument) {
    return argument->type != FD_REAL || fd_has_few_digits(argument->real);
}

static bool is_number(const fd_argument *argument) {
    return argument && (argument->type == FD_INTEGER || argument->type == FD_REAL);
}

static bool is_setting(const fd_candidate *candidate) {
    const fd_argument *const *arguments = candidate->arguments;
    if (!is_number(arguments[0]) || !is_number(arguments[1])) {
        return true;
    }
    if (arguments[0]->type == FD_REAL &&
        fd_looks_like_settings(arguments[0]->real, fd_argument_number(arguments[1]))) {
        return true;
    }
    return repeats_arguments(candidate->nodes[0]) && repeats_arguments(candidate->nodes[1]);
}

static feedback_query query_for_number(const fd_candidate *candidate) {
    const fd_argument *const *arguments = candidate->arguments;
    const bool may_be_count = has_few_digits(arguments[0]) && has_few_digits(arguments[1]);
    const double a = fd_argument_number(arguments[0]);
    return (feedback_query){candidate->nodes[0],
                            may_be_count ? 1U << COUNT | 1U << CHOICE : ANY_READ,
                            fabs((fd_argument_number(arguments[1]) - a) / a)};
}

static feedback_query query_for_data(const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    const fd_layout *layout = candidate->values[0]->access->layout;
    const bool is_float = fd_dtype_is_float(layout->dtype);
    const bool holds_figures =
        layout->ndim <= 1 && layout->elements <= (is_float ? FD_MOST_ELEMENTS_FROM_A_NUMBER : 1);
    const unsigned kinds = holds_figures ? ANY_READ : DATA_READS;
    /* A loader's data is nearly always there before training starts. */
    return (feedback_query){node, node->op->extras->loader ? 0 : kinds,
                            is_float ? candidate->error : NAN};
}

/* A loop that runs until a token or an action says stop runs one place more often in one run. */
static bool is_in_loop_of_both_runs(const fd_node *node) { return fd_count_calls(node, true) > 0; }

static feedback_query query_for(fd_walk *walk, const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    switch (candidate->type) {
    case FD_OTHER_DATA:
        return query_for_data(candidate);
    case FD_OTHER_ARGUMENT:
    case FD_OTHER_VIEW:
        return is_setting(candidate) ? (feedback_query){0} : query_for_number(candidate);
    case FD_OTHER_LIST_LENGTH:
    case FD_OTHER_LIST_ORDER:
        return (feedback_query){node, DATA_READS, NAN};
    case FD_OTHER_OPS:
    case FD_OTHER_TENSOR:
        return (feedback_query){node, is_in_loop_of_both_runs(node) ? 1U << CHOICE : 0, NAN};
    case FD_OTHER_GENERATOR_STATE:
        node = fd_first_extra_draw(candidate);
        return (feedback_query){node && is_in_loop_of_both_runs(node) ? node : NULL, DATA_READS,
                                NAN};
    case FD_OTHER_HYPERPARAMETERS:
        return (feedback_query){fd_is_sudden_rate_change(walk, candidate) ? node : NULL, ANY_READ,
                                NAN};
    default:
        return (feedback_query){0};
    }
}

/* Linking. */

/* The candidates that this adds reach training state only if Python did pass the difference on. */
static void walk_from_read(fd_walk *walk, const fd_candidate *candidate, const fd_pair *read) {
    const size_t known = walk->candidates.count;
    if (!fd_was_seen(read->sides[0])) {
        fd_set_seen(read->sides[0]);
        const fd_query query = {candidate->downstream, NAN, false};
        fd_explain_reads(walk, read->sides[0], read->sides[1], &query);
        fd_drain_queue(walk);
    }
    for (size_t i = known; i < walk->candidates.count; i++) {
        walk->candidates.items[i]->goes_through = read->sides[0]->node;
    }
}

static void make_consequence(fd_candidate *candidate) {
    candidate->status = FD_DERIVED;
    /* An earlier candidate of its line may have come before any read, and be the origin. */
    if (candidate->cause != FD_CAUSE_RANDOM) {
        candidate->derived_keys.count = 0;
    }
}

/* All draws of a generator share one detour, and all ops of an optimizer its settings. */
static uint64_t place_of(const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    uint64_t place = fd_keys_of(node)->full;
    if (candidate->type == FD_OTHER_GENERATOR_STATE) {
        place = node->op->extras->draw->generator;
    } else if (candidate->type == FD_OTHER_HYPERPARAMETERS) {
        place = candidate->settings_key;
    }
    return fd_mix(fd_mix(place, candidate->type), (uint64_t)fd_rank_of(node));
}

static feedback_query remembered_query(fd_walk *walk, const fd_candidate *candidate) {
    const uint64_t key = fd_mix(fd_hash_string("query"), place_of(candidate));
    if (!fd_map_get(&walk->memo, key)) {
        FD_PUSH(walk->scratch, walk->feedback->queries, query_for(walk, candidate));
        fd_map_put(walk->scratch, &walk->memo, key, walk->feedback->queries.count);
    }
    feedback_query query = walk->feedback->queries.items[fd_map_get(&walk->memo, key) - 1];
    if (query.node && candidate->cause != FD_CAUSE_RANDOM) {
        query.node = fd_candidate_node(candidate);
    }
    return query;
}

static bool differs_in_next_step(fd_walk *walk, const fd_node *read) {
    const python_reads next = reads_of_step(walk, fd_trace_of(read), read->graph->number + 1);
    for (size_t i = 0; i < next.count; i++) {
        if (next.items[i].values.sides[0]->node->op->site == read->op->site) {
            return true;
        }
    }
    return false;
}

/* Whether differing values keep going out at `read`, and yet the candidate's line supplies equal
 * data again in the next step. A few numbers, or integers, could do so by chance. */
static bool is_one_bad_batch(fd_walk *walk, const fd_candidate *candidate, const fd_node *read) {
    fd_node *node = candidate->nodes[0];
    const fd_layout *layout =
        candidate->type == FD_OTHER_DATA ? candidate->values[0]->access->layout : NULL;
    if (!layout || !fd_dtype_is_float(layout->dtype) || layout->ndim < 2 || !fd_is_entry(node) ||
        read->graph->number >= node->graph->number || !differs_in_next_step(walk, read)) {
        return false;
    }
    const fd_step_graph *next = fd_load_step(fd_trace_of(node), node->graph->number + 1);
    size_t equal = 0;
    for (size_t i = 0; next && i < next->value_count; i++) {
        const fd_value *value = &next->values[i];
        if (value->node->op->site == node->op->site &&
            value->access->layout->type_key == layout->type_key) {
            const fd_value *other = fd_counterpart(value);
            if (!other || !fd_same_value(value->access, other->access)) {
                return false;
            }
            equal += value->access->digest != 0;
        }
    }
    return equal;
}

static void link_candidate(fd_walk *walk, fd_candidate *candidate) {
    const uint64_t place = place_of(candidate);
    const uint64_t known = fd_map_get(&walk->feedback_places, place);
    const uint64_t step = (uint64_t)candidate->step << CONCLUSION_BITS;
    const bool is_same_step = (known ^ step) >> CONCLUSION_BITS == 0;
    if (known && !is_same_step) {
        if (!(known & STANDS)) {
            make_consequence(candidate);
        }
        return;
    }
    /* Most candidates come after no read at all, which is quicker to find out. */
    const feedback_query any = {fd_candidate_node(candidate), 0, NAN};
    const feedback_query query = find_earlier_reads(walk, &any).any.sides[0]
                                     ? remembered_query(walk, candidate)
                                     : (feedback_query){0};
    const earlier_reads reads = query.node ? find_earlier_reads(walk, &query) : (earlier_reads){0};
    const bool follows =
        reads.fitting.sides[0] && !is_one_bad_batch(walk, candidate, reads.fitting.sides[0]->node);
    fd_map_put(walk->arena, &walk->feedback_places, place,
               known | step | (follows ? FOLLOWS : STANDS));
    if (follows) {
        candidate->comes_after = reads.fitting.sides[0]->node;
        make_consequence(candidate);
        walk_from_read(walk, candidate, &reads.fitting);
    } else if (reads.any.sides[0]) {
        candidate->comes_after = reads.any.sides[0]->node;
    }
}

void fd_link_feedback(fd_walk *walk) {
    if (walk->report->question != FD_ASKED_DIFF) {
        return;
    }
    walk->feedback = walk->feedback ? walk->feedback : FD_NEW(walk->scratch, fd_feedback, 1);
    for (size_t i = 0; i < walk->candidates.count; i++) {
        if (walk->candidates.items[i]->status == FD_INDEPENDENT) {
            link_candidate(walk, walk->candidates.items[i]);
        }
    }
}
