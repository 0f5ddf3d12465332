/* Pairs the saved tensors, compares them, and says whether that proves the finding. */
#include <inttypes.h>

#include "base/text.h"
#include "confirm/confirmation.h"

static void compare(fd_confirmation *confirmation, fd_comparison pair) {
    if (pair.tensors[0] && pair.tensors[1]) {
        pair.found = fd_compare_elements(&confirmation->arena, pair.tensors[0], pair.tensors[1]);
        FD_PUSH(&confirmation->arena, confirmation->comparisons, pair);
    }
}

static void compare_across(fd_confirmation *confirmation, fd_part part, const char *title,
                           const char *a, const char *b) {
    const fd_rerun *reruns = confirmation->reruns;
    compare(confirmation,
            (fd_comparison){.title = title,
                            .part = part,
                            .only_side = -1,
                            .names = {a, b},
                            .tensors = {fd_safetensors_find(&reruns[0].saved_ops[part].saved, a),
                                        fd_safetensors_find(&reruns[1].saved_ops[part].saved, b)}});
}

static void compare_by_name(fd_confirmation *confirmation, fd_part part) {
    fd_arena *arena = &confirmation->arena;
    const fd_saved_op *saved_op = &confirmation->reruns[0].saved_ops[part];
    for (size_t i = 0; i < saved_op->tensors.count; i++) {
        const char *name = saved_op->tensors.items[i].name;
        const char *title = saved_op->site->kind != FD_MARK
                                ? name
                                : fd_format(arena, "%s at step %" PRId64,
                                            fd_site_title(arena, saved_op->site), saved_op->step);
        compare_across(confirmation, part, title, name, name);
    }
}

static const fd_expected *only_output(const fd_saved_op *saved_op) {
    const fd_expected *output = NULL;
    for (size_t i = 0; i < saved_op->tensors.count; i++) {
        if (!saved_op->tensors.items[i].is_input) {
            if (output) {
                return NULL;
            }
            output = &saved_op->tensors.items[i];
        }
    }
    return output;
}

/* Of two different ops, nothing says which tensors match, unless each has one result. */
static void compare_results(fd_confirmation *confirmation) {
    const fd_saved_op *ops[] = {&confirmation->reruns[0].saved_ops[FD_PART_OP],
                                &confirmation->reruns[1].saved_ops[FD_PART_OP]};
    const fd_expected *a = only_output(ops[0]);
    const fd_expected *b = only_output(ops[1]);
    if (a && b && a->layout->elements == b->layout->elements) {
        compare_across(confirmation, FD_PART_OP,
                       fd_format(&confirmation->arena, "the results of %s and %s",
                                 ops[0]->site->name, ops[1]->site->name),
                       a->name, b->name);
    }
}

/* What an op that only one run has does to the tensors that it changes in place. */
static void compare_before_and_after(fd_confirmation *confirmation, int side) {
    fd_arena *arena = &confirmation->arena;
    const fd_saved_op *op = &confirmation->reruns[side].saved_ops[FD_PART_OP];
    for (size_t i = 0; i < op->tensors.count; i++) {
        const char *after = op->tensors.items[i].name;
        if (!op->tensors.items[i].is_input) {
            const char *parameter = after + strlen("output.");
            const char *before = fd_format(arena, "input.%s", parameter);
            compare(confirmation,
                    (fd_comparison){.title = fd_format(arena, "%s before and after %s in run %c",
                                                       parameter, op->site->name, "AB"[side]),
                                    .part = FD_PART_OP,
                                    .only_side = side,
                                    .names = {before, after},
                                    .tensors = {fd_safetensors_find(&op->saved, before),
                                                fd_safetensors_find(&op->saved, after)}});
        }
    }
}

static void compare_all(fd_confirmation *confirmation) {
    const fd_location *const *locations = confirmation->finding->locations;
    if (!locations[0] || !locations[1]) {
        compare_before_and_after(confirmation, !locations[0]);
    } else if (!fd_is_same_op(confirmation, FD_PART_OP)) {
        compare_results(confirmation);
    }
    for (fd_part part = FD_PART_OP; part < FD_PART_COUNT; part++) {
        if (fd_is_same_op(confirmation, part)) {
            compare_by_name(confirmation, part);
        }
    }
}

