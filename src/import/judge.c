/* The cause of a difference that is seen at one call. An op is blamed only if all that it read is
 * seen to agree; whenever something that it read is out of sight, the cause is `upstream`. */
#include <ctype.h>
#include <math.h>

#include "import/call.h"
#include "model/location.h"
#include "trace/op_classes.h"

#define RECORD_BOTH \
    "Record both runs with `firstdiff record` and compare them with `firstdiff diff`"

typedef struct trial {
    fd_report *report;
    const fd_seen_call *calls;
    const char *op;
    const char *difference; /* "output 0 of pow differs (1 against 2)" */
    fd_finding finding;
} trial;

static void decide(trial *at, fd_cause cause, fd_confidence confidence, const char *reasoning,
                   const char *next) {
    at->finding.cause = cause;
    at->finding.confidence = confidence;
    at->finding.text.summary = fd_report_format(at->report, "%s%s.", at->difference, reasoning);
    at->finding.text.next = next;
}

static void decide_upstream(trial *at, fd_confidence confidence, const char *reasoning) {
    decide(at, FD_CAUSE_UPSTREAM, confidence, reasoning,
           RECORD_BOTH ", which sees the ops before this one.");
}

static void judge_inputs(trial *at, fd_likeness inputs) {
    const bool writes_input =
        fd_op_is(at->op, FD_CALL_COLLECTIVE) ||
        (fd_ends_with(at->op, "_") && !fd_ends_with(at->op, "__") && !at->calls[0].hides_receiver);
    if (inputs == FD_OTHER_TYPE) {
        decide(at, FD_CAUSE_ARGUMENT, FD_MEDIUM, ", so the runs call it on different tensors",
               "Compare the runs' precision, batch size and model settings.");
    } else if (writes_input) {
        decide_upstream(at, FD_LOW,
                        ", but inputs are hashed after the call, and this one writes to them: the "
                        "difference may be its own or older");
    } else {
        decide_upstream(
            at, FD_HIGH,
            fd_report_format(at->report,
                             ", so %s is innocent and the difference is older than the evidence",
                             at->op));
    }
}

/* Ops whose result does not follow from the tensors that they read. */
static bool judge_by_name(trial *at) {
    if (fd_op_is(at->op, FD_CALL_DRAWS)) {
        decide(at, FD_CAUSE_RANDOM, FD_MEDIUM,
               ", and it draws random numbers: the generator is likely in another state",
               "Give both runs the same seed, and look for a draw that only one of them makes.");
    } else if (fd_op_is(at->op, FD_CALL_ALLOCATES)) {
        decide(at, FD_CAUSE_UNINITIALIZED, FD_LOW,
               ", as memory that nothing has written does; it matters only if it is read",
               RECORD_BOTH ", which leaves out memory that is never read.");
    } else if (!at->calls[0].inputs.count && fd_op_is(at->op, FD_CALL_LOADS)) {
        decide(at, FD_CAUSE_INPUT, FD_MEDIUM, ", and its data comes from outside PyTorch",
               "Compare what the runs hand to it: files, their order, and numpy's seed.");
    } else {
        return false;
    }
    return true;
}

static void judge_outputs(trial *at, fd_likeness inputs) {
    if (fd_op_is(at->op, FD_CALL_COLLECTIVE)) {
        decide_upstream(at, FD_MEDIUM, ", but a collective also reads what other ranks give it");
    } else if (inputs == FD_BLIND) {
        decide_upstream(at, FD_MEDIUM,
                        ", and the signatures are blind to its input: one that is 0 or absent is "
                        "no evidence of equality");
    } else if (at->calls[0].hides_receiver || at->calls[1].hides_receiver) {
        decide_upstream(at, at->calls[0].inputs.count ? FD_LOW : FD_MEDIUM,
                        ", but the tensor that this method is called on is not recorded, and may "
                        "have differed already");
    } else if (!at->calls[0].inputs.count) {
        decide_upstream(at, FD_LOW, ", and nothing that it was given is recorded");
    } else {
        decide(at, FD_CAUSE_OPERATOR, FD_MEDIUM,
               inputs == FD_SAME_VALUE ? " though its inputs are equal"
                                       : " though its inputs have the same signatures",
               "Rerun both with torch.use_deterministic_algorithms(True) on the same hardware.");
        if (!at->calls[0].has_scalars) {
            fd_add_quoted_note(at->report, &at->finding,
                               "Scalar arguments are not recorded, and may differ.");
        }
        if (inputs != FD_SAME_VALUE) {
            fd_add_quoted_note(at->report, &at->finding,
                               "Equal XOR signatures do not prove equal tensors.");
        }
    }
}

