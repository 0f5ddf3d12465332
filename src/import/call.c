/* What differs at one call, and why. An op is blamed only if all that it read is seen to agree;
 * where the evidence lacks something that it read, the cause is `upstream`. In order:
 *
 * 1. The runs call other ops: a code path.
 * 2. An input has another dtype or shape: an argument. It has another value: upstream.
 * 3. An output has another dtype or shape: an argument.
 * 4. The op draws, allocates or loads, so its result does not follow from its inputs.
 * 5. It is a collective, an input is blind, it is a method, or it has no inputs: upstream.
 * 6. Else it is the operator.
 *
 * So `x.pow(2)` with another result is upstream, as OpGuard does not record `x`, while
 * `torch.pow(x, 2)` with an equal `x` is the operator. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <strings.h>

#include "base/assert.h"
#include "import/call.h"
#include "model/details.h"
#include "model/location.h"
#include "trace/op_classes.h"

enum { MOST_REGIONS_NAMED = 8 }; /* in a sentence; the JSON lists them all */

const char *fd_call_name(fd_arena *arena, const char *operation) {
    const char *start = operation + (*operation == '<');
    const char *end = start + strcspn(start, "#>");
    const char *dot = memrchr(start, '.', (size_t)(end - start));
    start = dot ? dot + 1 : start;
    return start < end ? fd_copy_string(arena, start, (size_t)(end - start))
                       : fd_format(arena, "%s", operation);
}

bool fd_is_method_name(const char *operation) {
    operation += *operation == '<';
    return fd_starts_with(operation, "None.") || strstr(operation, "Tensor.") ||
           strstr(operation, "TensorBase.") || strstr(operation, "_tensor.");
}

bool fd_mentions_not_finite(const char *text) {
    for (const char *word = text; *word;) {
        size_t length = 0;
        while (isalnum((unsigned char)word[length]) || word[length] == '_') {
            length++;
        }
        if (length == 3 && (strncasecmp(word, "nan", 3) == 0 || strncasecmp(word, "inf", 3) == 0)) {
            return true;
        }
        word += length ? length : 1;
    }
    return false;
}

static bool has_not_finite(const fd_elements *elements) {
    for (size_t i = 0; i < elements->count; i++) {
        if (!isfinite(elements->items[i].real)) {
            return true;
        }
    }
    return false;
}

static fd_elements elements_of(fd_arena *arena, const fd_signature *tensor) {
    if (!fd_is_exact(tensor)) {
        return (fd_elements){0};
    }
    uint8_t bytes[4 * FD_MOST_REGIONS];
    for (int64_t i = 0; i < tensor->bytes; i++) {
        bytes[i] = (uint8_t)(tensor->words[i / 4] >> 8 * (i % 4));
    }
    return fd_elements_of(arena, tensor->dtype, bytes, (size_t)tensor->bytes);
}

static const char *differing_regions(fd_report *report, const fd_signature *a,
                                     const fd_signature *b, fd_observation *observation) {
    if (a->regions != b->regions || a->regions < 2 || a->bytes < 0 || a->bytes != b->bytes) {
        return fd_report_format(report, "a %s with another signature", a->type);
    }
    fd_text ranges = {.arena = &report->arena};
    for (uint32_t i = 0; i < a->regions; i++) {
        if (a->words[i] == b->words[i]) {
            continue;
        }
        const fd_byte_range range = fd_region_bytes(a, i);
        FD_PUSH(&report->arena, observation->regions, range);
        if (observation->regions.count <= MOST_REGIONS_NAMED) {
            fd_append(&ranges, "%s[%" PRIu64 ", %" PRIu64 ")", ranges.chars.count ? ", " : "",
                      range.start, range.end);
        }
    }
    return fd_report_format(report, "%zu of %" PRIu32 " regions of a %s, bytes %s%s",
                            observation->regions.count, a->regions, a->type,
                            fd_text_string(&ranges),
                            observation->regions.count > MOST_REGIONS_NAMED ? " and more" : "");
}

/* There is no relative error if A is 0 or a value is not finite. The difference is then known
 * to be beyond rounding only for integers, or if just one side is finite. */
