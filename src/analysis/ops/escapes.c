/* Dataflow passes through Python too: `item` takes a number out, and it comes back as an argument,
 * a new tensor or a branch. We see both ends and not the arithmetic between, so an escape explains
 * a candidate only if it differs in the same way. */
#include "analysis/ops/walk.h"

/* Bounds the search that each candidate makes. */
enum { MOST_ESCAPES_TRIED = 1024 };

/* The pairs of escapes in a step whose values differ, in run A's order. */
static const fd_pairs *differing_escapes(fd_walk *walk, fd_step_graph *graph) {
    const uint64_t key = fd_mix(fd_hash_string("escapes"), (uintptr_t)graph);
    const uint64_t known = fd_map_get(&walk->memo, key);
    if (known) {
        return &walk->escapes.items[known - 1];
    }
    fd_pairs pairs = {0};
    for (size_t i = 0; i < graph->value_count; i++) {
        fd_value *read = &graph->values[i];
        fd_value *other = fd_kind_of(read->node) == FD_ESCAPE ? fd_counterpart(read) : NULL;
        if (other && fd_values_differ(read->access, other->access)) {
            FD_PUSH(&walk->scratch, pairs, (fd_pair){{read, other}});
        }
    }
    FD_PUSH(&walk->scratch, walk->escapes, pairs);
    fd_map_put(&walk->scratch, &walk->memo, key, walk->escapes.count);
    return &walk->escapes.items[walk->escapes.count - 1];
}

static double relative_gap(double a, double b) { return fabs(a - b) / fmin(fabs(a), fabs(b)); }

static bool is_comparable(double x, double y) {
    const double factor = x < FD_PYTHON_ROUNDING_ERROR && y < FD_PYTHON_ROUNDING_ERROR
                              ? FD_PYTHON_ROUNDING_FACTOR
                              : FD_PYTHON_ERROR_FACTOR;
    return x > 0 && y > 0 && x <= factor * y && y <= factor * x;
}

static double number_in(const fd_candidate *candidate, int side) {
    const fd_argument *argument = candidate->arguments[side];
    if (argument) {
        return argument->type == FD_TEXT   ? NAN
               : argument->type == FD_REAL ? argument->real
                                           : (double)argument->integer;
    }
    return candidate->cause == FD_CAUSE_INPUT && candidate->values[side]
               ? fd_only_element(candidate->values[side]->access)
               : NAN;
}

static bool is_integral(const fd_candidate *candidate) {
    if (candidate->arguments[0]) {
        return candidate->arguments[0]->type == FD_INTEGER;
    }
    return candidate->values[0] &&
           (candidate->values[0]->access->use != FD_WRITES ||
            !fd_dtype_is_float(candidate->values[0]->access->layout->dtype));
}

static bool explains(const fd_pair *escape, const fd_candidate *candidate, bool must_be_exact) {
    const fd_access *a = escape->sides[0]->access;
    const fd_access *b = escape->sides[1]->access;
    const double out[] = {fd_only_element(a), fd_only_element(b)};
    const double in[] = {number_in(candidate, 0), number_in(candidate, 1)};
    const bool is_float = fd_dtype_is_float(a->layout->dtype);
    if (fabs(out[0]) == fabs(in[0]) && fabs(out[1]) == fabs(in[1])) {
        return true;
    }
    if (must_be_exact) {
        return false;
    }
    if (candidate->cause == FD_CAUSE_CODE_PATH) {
        return a->layout->dtype == FD_BOOL && a->layout->elements == 1;
    }
    /* An optimizer works its corrections out from its step count. */
    if (candidate->cause == FD_CAUSE_ARGUMENT &&
        fd_candidate_node(candidate)->op->site->phase == FD_OPTIMIZER &&
        escape->sides[0]->node->op->site->phase == FD_OPTIMIZER) {
        return true;
    }
    if (a->layout->elements != 1 && !is_float) {
        return is_integral(candidate);
    }
    if (is_float && is_integral(candidate)) {
        return false;
    }
    const double escaped =
        a->layout->elements == 1 ? relative_gap(out[0], out[1]) : fd_relative_error(a, b);
    if (!isnan(in[0])) {
        return is_comparable(escaped, relative_gap(in[0], in[1]));
    }
    return candidate->cause == FD_CAUSE_INPUT && is_comparable(escaped, candidate->error) &&
           (a->layout->elements > 1 ||
            candidate->values[0]->access->layout->elements <= FD_MOST_ELEMENTS_FROM_A_NUMBER);
}

