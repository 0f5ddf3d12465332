/* The op itself is to blame: the same inputs and arguments gave another result.
 *
 * Once rounding has made all inputs differ, a faulty op shows only as a jump in the error.
 * Cancellation and thresholds make jumps too. So the op must be a smooth one, on many elements,
 * whose earlier calls never magnified an error nearly as much.
 *
 * A kernel (a compiled graph, a Triton kernel or an extension) is an op like any other to the walk,
 * but less may be concluded there: its code is among its arguments, it may fill the memory that it
 * reads, and it may use state that is not recorded. fd_retype_for_kernels corrects the candidates
 * of all rules for that. */
#include "analysis/ops/rules.h"
#include "trace/reader.h"

/* An entry of fd_walk.amplification has a count of calls in these low bits, and above them the
 * largest magnification. */
enum { CALL_COUNT_BITS = 8 };

/* The name of the first input whose strides differ, or NULL. */
static const char *restrided_input(fd_walk *walk, const fd_op *a, const fd_op *b) {
    for (uint32_t i = 0; i < a->access_count && i < b->access_count; i++) {
        const fd_access *access = &a->accesses[i];
        if (access->use == FD_READS &&
            !fd_same_arrangement(access->layout, b->accesses[i].layout)) {
            return fd_report_format(walk->report, "%s",
                                    fd_slot_name(walk->scratch, a->site, access->slot));
        }
    }
    return NULL;
}

/* The name of the first input that either side did not read again, or NULL. */
static const char *reused_input(fd_walk *walk, fd_node *const nodes[2]) {
    for (int side = 0; side < 2; side++) {
        const fd_op *op = nodes[side]->op;
        for (uint32_t i = 0; i < op->access_count; i++) {
            if (op->accesses[i].is_reused) {
                return fd_report_format(
                    walk->report, "%s",
                    fd_slot_name(walk->scratch, op->site, op->accesses[i].slot));
            }
        }
    }
    return NULL;
}

static bool is_pinned(const fd_node *node) {
    return fd_fact_at(&fd_trace_of(node)->process->facts, "setting.pinned", INT64_MAX);
}

static void add_operator_details(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    fd_node *const *nodes = candidate->nodes;
    details->op = (fd_operator_details){
        .environment = fd_numeric_env_diffs(walk->report, nodes[0], nodes[1]),
        .restrided_input = restrided_input(walk, nodes[0]->op, nodes[1]->op),
        .reused_input = reused_input(walk, nodes),
        .is_nondeterministic = nodes[0]->op->site->traits & FD_NONDETERMINISTIC,
        .is_pinned = is_pinned(nodes[0]) && is_pinned(nodes[1]),
        .is_opaque = !fd_node_is(nodes[0], FD_OP_ATEN),
        .is_fused = fd_node_is(nodes[0], FD_OP_GENERATED)};
    if (candidate->type == FD_OTHER_KERNEL_CONSTANT) {
        for (int side = 0; side < 2; side++) {
            details->op.constants[side] = candidate->arguments[side]->real;
            finding->shows_not_finite |= !isfinite(details->op.constants[side]);
        }
    } else if (candidate->cause == FD_CAUSE_OPERATOR) {
        finding->shows_not_finite = fd_shows_not_finite(details->tensors);
    }
}

static fd_candidate *operator_candidate(fd_walk *walk, fd_finding_type type,
                                        fd_value *const writes[2], const fd_query *query) {
    fd_candidate *candidate = fd_new_candidate(walk, type, writes[0]->node, writes[1]->node, query);
    candidate->values[0] = writes[0];
    candidate->values[1] = writes[1];
    return candidate;
}

void fd_blame_operator(fd_walk *walk, fd_value *const writes[2], const fd_query *query) {
    fd_candidate *candidate = operator_candidate(walk, FD_OTHER_RESULT, writes, query);
    candidate->add_details = add_operator_details;
    candidate->confidence = fd_node_is(writes[0]->node, FD_OP_ATEN) ? FD_HIGH : FD_MEDIUM;
    fd_add_candidate(walk, candidate);
}

bool fd_may_jump(const fd_value *write) {
    const fd_node *node = write->node;
    return write->access->layout->elements >= FD_FEWEST_ELEMENTS_OF_JUMP &&
           node->op->site->phase != FD_OPTIMIZER &&
           (!fd_node_is(node, FD_OP_ATEN) || fd_node_is(node, FD_OP_SMOOTH));
}

void fd_check_jump(fd_walk *walk, fd_value *const writes[2], const fd_read_diff *inputs,
                   const fd_query *query) {
    const fd_node *node = writes[0]->node;
    const fd_layout *layout = writes[0]->access->layout;

    const double magnification = query->effect / fmax(inputs->error, FD_ERROR_FLOOR);
    if (!inputs->error_is_whole || isnan(inputs->error) || !isfinite(magnification)) {
        return;
    }
    const uint64_t key = fd_mix(fd_keys_of(node)->full, layout->type_key + writes[0]->position);
    const uint64_t record = fd_map_get(&walk->amplification, key);
    const uint64_t calls = record & ((1U << CALL_COUNT_BITS) - 1);
    const double largest = (double)(record >> CALL_COUNT_BITS);
    if (calls >= FD_FEWEST_CALLS_BEFORE_JUMP && magnification > FD_LEAST_MAGNIFICATION &&
        magnification > FD_LEAST_MAGNIFICATION_RISE * largest &&
        fd_is_jump(inputs->error, query->effect, layout->dtype)) {
        fd_candidate *candidate = operator_candidate(walk, FD_ERROR_JUMP, writes, query);
        candidate->add_details = fd_add_compared_tensors;
        candidate->confidence = FD_MEDIUM;
        fd_add_candidate(walk, candidate);
    }
    const uint64_t new_largest = (uint64_t)fmin(fmax(largest, ceil(magnification)), 1e15);
    fd_map_put(walk->arena, &walk->amplification, key,
               new_largest << CALL_COUNT_BITS | (calls + (calls < FD_FEWEST_CALLS_BEFORE_JUMP)));
}