static fd_size size_of(const fd_observation *observation, fd_dtype dtype) {
    if (!isnan(observation->relative_error)) {
        return fd_size_of_error(observation->relative_error, fd_rounding_limit(dtype));
    }
    for (size_t i = 0; i < observation->values[0].count; i++) {
        if (!isfinite(observation->values[0].items[i].real) !=
            !isfinite(observation->values[1].items[i].real)) {
            return FD_BEYOND_ROUNDING;
        }
    }
    return fd_dtype_is_float(dtype) ? FD_SIZE_UNKNOWN : FD_BEYOND_ROUNDING;
}

static void observe_tensors(fd_report *report, const fd_signature *a, const fd_signature *b,
                            fd_observation *observation) {
    fd_arena *arena = &report->arena;
    observation->values[0] = elements_of(arena, a);
    observation->values[1] = elements_of(arena, b);
    if (!fd_equal(a->type, b->type)) {
        observation->contrast = fd_report_format(report, "a %s against a %s", a->type, b->type);
    } else if (observation->values[0].count &&
               observation->values[0].count == observation->values[1].count) {
        observation->contrast = fd_report_format(
            report, "%s against %s", fd_elements_text(arena, a->dtype, &observation->values[0]),
            fd_elements_text(arena, b->dtype, &observation->values[1]));
        observation->relative_error = fd_elements_error(observation->values);
        observation->size = size_of(observation, a->dtype);
        observation->shows_not_finite =
            has_not_finite(&observation->values[0]) || has_not_finite(&observation->values[1]);
    } else {
        observation->contrast = differing_regions(report, a, b, observation);
    }
}

static bool observe_lists(fd_report *report, const fd_imported_call calls[2], bool is_input,
                          fd_observation *observation) {
    const char *noun = is_input ? "input" : "output";
    const fd_signatures *a = is_input ? &calls[0].inputs : &calls[0].outputs;
    const fd_signatures *b = is_input ? &calls[1].inputs : &calls[1].outputs;
    if (a->count != b->count) {
        observation->tensor = fd_report_format(report, "the number of %ss", noun);
        observation->contrast = fd_report_format(report, "%zu against %zu", a->count, b->count);
        return true;
    }
    /* Report a tensor of another type before one of another value. Among the latter, prefer one
     * that is small enough for its signature to give its elements. */
    const fd_agreement worst = fd_compare_lists(a, b);
    size_t chosen = a->count;
    for (size_t i = 0; i < a->count && worst >= FD_OTHER_VALUE; i++) {
        if (fd_compare_signatures(&a->items[i], &b->items[i]) == worst &&
            (chosen == a->count || fd_is_exact(&a->items[i]) > fd_is_exact(&a->items[chosen]))) {
            chosen = i;
        }
    }
    if (chosen < a->count) {
        observation->tensor = fd_report_format(report, "%s %zu", noun, chosen);
        observation->is_input = is_input;
        observe_tensors(report, &a->items[chosen], &b->items[chosen], observation);
    }
    return chosen < a->count;
}

/* Calls that agree still have numbers to show, if their first tensor is small. */
static void observe_agreement(fd_report *report, const fd_imported_call calls[2],
                              fd_observation *observation) {
    for (int side = 0; side < 2; side++) {
        const fd_signatures *list =
            calls[side].outputs.count ? &calls[side].outputs : &calls[side].inputs;
        if (list->count) {
            observation->values[side] = elements_of(&report->arena, &list->items[0]);
        }
    }
    observation->relative_error = fd_elements_error(observation->values);
}

bool fd_observe_calls(fd_report *report, const fd_imported_call calls[2],
                      fd_observation *observation) {
    *observation = (fd_observation){.rank = calls[0].rank,
                                    .op = calls[0].op,
                                    .tensor = "",
                                    .contrast = "",
                                    .relative_error = NAN};
    if (!fd_equal(calls[0].op, calls[1].op)) {
        observation->tensor = "the op";
        observation->contrast = fd_report_format(report, "%s against %s", calls[0].op, calls[1].op);
        return true;
    }
    if (observe_lists(report, calls, true, observation) ||
        observe_lists(report, calls, false, observation)) {
        return true;
    }
    observe_agreement(report, calls, observation);
    return false;
}

typedef struct diagnosis {
    fd_finding_type type;
    fd_confidence confidence;
} diagnosis;

