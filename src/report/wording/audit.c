/* The sentences of `audit`. */
#include "model/audit.h"

#include <inttypes.h>

#include "base/text.h"
#include "report/wording/wording.h"

static const fd_audit_details *details_of(const fd_wording *to) {
    return to->finding->details.audit;
}

static const char *op_name(const fd_wording *to) { return to->finding->locations[0]->op; }

static const char *machine(const fd_wording *to) {
    return fd_phrase(to, "%s of host %s", details_of(to)->device, to->finding->locations[0]->host);
}

static const char *error_text(const fd_wording *to) {
    if (details_of(to)->allowed == 0) {
        return "other integers";
    }
    return fd_phrase(to, "a relative error of %.2g, where rounding explains %.2g",
                     to->finding->relative_error, details_of(to)->allowed);
}

static void note_script(fd_wording *to) {
    if (details_of(to)->script) {
        fd_word_note(to, "To run this call alone: python %s%s", details_of(to)->script,
                     details_of(to)->is_pytorchs ? "" : " MODULE_THAT_REGISTERS_THE_OP");
    }
}

static void note_state(fd_wording *to) {
    if (details_of(to)->keeps_state) {
        fd_word_note(to, "The op changes Python state or a generator, and may mean to vary.");
    }
    note_script(to);
}

void fd_word_audit_varies(fd_wording *to) {
    const fd_audit_details *details = details_of(to);
    to->summary = fd_phrase(to,
                            "%s is nondeterministic: on the same inputs, %" PRIu64
                            " calls gave %" PRIu64 " different results, on %s.",
                            op_name(to), details->runs, details->distinct_results, machine(to));
    to->next = details->is_pytorchs
                   ? "Call torch.use_deterministic_algorithms(True), or replace the op. If it is "
                     "meant to be deterministic, audit on another machine."
                   : "Fix the order in which the kernel adds, and look for a race or a read of "
                     "unwritten memory in it.";
    note_state(to);
}

void fd_word_audit_one_off(fd_wording *to) {
    const fd_audit_details *details = details_of(to);
    to->summary =
        fd_phrase(to,
                  "%s gave another result once in %" PRIu64 " calls on the same inputs, "
                  "in %" PRIu64 " of %" PRIu64 " elements, on %s.",
                  op_name(to), details->runs, details->differing, details->elements, machine(to));
    to->next = "Test that device's hardware, and move the job off it. If other machines show the "
               "same op, look for a rare race in its kernel.";
    fd_word_note(to, details->job_got_odd_result
                         ? "The job went on with the odd result."
                         : "The odd result was that of a repeat, which the job did not use.");
    note_state(to);
}

void fd_word_audit_strides(fd_wording *to) {
    to->summary = fd_phrase(to, "%s gives another result on contiguous copies of its inputs: %s.",
                            op_name(to), error_text(to));
    to->next = "Pass it fresh copies, as from .clone(memory_format=torch.contiguous_format), or "
               "make its kernel follow strides and offsets.";
    note_script(to);
}

void fd_word_audit_inexact(fd_wording *to) {
    to->summary = fd_phrase(to, "%s in %s is far from the same call in float64: %s, on %s.",
                            op_name(to), details_of(to)->dtype, error_text(to), machine(to));
    to->next = "Run the op in a wider dtype or with another kernel. Look for a sum that is kept in "
               "a short dtype, or a formula that cancels.";
    note_script(to);
}

void fd_word_audit_backward(fd_wording *to) {
    const fd_audit_details *details = details_of(to);
    to->summary = fd_phrase(to,
                            "The backward of %s is not the derivative of its forward: the "
                            "gradient of argument %" PRId64 ", %s, has %s.",
                            op_name(to), details->argument, details->layout, error_text(to));
    to->next = "Correct the backward, and test it with torch.autograd.gradcheck in float64.";
    if (details->script) {
        fd_word_note(to, "To run this backward alone: python %s MODULE_THAT_DEFINES_IT",
                     details->script);
    }
}

void fd_word_audit_lost_updates(fd_wording *to) {
    const fd_audit_details *details = details_of(to);
    to->summary =
        fd_phrase(to,
                  "Updates vanish in %s: %zu of %" PRIu64 " parameters, with %.3g%% of the "
                  "elements, lose %.0f%% of their update to rounding: %s.",
                  details->dtype, details->weights.count, details->all_weights,
                  100 * (double)details->affected / (double)details->elements, 100 * details->share,
                  fd_names_text(to->arena, &details->weights));
    to->next = "Keep the weights, or a master copy, in float32, and compute under autocast. Or use "
               "an optimizer with stochastic rounding or Kahan summation.";
    note_script(to);
}