static fd_strings types_of(fd_report *report, const fd_signatures *tensors) {
    fd_strings types = {0};
    for (size_t i = 0; i < tensors->count; i++) {
        FD_PUSH(&report->arena, types, fd_report_format(report, "%s", tensors->items[i].type));
    }
    return types;
}

static fd_phase phase_of(const fd_lines *stack) {
    for (size_t i = 0; i < stack->count; i++) {
        const char *function = stack->items[i].function;
        if (fd_equal(function, "step")) {
            return FD_OPTIMIZER;
        }
        if (fd_is_one_of(function, "forward backward")) {
            return fd_equal(function, "forward") ? FD_FORWARD : FD_BACKWARD;
        }
    }
    return FD_OTHER;
}

const fd_location *fd_location_of_call(fd_report *report, const fd_seen_call *call, int side) {
    const fd_location location = {.side = side,
                                  .rank = call->rank,
                                  .step = FD_UNKNOWN_STEP,
                                  .serial = call->serial,
                                  .phase = phase_of(&call->stack),
                                  .host = "",
                                  .op = call->op,
                                  .node = "",
                                  .module = "",
                                  .module_class = "",
                                  .stack = call->stack,
                                  .user = call->stack.count ? call->stack.items : NULL,
                                  .inputs = types_of(report, &call->inputs),
                                  .outputs = types_of(report, &call->outputs)};
    return fd_copy(&report->arena, &location, sizeof location);
}

static const char *difference_of(fd_report *report, const fd_observation *seen) {
    char *text =
        fd_format(&report->arena, "%s of %s differs (%s)", seen->tensor, seen->op, seen->contrast);
    text[0] = (char)toupper((unsigned char)text[0]);
    return text;
}

fd_finding fd_judge_calls(fd_report *report, const fd_seen_call calls[2],
                          const fd_observation *seen) {
    trial at = {.report = report,
                .calls = calls,
                .op = calls[0].op,
                .difference = difference_of(report, seen),
                .finding = {.step = FD_UNKNOWN_STEP,
                            .rank = calls[0].rank,
                            .phase = phase_of(&calls[0].stack),
                            .module = "",
                            .relative_error = seen->relative_error,
                            .error_is_exact = !isnan(seen->relative_error),
                            .size = seen->size,
                            .locations = {fd_location_of_call(report, &calls[0], 0),
                                          fd_location_of_call(report, &calls[1], 1)}}};
    const fd_likeness inputs = fd_compare_lists(&calls[0].inputs, &calls[1].inputs);
    if (!fd_equal(calls[0].op, calls[1].op)) {
        at.difference =
            fd_report_format(report, "The runs call different ops (%s)", seen->contrast);
        decide(&at, FD_CAUSE_CODE_PATH, FD_MEDIUM, "",
               "Compare the runs' code and the settings that choose this branch.");
    } else if (inputs >= FD_OTHER_VALUE) {
        judge_inputs(&at, inputs);
    } else if (fd_compare_lists(&calls[0].outputs, &calls[1].outputs) == FD_OTHER_TYPE) {
        decide(&at, FD_CAUSE_ARGUMENT, FD_MEDIUM, ", so it was given another dtype, shape or flag",
               "Compare this call's arguments, and the runs' precision settings.");
    } else if (!judge_by_name(&at)) {
        judge_outputs(&at, inputs);
    }
    if (!seen->values[0].count && at.finding.cause != FD_CAUSE_CODE_PATH &&
        at.finding.cause != FD_CAUSE_ARGUMENT) {
        fd_add_quoted_note(report, &at.finding,
                           "The signatures show that the tensor differs, but not by how much.");
    }
    return at.finding;
}