static diagnosis diagnose_inputs(const fd_imported_call *call, fd_agreement inputs) {
    if (inputs == FD_OTHER_TYPE) {
        return (diagnosis){FD_IMPORTED_INPUT_TYPE, FD_MEDIUM};
    }
    /* An in-place method writes to its receiver, which is then not among the inputs. */
    const bool writes_input =
        fd_op_is(call->op, FD_CALL_COLLECTIVE) ||
        (fd_ends_with(call->op, "_") && !fd_ends_with(call->op, "__") && !call->hides_receiver);
    return writes_input ? (diagnosis){FD_IMPORTED_WRITTEN_INPUT, FD_LOW}
                        : (diagnosis){FD_IMPORTED_INPUT_DIFFERS, FD_HIGH};
}

static diagnosis diagnose_outputs(const fd_imported_call calls[2], fd_agreement inputs) {
    const char *op = calls[0].op;
    const bool has_inputs = calls[0].inputs.count > 0;
    if (fd_compare_lists(&calls[0].outputs, &calls[1].outputs) == FD_OTHER_TYPE) {
        return (diagnosis){FD_IMPORTED_OUTPUT_TYPE, FD_MEDIUM};
    }
    if (fd_op_is(op, FD_CALL_DRAWS)) {
        return (diagnosis){FD_IMPORTED_DRAW, FD_MEDIUM};
    }
    if (fd_op_is(op, FD_CALL_ALLOCATES)) {
        return (diagnosis){FD_IMPORTED_ALLOCATION, FD_LOW};
    }
    if (!has_inputs && fd_op_is(op, FD_CALL_LOADS)) {
        return (diagnosis){FD_IMPORTED_LOAD, FD_MEDIUM};
    }
    if (fd_op_is(op, FD_CALL_COLLECTIVE)) {
        return (diagnosis){FD_IMPORTED_COLLECTIVE, FD_MEDIUM};
    }
    if (inputs == FD_BLIND) {
        return (diagnosis){FD_IMPORTED_BLIND_INPUT, FD_MEDIUM};
    }
    if (calls[0].hides_receiver || calls[1].hides_receiver) {
        return (diagnosis){FD_IMPORTED_HIDDEN_RECEIVER, has_inputs ? FD_LOW : FD_MEDIUM};
    }
    return has_inputs ? (diagnosis){FD_IMPORTED_OPERATOR, FD_MEDIUM}
                      : (diagnosis){FD_IMPORTED_NO_INPUTS, FD_LOW};
}

static diagnosis diagnose(const fd_imported_call calls[2], fd_agreement inputs) {
    if (!fd_equal(calls[0].op, calls[1].op)) {
        return (diagnosis){FD_IMPORTED_OTHER_OP, FD_MEDIUM};
    }
    return inputs >= FD_OTHER_VALUE ? diagnose_inputs(&calls[0], inputs)
                                    : diagnose_outputs(calls, inputs);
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

const fd_location *fd_location_of_call(fd_report *report, const fd_imported_call *call, int side) {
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

fd_finding fd_diagnose_calls(fd_report *report, const fd_imported_call calls[2],
                             const fd_observation *observation) {
    FD_ASSERT(*observation->tensor);
    const fd_agreement inputs = fd_compare_lists(&calls[0].inputs, &calls[1].inputs);
    const diagnosis result = diagnose(calls, inputs);
    const fd_imported_details details = {.observation = *observation,
                                         .has_equal_inputs = inputs == FD_SAME_VALUE,
                                         .has_scalars = calls[0].has_scalars};
    fd_finding finding = {.type = result.type,
                          .cause = fd_cause_of(result.type),
                          .confidence = result.confidence,
                          .step = FD_UNKNOWN_STEP,
                          .rank = calls[0].rank,
                          .phase = phase_of(&calls[0].stack),
                          .module = "",
                          .relative_error = observation->relative_error,
                          .error_is_exact = !isnan(observation->relative_error),
                          .shows_not_finite = observation->shows_not_finite,
                          .size = observation->size,
                          .locations = {fd_location_of_call(report, &calls[0], 0),
                                        fd_location_of_call(report, &calls[1], 1)},
                          .details.imported = fd_copy(&report->arena, &details, sizeof details)};
    if (!observation->values[0].count && finding.cause != FD_CAUSE_CODE_PATH &&
        finding.cause != FD_CAUSE_ARGUMENT) {
        fd_add_note(report, &finding, (fd_remark){.type = FD_NOTE_SIGNATURE_HAS_NO_SIZE});
    }
    return finding;
}
