/* The sentences of findings that were made from OpGuard's packets and timelines. Most open with
 * what was observed, "Output 0 of pow differs (1 against 2)", and go on to what follows from it. */
#include <ctype.h>

#include "base/assert.h"
#include "model/details.h"
#include "report/wording/wording.h"

#define RECORD_BOTH \
    "Record both runs with `firstdiff record` and compare them with `firstdiff diff`"

static const fd_observation *observation_of(const fd_wording *to) {
    return &to->finding->details.imported->observation;
}

static void word_difference(fd_wording *to, const char *reasoning, const char *next) {
    const fd_observation *observation = observation_of(to);
    to->summary =
        fd_phrase(to, "%c%s of %s differs (%s)%s.", toupper((unsigned char)*observation->tensor),
                  observation->tensor + 1, observation->op, observation->contrast, reasoning);
    to->next = next;
}

void fd_word_imported_other_op(fd_wording *to) {
    to->summary = fd_phrase(to, "The runs call different ops (%s).", observation_of(to)->contrast);
    to->next = "Compare the runs' code and the settings that choose this branch.";
}

void fd_word_imported_input_type(fd_wording *to) {
    word_difference(to, ", so the runs call it on different tensors",
                    "Compare the runs' precision, batch size and model settings.");
}

void fd_word_imported_output_type(fd_wording *to) {
    word_difference(to, ", so it was given another dtype, shape or flag",
                    "Compare this call's arguments, and the runs' precision settings.");
}

static const char *upstream_reasoning(const fd_wording *to) {
    switch (to->finding->type) {
    case FD_IMPORTED_INPUT_DIFFERS:
        return fd_phrase(to, ", so %s is innocent and the difference is older than the evidence",
                         observation_of(to)->op);
    case FD_IMPORTED_WRITTEN_INPUT:
        return ", but inputs are hashed after the call, and this one writes to them: the "
               "difference may be its own or older";
    case FD_IMPORTED_COLLECTIVE:
        return ", but a collective also reads what other ranks give it";
    case FD_IMPORTED_BLIND_INPUT:
        return ", and the signatures are blind to its input: one that is 0 or absent is no "
               "evidence of equality";
    case FD_IMPORTED_HIDDEN_RECEIVER:
        return ", but the tensor that this method is called on is not recorded, and may have "
               "differed already";
    default:
        FD_ASSERT(to->finding->type == FD_IMPORTED_NO_INPUTS);
        return ", and nothing that it was given is recorded";
    }
}

void fd_word_imported_upstream(fd_wording *to) {
    word_difference(to, upstream_reasoning(to),
                    RECORD_BOTH ", which sees the ops before this one.");
}

void fd_word_imported_draw(fd_wording *to) {
    word_difference(
        to, ", and it draws random numbers: the generator is likely in another state",
        "Give both runs the same seed, and look for a draw that only one of them makes.");
}

void fd_word_imported_allocation(fd_wording *to) {
    word_difference(to, ", as memory that nothing has written does; it matters only if it is read",
                    RECORD_BOTH ", which leaves out memory that is never read.");
}

void fd_word_imported_load(fd_wording *to) {
    word_difference(to, ", and its data comes from outside PyTorch",
                    "Compare what the runs hand to it: files, their order, and numpy's seed.");
}

void fd_word_imported_operator(fd_wording *to) {
    const fd_imported_details *details = to->finding->details.imported;
    word_difference(
        to,
        details->has_equal_inputs ? " though its inputs are equal"
                                  : " though its inputs have the same signatures",
        "Rerun both with torch.use_deterministic_algorithms(True) on the same hardware.");
    if (!details->has_scalars) {
        fd_word_note(to, "Scalar arguments are not recorded, and may differ.");
    }
    if (!details->has_equal_inputs) {
        fd_word_note(to, "Equal XOR signatures do not prove equal tensors.");
    }
}

/* A timeline names its runs itself, so these names stand in for those of the sides. */
void fd_word_imported_producer(fd_wording *to) {
    const fd_location *const *producers = to->finding->locations;
    const char *const *runs = to->report->runs;
    const int side = producers[1] != NULL;
    FD_ASSERT(producers[side]);
    const char *opening =
        producers[0] && producers[1]
            ? fd_phrase(to, "%s makes a value through %s and %s through %s", runs[0],
                        producers[0]->op, runs[1], producers[1]->op)
            : fd_phrase(to, "%s runs only in %s", producers[side]->op, runs[side]);
    to->summary = fd_phrase(to, "%s, and %s reads the result, which differs (%s).", opening,
                            fd_numbered_op_text(to->arena, &to->finding->details.imported->reader),
                            observation_of(to)->contrast);
    to->next = "Find the flag, version or branch that selects this code in each run.";
}

void fd_word_imported_scalars(fd_wording *to) {
    const char *const *scalars = to->finding->details.imported->scalars;
    const fd_observation *observation = observation_of(to);
    to->summary =
        fd_phrase(to, "%s is given (%s) against (%s), and %s differs (%s).", observation->op,
                  scalars[0], scalars[1], observation->tensor, observation->contrast);
    to->next = "Find where each run takes this argument from.";
}

const char *fd_word_imported_remark(const fd_wording *to, const fd_remark *remark) {
    switch (remark->type) {
    case FD_NOTE_SIGNATURE_HAS_NO_SIZE:
        return "The signatures show that the tensor differs, but not by how much.";
    case FD_NOTE_THROUGH_COLLECTIVE:
        return fd_phrase(to,
                         "The value has just been through %s at %s, so any rank may have made "
                         "the difference.",
                         remark->names[0], remark->names[1]);
    case FD_NOTE_VALUE_REPLACED:
        return fd_phrase(
            to,
            "Both runs had %s's value at its %s, so in %s it was changed or replaced after "
            "that, by something that the timeline does not hold.",
            to->report->runs[remark->side],
            fd_numbered_op_text(to->arena, &to->finding->details.imported->producer),
            to->report->runs[1 - remark->side]);
    case FD_LABEL_IMPORTED_READER:
        return "read";
    case FD_LABEL_RECEIVED_VALUE:
        return "possibly received value";
    default:
        FD_ASSERT(remark->type == FD_LABEL_OTHER_RANKS_VALUE);
        return "another differing value";
    }
}