/* Some causes give new values each time by their nature. A rerun that agrees with its trace until
 * then, and differs from the other run there, shows just what the finding says. */
static bool stands_for_its_run(const fd_confirmation *confirmation, const fd_rerun *rerun) {
    const fd_cause cause = confirmation->finding->cause;
    switch (rerun->result) {
    case FD_NOT_RERUN:
    case FD_REPRODUCED:
        return true;
    case FD_NOT_REACHED:
    case FD_NOT_SAVED:
        return false;
    default:
        return cause == FD_CAUSE_OPERATOR
                   ? rerun->result == FD_SAME_INPUTS && !rerun->has_other_setup
                   : (cause == FD_CAUSE_RACE || cause == FD_CAUSE_UNINITIALIZED) &&
                         !rerun->departs_early;
    }
}

static void give_verdict(fd_confirmation *confirmation) {
    bool differs = false;
    for (size_t i = 0; i < confirmation->comparisons.count; i++) {
        const fd_comparison *pair = &confirmation->comparisons.items[i];
        differs |= pair->only_side < 0 && fd_is_discrepant(&pair->found);
    }
    const fd_rerun *reruns = confirmation->reruns;
    const bool stand = stands_for_its_run(confirmation, &reruns[0]) &&
                       stands_for_its_run(confirmation, &reruns[1]);
    const bool varies = confirmation->replay_verdict == FD_NONDETERMINISTIC_KERNEL;
    confirmation->verdict = stand && (differs || varies) ? FD_DIVERGED : FD_INCONCLUSIVE;
    if (confirmation->verdict == FD_DIVERGED) {
        confirmation->summary =
            differs ? "the real tensors differ" : "the op does not repeat itself";
    } else if (reruns[0].result == FD_NOT_SAVED || reruns[1].result == FD_NOT_SAVED) {
        confirmation->summary = "the tensors could not be saved";
    } else if (!stand) {
        confirmation->summary = "a rerun does not follow its trace";
    } else if (reruns[0].result > FD_REPRODUCED || reruns[1].result > FD_REPRODUCED) {
        confirmation->summary = "the recorded difference did not come again";
    } else {
        confirmation->summary = "no tensors that could be saved and paired show the difference";
    }
}

static void add_notes(fd_confirmation *confirmation) {
    fd_arena *arena = &confirmation->arena;
    const fd_cause cause = confirmation->finding->cause;
    for (int side = 0; side < 2 && (cause == FD_CAUSE_INPUT || cause == FD_CAUSE_RANDOM); side++) {
        const fd_rerun *rerun = &confirmation->reruns[side];
        if (rerun->result == FD_SAME_INPUTS && !rerun->departs_early && !rerun->has_other_setup) {
            FD_PUSH(arena, confirmation->notes,
                    fd_format(arena,
                              "Run %c repeats itself up to this op and no further, so the source "
                              "of these values has changed, or is not seeded.",
                              fd_rerun_letter(confirmation, rerun)));
        }
    }
    if (confirmation->reruns[0].saved_ops[FD_PART_STATE].site) {
        FD_PUSH(arena, confirmation->notes,
                "The op's own tensors cannot show this difference, so the reruns went on to "
                "training state that does.");
    }
    if (fd_finding_number(confirmation) > 1) {
        FD_PUSH(arena, confirmation->notes,
                "These tensors may also carry the effects of the earlier findings.");
    }
}

fd_status fd_judge_reruns(fd_confirmation *confirmation, fd_error *error) {
    for (int side = 0; side < 2; side++) {
        if (confirmation->reruns[side].folder) {
            FD_TRY(fd_verify_rerun(confirmation, &confirmation->reruns[side], error));
        }
    }
    compare_all(confirmation);
    if (confirmation->finding->cause == FD_CAUSE_OPERATOR) {
        fd_judge_replays(confirmation);
    }
    add_notes(confirmation);
    give_verdict(confirmation);
    return FD_OK;
}