void fd_word_audit_collision(fd_wording *to) {
    const fd_audit_details *details = details_of(to);
    to->summary =
        fd_phrase(to,
                  "%s turns %" PRIu64 " distinct integers into %" PRIu64
                  " values of %s: %.17g and %.17g both become %.17g.",
                  op_name(to), details->elements, details->elements - details->affected,
                  details->dtype, details->example[0], details->example[1], details->example[2]);
    to->next = "Keep positions and indices in a wider dtype, outside autocast, and cast only what "
               "is computed from them.";
    note_script(to);
}

void fd_word_audit_underflow(fd_wording *to) {
    const fd_audit_details *details = details_of(to);
    to->summary = fd_phrase(to,
                            "A gradient underflows in %s: %s gives 0 for %" PRIu64 " of %" PRIu64
                            " elements, which hold %.0f%% of its magnitude.",
                            details->dtype, op_name(to), details->affected, details->elements,
                            100 * details->share);
    to->next = "Scale the loss, as torch.amp.GradScaler does, or use bfloat16.";
    note_script(to);
}

static const char *backward_excuse(fd_remark_type type) {
    switch (type) {
    case FD_EXCUSE_COLLECTIVE:
        return "goes with a collective, so one rank cannot check it";
    case FD_EXCUSE_OTHER_FORWARD:
        return "is not checked, since its forward gives another result on wider, contiguous copies";
    case FD_EXCUSE_IDENTITY:
        return "changes the gradient though its forward changes nothing, which looks intended";
    case FD_EXCUSE_NO_GRADIENT:
        return "gives no gradient to an argument that its forward depends on";
    case FD_EXCUSE_STEP_FUNCTION:
        return "is not checked, since its forward rounds, jumps or is flat, as that of an intended "
               "estimator does";
    case FD_EXCUSE_STRAIGHT_THROUGH:
        return "passes the gradient straight through, which is not the derivative of its forward";
    default:
        return NULL;
    }
}

static const char *other_excuse(fd_remark_type type) {
    switch (type) {
    case FD_EXCUSE_AMOUNTS:
        return "That is harmless if they are amounts, and not positions or ids.";
    case FD_EXCUSE_FEW_WEIGHTS:
        return "The other parameters train; keep these in float32 if they should too.";
    case FD_EXCUSE_WARM_UP:
        return "The learning rate is still rising: audit later steps with --steps.";
    default:
        return "The job scales its loss, so this may pass as the scale grows.";
    }
}

const char *fd_word_audit_excuse(const fd_wording *to, const fd_remark *remark) {
    const char *line = fd_line_text(to, to->finding->locations[0]);
    const char *at = fd_phrase(to, "%s%s", *line ? " at " : "", line);
    if (backward_excuse(remark->type)) {
        return fd_phrase(to, "The backward of %s%s %s.", op_name(to), at,
                         backward_excuse(remark->type));
    }
    if (remark->type == FD_EXCUSE_STATEFUL_OP || remark->type == FD_EXCUSE_FIRST_CALL) {
        return fd_phrase(to, "%s%s %s.", op_name(to), at,
                         remark->type == FD_EXCUSE_STATEFUL_OP
                             ? "is not checked: its result follows Python state or a generator"
                             : "rounds otherwise in all its repeats than in the job's own call, as "
                               "after autotuning");
    }
    return fd_phrase(to, "%s%s%s%s %s", *line ? "At " : "", line, *line ? ": " : "",
                     fd_summary_text(to), other_excuse(remark->type));
}

const char *fd_unchecked_text(const char *reason) {
    static const char *const rows[][2] = {
        {"random", "it draws random numbers"},
        {"collective", "it communicates"},
        {"side_effect", "it has side effects that cannot be undone"},
        {"object", "it takes an object or an address, which cannot be copied"},
        {"layout", "it has a tensor that is not plain and dense"},
        {"size", "its tensors are too large to copy"},
        {"transfer", "it copies in the background"},
        {"changing", "its inputs changed while it ran"},
        {"unwritten", "its results hold NaN or unwritten memory"},
        {"narrow", "its forward takes neither float64 nor float32"},
        {"profiler", "the job runs under a Python profiler"},
        {"no_wide_twin", "it was repeated, but has no float64 twin"},
        {"endless", "no step ended in two million ops, so later ones are left out"},
        {"failed", "the check failed"}};
    for (size_t i = 0; i < FD_COUNT(rows); i++) {
        if (fd_equal(rows[i][0], reason)) {
            return rows[i][1];
        }
    }
    return reason;
}
