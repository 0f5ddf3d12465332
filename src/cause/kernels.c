/* A kernel is an op like any other to the walk. What differs is what may be concluded there: its
 * code is among its arguments, it may fill the memory that it reads, and it may draw on what we do
 * not see. */
#include "cause/kernels.h"

#include "cause/contrasts.h"
#include "cause/walk.h"

bool fd_changes_memory(const fd_op *op, const fd_access *access) {
    for (uint32_t i = 0; (op->site->traits & FD_KERNEL) && i < op->access_count; i++) {
        const fd_access *read = &op->accesses[i];
        if (read->use == FD_READS && fd_same_view(read, access) && fd_same_value(read, access)) {
            return false;
        }
    }
    return access->use != FD_READS;
}

static bool has_unseen_work(const fd_page *page) {
    for (size_t i = 0; i < page->step.op_count; i++) {
        if (fd_hides_work(page->nodes[i].op->site)) {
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
static bool could_be_unseen_code(const fd_lead *lead) {
    const bool looks_so =
        lead->cause == FD_CAUSE_UNSEEN_WRITE || lead->cause == FD_CAUSE_UNINITIALIZED;
    for (int side = 0; side < 2; side++) {
        const fd_node *node = lead->nodes[side];
        if (node && (node->page->entry->summary.kinds & 1U << FD_REGION) &&
            ((looks_so && has_unseen_work(node->page)) ||
             (fd_kind_of(node) == FD_FIRST_SEEN && lead->cause != FD_CAUSE_UPSTREAM))) {
            return true;
        }
    }
    return lead->cause == FD_CAUSE_UNINITIALIZED && fills_what_it_reads(lead->values[lead->side]);
}

static void describe_unseen_code(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    finding->summary =
        fd_say(walk->report,
               "The difference is first seen at %s, in memory that compiled code may "
               "have written, and firstdiff cannot see into that code.",
               fd_op_title(walk->report, fd_lead_node(lead)));
    finding->next =
        "Record both runs with TORCHDYNAMO_DISABLE=1 and no CUDA graphs, so that every op is seen.";
}

static bool is_generated(const fd_node *node) {
    return fd_starts_with(fd_name_of(node), "inductor::");
}

static void note_fusion(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    if (is_generated(lead->nodes[0])) {
        fd_note(walk->report, finding,
                "torch.compile fused several ops into it, which may also lie on other lines.");
    }
}

static void describe_other_code(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    finding->summary = fd_say(walk->report, "The kernel %s has other code in each run.",
                              fd_op_title(walk->report, lead->nodes[0]));
    note_fusion(walk, lead, finding);
    finding->next = is_generated(lead->nodes[0])
                        ? "If the two are meant to be equivalent, pass --tolerance to look past "
                          "them. If not, record both runs with TORCHDYNAMO_DISABLE=1."
                        : "Compare the two versions of the kernel's source.";
}

static void describe_other_constants(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    fd_arena *arena = &walk->scratch;
    finding->summary = fd_say(walk->report, "%s was compiled with the constant %s against %s.",
                              fd_op_title(walk->report, lead->nodes[0]),
                              fd_number_text(arena, lead->arguments[0]->real, false),
                              fd_number_text(arena, lead->arguments[1]->real, false));
    note_fusion(walk, lead, finding);
    finding->next = "Find where this value is set in each run; TORCHDYNAMO_DISABLE=1 shows the op "
                    "that takes it.";
}

static void describe_other_result(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    const char *differences = fd_numeric_contrasts(&walk->scratch, lead->nodes[0], lead->nodes[1]);
    finding->summary =
        fd_say(walk->report, "The kernel %s gives another result from the same inputs: %s.",
               fd_op_title(walk->report, lead->nodes[0]),
               fd_both_values(walk->report, lead->values[0], lead->values[1]));
    note_fusion(walk, lead, finding);
    if (*differences) {
        fd_note(walk->report, finding, "What may change how it runs: %s.", differences);
    }
    fd_note(walk->report, finding,
            "firstdiff cannot see into it. Atomic adds, autotuning and state that is not among its "
            "arguments can all do this.");
    finding->next = *differences
                        ? "Make those settings equal, and record again."
                        : "Run `firstdiff check`, to see whether the kernel repeats itself.";
}

static bool reads_agree(const fd_lead *lead) {
    const fd_op *a = lead->nodes[0]->op;
    const fd_op *b = lead->nodes[1]->op;
    for (uint32_t i = 0; i < a->access_count && i < b->access_count; i++) {
        if (a->accesses[i].use == FD_READS && fd_values_differ(&a->accesses[i], &b->accesses[i])) {
            return false;
        }
    }
    return true;
}

static bool has_as_many_arguments(const fd_lead *lead) {
    return lead->arguments[0] && lead->arguments[1] && lead->arguments[0]->type == FD_REAL &&
           lead->arguments[1]->type == FD_REAL &&
           lead->nodes[0]->op->argument_count == lead->nodes[1]->op->argument_count;
}

/* The recorder gives a kernel whose source it knows two arguments that stand for that source. */
static void mind_source(fd_walk *walk, fd_lead *lead) {
    const fd_site *site = lead->nodes[0]->op->site;
    if (!fd_starts_with(site->parameters, "constants,code") || !lead->values[0] ||
        (!lead->arguments[0] && !lead->arguments[1])) {
        return;
    }
    const char *name = fd_slot_name(&walk->scratch, site, lead->slot);
    if (fd_equal(name, "constants") && has_as_many_arguments(lead)) {
        lead->describe = describe_other_constants;
    } else if (fd_is_one_of(name, "constants code")) {
        lead->cause = FD_CAUSE_CODE_PATH;
        lead->describe = describe_other_code;
        /* Other code may compute the same, and be given other values. */
        lead->standing = reads_agree(lead) ? lead->standing : FD_DEPENDENT;
    }
}

static bool is_rewritten(const fd_lead *lead) {
    const fd_site *a = lead->nodes[0]->op->site;
    const fd_site *b = lead->nodes[1]->op->site;
    return fd_equal(a->name, b->name) && !fd_equal(a->overload, b->overload);
}

void fd_mind_kernels(fd_walk *walk, fd_lead *lead) {
    const bool is_at_kernel =
        lead->nodes[0] && lead->nodes[1] && (lead->nodes[0]->op->site->traits & FD_KERNEL);
    if (could_be_unseen_code(lead)) {
        lead->cause = FD_CAUSE_UPSTREAM;
        lead->standing = FD_BLIND;
        lead->confidence = FD_LOW;
        lead->describe = describe_unseen_code;
        lead->keys.count = 0;
    } else if (is_at_kernel && lead->cause == FD_CAUSE_ARGUMENT) {
        mind_source(walk, lead);
    } else if (is_at_kernel && lead->cause == FD_CAUSE_OPERATOR && reads_agree(lead)) {
        lead->describe = describe_other_result;
    } else if (is_at_kernel && lead->cause == FD_CAUSE_CODE_PATH && is_rewritten(lead)) {
        lead->describe = describe_other_code;
    }
}
