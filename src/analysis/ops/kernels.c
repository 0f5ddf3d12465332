/* A kernel is an op like any other to the walk. What differs is what may be concluded there: its
 * code is among its arguments, it may fill the memory that it reads, and it may draw on what we do
 * not see. */
#include "analysis/ops/kernels.h"

#include "analysis/ops/one_sided_words.h"
#include "analysis/ops/walk.h"
#include "model/env_diff.h"

bool fd_changes_memory(const fd_op *op, const fd_access *access) {
    for (uint32_t i = 0; (op->site->traits & FD_KERNEL) && i < op->access_count; i++) {
        const fd_access *read = &op->accesses[i];
        if (read->use == FD_READS && fd_same_view(read, access) && fd_same_value(read, access)) {
            return false;
        }
    }
    return access->use != FD_READS;
}

static bool has_unseen_work(const fd_step_graph *graph) {
    for (size_t i = 0; i < graph->step.op_count; i++) {
        if (fd_hides_work(graph->nodes[i].op->site)) {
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

/* What unseen code writes looks to us like memory that changed or came from nowhere. A backend
 * other than Inductor may run such code in any region, and returns its results in new memory. */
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

static void describe_unseen_code(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    finding->text.summary =
        fd_report_format(walk->report,
                         "The difference is first seen at %s, in memory that compiled code may "
                         "have written, and firstdiff cannot see into that code.",
                         fd_op_title(walk->report, fd_candidate_node(candidate)));
    finding->text.next =
        "Record both runs with TORCHDYNAMO_DISABLE=1 and no CUDA graphs, so that every op is seen.";
}

static bool is_generated(const fd_node *node) { return fd_node_is(node, FD_OP_GENERATED); }

static void note_fusion(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    if (is_generated(candidate->nodes[0])) {
        fd_add_quoted_note(
            walk->report, finding,
            "torch.compile fused several ops into it, which may also lie on other lines.");
    }
}

static void describe_other_code(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    finding->text.summary =
        fd_report_format(walk->report, "The kernel %s has other code in each run.",
                         fd_op_title(walk->report, candidate->nodes[0]));
    note_fusion(walk, candidate, finding);
    finding->text.next =
        is_generated(candidate->nodes[0])
            ? "If the two are meant to be equivalent, pass --tolerance to look past "
              "them. If not, record both runs with TORCHDYNAMO_DISABLE=1."
            : "Compare the two versions of the kernel's source.";
}

static void describe_other_constants(fd_walk *walk, const fd_candidate *candidate,
                                     fd_finding *finding) {
    fd_arena *arena = &walk->scratch;
    finding->text.summary =
        fd_report_format(walk->report, "%s was compiled with the constant %s against %s.",
                         fd_op_title(walk->report, candidate->nodes[0]),
                         fd_number_text(arena, candidate->arguments[0]->real, false),
                         fd_number_text(arena, candidate->arguments[1]->real, false));
    note_fusion(walk, candidate, finding);
    finding->text.next =
        "Find where this value is set in each run; TORCHDYNAMO_DISABLE=1 shows the op "
        "that takes it.";
}

static void describe_other_result(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    const char *differences =
        fd_numeric_env_diffs(&walk->scratch, candidate->nodes[0], candidate->nodes[1]);
    finding->text.summary = fd_report_format(
        walk->report, "The kernel %s gives another result from the same inputs: %s.",
        fd_op_title(walk->report, candidate->nodes[0]),
        fd_both_values(walk->report, candidate->values[0], candidate->values[1]));
    note_fusion(walk, candidate, finding);
    if (*differences) {
        fd_add_quoted_note(walk->report, finding, "What may change how it runs: %s.", differences);
    }
    fd_add_quoted_note(
        walk->report, finding,
        "firstdiff cannot see into it. Atomic adds, autotuning and state that is not among its "
        "arguments can all do this.");
    finding->text.next = *differences
                             ? "Make those settings equal, and record again."
                             : "Run `firstdiff check`, to see whether the kernel repeats itself.";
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

/* The recorder gives a kernel whose source it knows two arguments that stand for that source. */
static void mind_source(fd_walk *walk, fd_candidate *candidate) {
    const fd_site *site = candidate->nodes[0]->op->site;
    if (!fd_starts_with(site->parameters, "constants,code") || !candidate->values[0] ||
        (!candidate->arguments[0] && !candidate->arguments[1])) {
        return;
    }
    const char *name = fd_slot_name(&walk->scratch, site, candidate->slot);
    if (fd_equal(name, "constants") && has_as_many_arguments(candidate)) {
        candidate->describe = describe_other_constants;
    } else if (fd_is_one_of(name, "constants code")) {
        candidate->cause = FD_CAUSE_CODE_PATH;
        candidate->describe = describe_other_code;
        /* Other code may compute the same, and be given other values. */
        candidate->status = reads_agree(candidate) ? candidate->status : FD_DEPENDENT;
    }
}

static bool is_rewritten(const fd_candidate *candidate) {
    const fd_site *a = candidate->nodes[0]->op->site;
    const fd_site *b = candidate->nodes[1]->op->site;
    return fd_equal(a->name, b->name) && !fd_equal(a->overload, b->overload);
}

void fd_mind_kernels(fd_walk *walk, fd_candidate *candidate) {
    const bool is_at_kernel = candidate->nodes[0] && candidate->nodes[1] &&
                              (candidate->nodes[0]->op->site->traits & FD_KERNEL);
    if (could_be_unseen_code(candidate)) {
        candidate->cause = FD_CAUSE_UPSTREAM;
        candidate->status = FD_BLIND;
        candidate->confidence = FD_LOW;
        candidate->describe = describe_unseen_code;
        candidate->keys.count = 0;
    } else if (is_at_kernel && candidate->cause == FD_CAUSE_ARGUMENT) {
        mind_source(walk, candidate);
    } else if (is_at_kernel && candidate->cause == FD_CAUSE_OPERATOR && reads_agree(candidate)) {
        candidate->describe = describe_other_result;
    } else if (is_at_kernel && candidate->cause == FD_CAUSE_CODE_PATH && is_rewritten(candidate)) {
        candidate->describe = describe_other_code;
    }
    if (candidate->describe && candidate->describe != fd_describe_wiring) {
        candidate->type = FD_QUOTED;
    }
}