/* Kernels. */

static bool has_unseen_work(const fd_step_graph *graph) {
    for (size_t i = 0; i < graph->step.op_count; i++) {
        if (fd_hides_work(graph->nodes[i].op->site) ||
            fd_node_is(&graph->nodes[i], FD_OP_GRAPH_REPLAY)) {
            return true;
        }
    }
    return false;
}

static bool fills_what_it_reads(const fd_value *read) {
    const fd_op *op = read->node->op;
    for (uint32_t i = 0; (op->site->traits & FD_KERNEL) && i < op->access_count; i++) {
        if (op->accesses[i].storage == read->access->storage &&
            fd_changes_memory(op, &op->accesses[i])) {
            return true;
        }
    }
    return false;
}

/* What unseen code writes looks like memory that changed, or that nothing wrote. A backend other
 * than Inductor may run such code in any compiled region, and returns its results in new memory. A
 * CUDA graph may write memory that no tensor of its capture stands for any more. */
static bool could_be_unseen_code(const fd_candidate *candidate) {
    const bool looks_so =
        candidate->cause == FD_CAUSE_UNSEEN_WRITE || candidate->cause == FD_CAUSE_UNINITIALIZED;
    for (int side = 0; side < 2; side++) {
        const fd_node *node = candidate->nodes[side];
        if (node && (node->graph->entry->summary.kinds & 1U << FD_REGION) &&
            ((looks_so && has_unseen_work(node->graph)) ||
             (fd_kind_of(node) == FD_FIRST_SEEN && candidate->cause != FD_CAUSE_UPSTREAM))) {
            return true;
        }
    }
    return candidate->cause == FD_CAUSE_UNINITIALIZED &&
           fills_what_it_reads(candidate->values[candidate->side]);
}

static bool reads_agree(const fd_candidate *candidate) {
    const fd_op *a = candidate->nodes[0]->op;
    const fd_op *b = candidate->nodes[1]->op;
    for (uint32_t i = 0; i < a->access_count && i < b->access_count; i++) {
        if (a->accesses[i].use == FD_READS && fd_values_differ(&a->accesses[i], &b->accesses[i])) {
            return false;
        }
    }
    return true;
}

static bool has_as_many_arguments(const fd_candidate *candidate) {
    return candidate->arguments[0] && candidate->arguments[1] &&
           candidate->arguments[0]->type == FD_REAL && candidate->arguments[1]->type == FD_REAL &&
           candidate->nodes[0]->op->argument_count == candidate->nodes[1]->op->argument_count;
}

/* The recorder gives a kernel whose source it knows two extra arguments, `constants` and `code`,
 * which stand for that source. If one of them is what differs, say so. */
static void blame_kernel_source(fd_walk *walk, fd_candidate *candidate) {
    const fd_site *site = candidate->nodes[0]->op->site;
    if (!fd_starts_with(site->parameters, "constants,code") || !candidate->values[0] ||
        (!candidate->arguments[0] && !candidate->arguments[1])) {
        return;
    }
    const char *name = fd_slot_name(walk->scratch, site, candidate->slot);
    if (fd_equal(name, "constants") && has_as_many_arguments(candidate)) {
        fd_retype(candidate, FD_OTHER_KERNEL_CONSTANT, add_operator_details);
    } else if (fd_is_one_of(name, "constants code")) {
        fd_retype(candidate, FD_OTHER_KERNEL_CODE, add_operator_details);
        /* The two versions may be equivalent, so differing inputs could be the whole cause. */
        candidate->status = reads_agree(candidate) ? candidate->status : FD_DEPENDENT;
    }
}

/* Whether the two kernels have one name and different overloads. */
static bool is_rewritten(const fd_candidate *candidate) {
    const fd_site *a = candidate->nodes[0]->op->site;
    const fd_site *b = candidate->nodes[1]->op->site;
    return fd_equal(a->name, b->name) && !fd_equal(a->overload, b->overload);
}

void fd_retype_for_kernels(fd_walk *walk, fd_candidate *candidate) {
    const bool is_at_kernel = candidate->nodes[0] && candidate->nodes[1] &&
                              (candidate->nodes[0]->op->site->traits & FD_KERNEL);
    if (could_be_unseen_code(candidate)) {
        fd_retype(candidate, FD_BEHIND_COMPILED_CODE, NULL);
        candidate->status = FD_UNTRACEABLE;
        candidate->confidence = FD_LOW;
        candidate->keys.count = 0;
    } else if (is_at_kernel && candidate->cause == FD_CAUSE_ARGUMENT) {
        blame_kernel_source(walk, candidate);
    } else if (is_at_kernel && candidate->cause == FD_CAUSE_OPERATOR && reads_agree(candidate)) {
        fd_retype(candidate, FD_OTHER_KERNEL_RESULT, add_operator_details);
    } else if (is_at_kernel && candidate->cause == FD_CAUSE_CODE_PATH && is_rewritten(candidate)) {
        fd_retype(candidate, FD_OTHER_KERNEL_CODE, add_operator_details);
    }
}