static void explain_escape(fd_walk *walk, const fd_candidate *candidate, const fd_pair *escape) {
    if (!fd_was_seen(escape->sides[0])) {
        fd_set_seen(escape->sides[0]);
        const fd_query why = {candidate->downstream, NAN, false};
        fd_explain_reads(walk, escape->sides[0], escape->sides[1], &why);
    }
}

/* About how many come before the op: run B's need not be in order. */
static size_t count_before(const fd_pairs *escapes, const fd_node *node) {
    size_t low = 0;
    for (size_t high = escapes->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (escapes->items[middle].sides[fd_side_of(node)]->node->op->serial < node->op->serial) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static bool follow_escape(fd_walk *walk, const fd_candidate *candidate, fd_step_graph *graph,
                          bool must_be_exact) {
    const fd_pairs escapes = graph ? *differing_escapes(walk, graph) : (fd_pairs){0};
    const fd_node *node = fd_candidate_node(candidate);
    const size_t end =
        escapes.count > MOST_ESCAPES_TRIED ? count_before(&escapes, node) : escapes.count;
    const size_t start = end > MOST_ESCAPES_TRIED ? end - MOST_ESCAPES_TRIED : 0;
    for (size_t i = end; i-- > start;) {
        const fd_pair *escape = &escapes.items[i];
        if (escape->sides[fd_side_of(node)]->node->op->serial < node->op->serial &&
            explains(escape, candidate, must_be_exact)) {
            explain_escape(walk, candidate, escape);
            return true;
        }
    }
    return false;
}

/* A tensor that is used as an index escapes just before the op, however the runs are aligned. */
static fd_value *escape_just_before(const fd_node *node, double number) {
    const size_t index = fd_index_of(node);
    for (size_t back = 1; back <= index && back <= FD_MOST_OPS_SINCE_INDEX_READ; back++) {
        const fd_node *earlier = node - back;
        if (fd_kind_of(earlier) == FD_ESCAPE && earlier->op->access_count &&
            fd_only_element(earlier->op->accesses) == number) {
            return earlier->values;
        }
    }
    return NULL;
}

static bool follow_adjacent_escapes(fd_walk *walk, const fd_candidate *candidate) {
    if (!candidate->nodes[0] || !candidate->nodes[1]) {
        return false;
    }
    const fd_pair escape = {{escape_just_before(candidate->nodes[0], number_in(candidate, 0)),
                             escape_just_before(candidate->nodes[1], number_in(candidate, 1))}};
    if (!escape.sides[0] || !escape.sides[1]) {
        return false;
    }
    explain_escape(walk, candidate, &escape);
    return true;
}

bool fd_trace_through_python(fd_walk *walk, fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    fd_rank_trace *trace = fd_side_of(node) ? fd_trace_of(node)->partner : fd_trace_of(node);
    const int64_t step = node->graph->number;
    if (candidate->is_certain || candidate->status != FD_INDEPENDENT) {
        return false;
    }
    return follow_adjacent_escapes(walk, candidate) ||
           follow_escape(walk, candidate, fd_load_step(trace, step), true) ||
           follow_escape(walk, candidate, fd_load_step(trace, step), false) ||
           (!isnan(number_in(candidate, 0)) &&
            follow_escape(walk, candidate, fd_load_step(trace, step - 1), true));
}
