/* Dataflow that passes through Python.
 *
 *     scale = 1 / norm.item()
 *     grad.mul_(scale)
 *
 * If `norm` differs, then `mul_` gets another argument, and would look like a second origin. A
 * trace has both ends, and not the arithmetic between. One end is a Python read (an op of kind
 * FD_ESCAPE: `item`, `tolist`, `numpy`), and the other an argument, a new tensor or a branch. So a
 * read is taken to explain a later candidate only if the two differ in the same way. The candidate
 * is then derived, and the walk goes on from the read. */
#include "analysis/ops/results.h"
#include "analysis/ops/rules.h"

/* Bounds the search that each candidate makes. */
enum { MOST_READS_TRIED = 1024 };

/* The pairs of Python reads in a step whose values differ, in run A's order. Those with a clock
 * reading in them are left out: their error is random, and could fit any candidate. */
static const fd_pairs *differing_python_reads(fd_walk *walk, fd_step_graph *graph) {
    const uint64_t key = fd_mix(fd_hash_string("escapes"), (uintptr_t)graph);
    const uint64_t known = fd_map_get(&walk->memo, key);
    if (known) {
        return &walk->python_reads.items[known - 1];
    }
    fd_pairs pairs = {0};
    for (size_t i = 0; i < graph->value_count; i++) {
        fd_value *read = &graph->values[i];
        fd_value *other = fd_kind_of(read->node) == FD_ESCAPE ? fd_counterpart(read) : NULL;
        if (other && fd_values_differ(read->access, other->access) &&
            !fd_holds_packed_number(walk, &(fd_pair){{read, other}})) {
            FD_PUSH(walk->scratch, pairs, (fd_pair){{read, other}});
        }
    }
    FD_PUSH(walk->scratch, walk->python_reads, pairs);
    fd_map_put(walk->scratch, &walk->memo, key, walk->python_reads.count);
    return &walk->python_reads.items[walk->python_reads.count - 1];
}

static double relative_gap(double a, double b) { return fabs(a - b) / fmin(fabs(a), fabs(b)); }

static bool is_comparable(double x, double y) {
    const double factor = x < FD_PYTHON_ROUNDING_ERROR && y < FD_PYTHON_ROUNDING_ERROR
                              ? FD_PYTHON_ROUNDING_FACTOR
                              : FD_PYTHON_ERROR_FACTOR;
    return x > 0 && y > 0 && x <= factor * y && y <= factor * x;
}

/* The number that came back from Python on one side, or NaN if it is not a single one. */
static double number_in(const fd_candidate *candidate, int side) {
    const fd_argument *argument = candidate->arguments[side];
    if (argument) {
        return argument->type == FD_TEXT ? NAN : fd_argument_number(argument);
    }
    return candidate->cause == FD_CAUSE_INPUT && candidate->values[side]
               ? fd_only_element(candidate->values[side]->access)
               : NAN;
}

/* Whether what differs at the candidate is an integer, an index or a view, and no float. */
static bool is_integral(const fd_candidate *candidate) {
    if (candidate->arguments[0]) {
        return candidate->arguments[0]->type == FD_INTEGER;
    }
    return candidate->values[0] &&
           (candidate->values[0]->access->use != FD_WRITES ||
            !fd_dtype_is_float(candidate->values[0]->access->layout->dtype));
}

/* Whether the candidate could have been computed from these reads. The same numbers always fit.
 * Unless `must_be_exact`, so do a boolean for a branch, the optimizer's reads for its own
 * arguments, integers for an index, and any values of a comparable relative error. */
static bool explains(const fd_pair *python_read, const fd_candidate *candidate,
                     bool must_be_exact) {
    const fd_access *a = python_read->sides[0]->access;
    const fd_access *b = python_read->sides[1]->access;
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
        python_read->sides[0]->node->op->site->phase == FD_OPTIMIZER) {
        return true;
    }
    if (a->layout->elements != 1 && !is_float) {
        return is_integral(candidate);
    }
    if (is_float && is_integral(candidate)) {
        return false;
    }
    const double read_error =
        a->layout->elements == 1 ? relative_gap(out[0], out[1]) : fd_relative_error(a, b);
    if (!isnan(in[0])) {
        return is_comparable(read_error, relative_gap(in[0], in[1]));
    }
    return candidate->cause == FD_CAUSE_INPUT && is_comparable(read_error, candidate->error) &&
           (a->layout->elements > FD_MOST_LOGGED_ELEMENTS ||
            candidate->values[0]->access->layout->elements <= FD_MOST_ELEMENTS_FROM_A_NUMBER);
}

static void explain_python_read(fd_walk *walk, const fd_candidate *candidate,
                                const fd_pair *python_read) {
    if (!fd_was_seen(python_read->sides[0])) {
        fd_set_seen(python_read->sides[0]);
        const fd_query query = {candidate->downstream, NAN, false};
        fd_explain_reads(walk, python_read->sides[0], python_read->sides[1], &query);
    }
}

/* About how many of the reads come before the op. It is exact only for run A, by whose order they
 * are sorted. */
static size_t count_before(const fd_pairs *python_reads, const fd_node *node) {
    size_t low = 0;
    for (size_t high = python_reads->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (python_reads->items[middle].sides[fd_side_of(node)]->node->op->serial <
            node->op->serial) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* Sends the walk on to the latest read in this step that explains the candidate, if there is one.
 */
static bool follow_python_read(fd_walk *walk, const fd_candidate *candidate, fd_step_graph *graph,
                               bool must_be_exact) {
    const fd_pairs python_reads = graph ? *differing_python_reads(walk, graph) : (fd_pairs){0};
    const fd_node *node = fd_candidate_node(candidate);
    const size_t end = python_reads.count > MOST_READS_TRIED ? count_before(&python_reads, node)
                                                             : python_reads.count;
    const size_t start = end > MOST_READS_TRIED ? end - MOST_READS_TRIED : 0;
    for (size_t i = end; i-- > start;) {
        const fd_pair *python_read = &python_reads.items[i];
        if (python_read->sides[fd_side_of(node)]->node->op->serial < node->op->serial &&
            explains(python_read, candidate, must_be_exact)) {
            explain_python_read(walk, candidate, python_read);
            return true;
        }
    }
    return false;
}

/* A tensor that is used as an index is read just before the op. This finds that read without the
 * alignment, which may have paired it with another. */
static fd_value *python_read_just_before(const fd_node *node, double number) {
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

static bool follow_adjacent_reads(fd_walk *walk, const fd_candidate *candidate) {
    if (!candidate->nodes[0] || !candidate->nodes[1]) {
        return false;
    }
    const fd_pair python_read = {
        {python_read_just_before(candidate->nodes[0], number_in(candidate, 0)),
         python_read_just_before(candidate->nodes[1], number_in(candidate, 1))}};
    if (!python_read.sides[0] || !python_read.sides[1]) {
        return false;
    }
    explain_python_read(walk, candidate, &python_read);
    return true;
}

bool fd_trace_through_python(fd_walk *walk, fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    fd_rank_trace *trace = fd_side_of(node) ? fd_trace_of(node)->partner : fd_trace_of(node);
    const int64_t step = node->graph->number;
    if (candidate->is_certain || candidate->status != FD_INDEPENDENT) {
        return false;
    }
    return follow_adjacent_reads(walk, candidate) ||
           follow_python_read(walk, candidate, fd_load_step(trace, step), true) ||
           follow_python_read(walk, candidate, fd_load_step(trace, step), false) ||
           (!isnan(number_in(candidate, 0)) &&
            follow_python_read(walk, candidate, fd_load_step(trace, step - 1), true));
}
