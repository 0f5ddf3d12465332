/* The findings of analysis/boundaries: across layouts, in light runs, and in dropped steps. */
#include <inttypes.h>
#include <math.h>

#include "base/assert.h"
#include "model/details.h"
#include "report/wording/wording.h"

static const fd_boundary_details *details_of(const fd_wording *to) {
    FD_ASSERT(to->finding->details.boundary);
    return to->finding->details.boundary;
}

static const char *title(const fd_wording *to) {
    return fd_boundary_title(to->arena, details_of(to)->boundary);
}

static const char *op_name(const fd_wording *to, int side) {
    return to->finding->locations[side]->op;
}

static const char *magnitudes(const fd_wording *to) {
    const double *values = details_of(to)->magnitudes.values;
    switch (details_of(to)->magnitudes.kind) {
    case FD_ONE_SIDE_NOT_FINITE:
        return "with NaN or Inf on one side only";
    case FD_ROOT_MEAN_SQUARE:
        return fd_phrase(to, "with a root mean square of %.6g against %.6g", values[0], values[1]);
    case FD_LARGEST_MAGNITUDE:
        return fd_phrase(to, "with a largest magnitude of %.6g against %.6g", values[0], values[1]);
    case FD_STEP_LOSS:
        return fd_phrase(to, "at %.6g against %.6g for the step", values[0], values[1]);
    default:
        return "though its magnitudes are alike";
    }
}

/* "the gradient up.weight differs, with a root mean square of 1.5 against 3" */
static const char *difference(const fd_wording *to) {
    return fd_phrase(to, "%s differs, %s", title(to), magnitudes(to));
}

void fd_word_boundary_shards(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    const char *how =
        details->shards.is_permuted ? "they hold its values in other places" : magnitudes(to);
    if (details->shards.is_repeated) {
        how = fd_phrase(to, "ranks %" PRId64 " and %" PRId64 " hold the same part",
                        details->shards.ranks[0], details->shards.ranks[1]);
    }
    to->summary =
        fd_phrase(to, "%s's shards do not make up %s of %s: %s.", to->sides.capital[details->side],
                  title(to), to->sides.name[!details->side], how);
    to->next = "Check which slice each rank takes, and along which dimension.";
}

void fd_word_boundary_start(fd_wording *to) {
    to->summary = fd_phrase(to, "The runs start apart: %s.", difference(to));
    to->next = "Start both from one checkpoint, or seed all ranks alike and initialise the model "
               "before it is sharded.";
}

void fd_word_boundary_fresh_optimizer(fd_wording *to) {
    to->summary = fd_phrase(to, "%s starts with no optimizer state, so %s.",
                            to->sides.capital[details_of(to)->side], difference(to));
    to->next = "Save the optimizer's state_dict() with the checkpoint, and load it on resuming.";
}

void fd_word_boundary_data(fd_wording *to) {
    to->summary = fd_phrase(to, "The runs are given other data: %s.", difference(to));
    to->next = "Make the ranks' batches of a step add up to the same samples in both runs: check "
               "the batch size per rank, the sampler and its seed.";
}

void fd_word_boundary_not_reduced(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    to->summary =
        fd_phrase(to,
                  "In %s each rank holds only its own term of %s: their sum or mean is "
                  "%s's value, but no collective forms it.",
                  to->sides.name[details->side], title(to), to->sides.name[!details->side]);
    to->next = details->boundary.role == FD_GRADIENT
                   ? "All-reduce this gradient before the step or, with tensor parallelism, that "
                     "of the next split layer's input."
                   : "All-reduce this value over the ranks that split the layer.";
}

void fd_word_boundary_draw(fd_wording *to) {
    to->summary = fd_phrase(to, "%s draws other numbers, so %s.", op_name(to, details_of(to)->side),
                            difference(to));
    to->next = "Turn dropout and other noise off in both runs: a tensor that is cut or computed in "
               "another way gets other random numbers.";
}

void fd_word_boundary_after_uncompared(fd_wording *to) {
    to->summary = fd_phrase(to, "The first value that can be seen to differ is %s, %s.", title(to),
                            magnitudes(to));
    fd_word_note(to,
                 "It may be born anywhere since the last agreement: values on the way, such as %s, "
                 "have other sizes in the two runs, and could not be compared.",
                 fd_boundary_title(to->arena, details_of(to)->uncompared));
    to->next = "To place it, compare two runs that give their modules the same shapes.";
}

void fd_word_boundary_argument(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    to->summary = fd_phrase(to, "%s is given %s = %s against %s, and %s differs.", op_name(to, 0),
                            details->argument.name, details->argument.values[0],
                            details->argument.values[1], title(to));
    to->next = fd_equal(details->argument.name, "reduction")
                   ? "Compare what each run divides its loss by: 1 is a mean over this call's own "
                     "samples, and 2 a sum, which is then divided by another count."
                   : "Find where this value is set in each run, and whether it is worked out from "
                     "a size that sharding changes.";
}

void fd_word_boundary_dtype(fd_wording *to) {
    const fd_dtype *dtypes = details_of(to)->dtypes;
    to->summary = fd_phrase(to, "The runs compute %s in %s against %s.", title(to),
                            fd_dtype_name(dtypes[0]), fd_dtype_name(dtypes[1]));
    to->next = "Use one precision in both runs, or pass a --tolerance for the shorter.";
}

void fd_word_boundary_matrix_order(fd_wording *to) {
    to->summary = fd_phrase(to,
                            "%s takes a square matrix with the same elements in another order, as "
                            "when only one run transposes it, and %s differs.",
                            op_name(to, details_of(to)->side), title(to));
    to->next = "Check how this weight is copied: one layer may keep it as inputs by outputs, and "
               "the other as outputs by inputs.";
}

void fd_word_boundary_factor(fd_wording *to) {
    const bool is_sum = to->finding->type == FD_BOUNDARY_SUM_OR_MEAN;
    to->summary =
        fd_phrase(to, "In %s %s is %.4g times %s's%s.", to->sides.name[1], title(to),
                  details_of(to)->factor, to->sides.name[0],
                  is_sum ? ", as when ranks are summed in one and averaged in the other" : "");
    if (details_of(to)->boundary.role == FD_LOSS) {
        fd_word_note(to, "The gradients have the same factor.");
    }
    to->next = is_sum ? "Divide by the number of ranks exactly once: in the loss, in the reduction "
                        "or after it."
                      : "Look for a factor that is worked out from one rank's part alone: a "
                        "clipping norm, a count of tokens or of microbatches.";
}

void fd_word_boundary_small_change(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    const char *change =
        details->change.is_gain
            ? fd_phrase(to, "scales its input by %.6g", details->change.size)
            : fd_phrase(to, "changes its input by about %.2g", details->change.size);
    to->summary =
        fd_phrase(to, "In %s, %s %s, which is as much as %s differs.",
                  to->sides.name[details->side], op_name(to, details->side), change, title(to));
    to->next = to->finding->cause == FD_CAUSE_OPERATOR
                   ? "Test this kernel against a float64 reference on the same inputs."
                   : "Check whether this factor or term is meant to be there, and why the other "
                     "run has none.";
}

void fd_word_boundary_loss_weights(fd_wording *to) {
    const size_t *pieces = details_of(to)->pieces;
    to->summary =
        fd_phrase(to,
                  "Every module's output agrees and %s does not, so the samples have other weights "
                  "in the loss, which is computed in %zu piece%s against %zu.",
                  title(to), pieces[0], pieces[0] == 1 ? "" : "s", pieces[1]);
    to->next = "Divide by the number of tokens in the whole batch, over all ranks and "
               "microbatches: a mean of means is another loss.";
}

void fd_word_small_argument(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    to->summary =
        fd_phrase(to, "%s takes matching tensors, and is given %s = %s against %s.", op_name(to, 0),
                  details->argument.name, details->argument.values[0], details->argument.values[1]);
    to->next =
        "Find where this value is set in each run: a configuration, or a default that differs.";
}

void fd_word_attention_scale(fd_wording *to) {
    const char *const *values = details_of(to)->argument.values;
    to->summary = fd_phrase(to,
                            "Attention has scale = %s against %s, with all factors on its queries, "
                            "keys and scores counted.",
                            values[0], values[1]);
    to->next = "Compare the factor of the written form with the fused op's `scale`, which is by "
               "default one over the root of a head's width.";
}

const char *fd_word_raise_precision(const fd_wording *to, const fd_remark *remark) {
    return fd_phrase(to,
                     "Record both runs in %s and compare again: rounding shrinks with the "
                     "precision, and a fault does not.",
                     remark->numbers[0] ? "float32" : "float64");
}

void fd_word_boundary_batch_norm(fd_wording *to) {
    to->summary =
        fd_phrase(to, "Batch normalisation sees only its rank's samples, and %s.", difference(to));
    to->next = "Use SyncBatchNorm, or put the layer in eval mode to compare the rest.";
}

void fd_word_boundary_other_ops(fd_wording *to) {
    const int side = details_of(to)->side;
    const char *ops =
        details_of(to)->both_have_ops
            ? fd_phrase(to, "The runs use %s against %s", op_name(to, 0), op_name(to, 1))
            : fd_phrase(to, "Only %s runs %s", to->sides.name[side], op_name(to, side));
    to->summary =
        fd_phrase(to, "%s on the way to %s, which differs, %s.", ops, title(to), magnitudes(to));
    to->next = "Compare what the two runs compute since the last agreement.";
}

static const char *advice_for(fd_role role) {
    switch (role) {
    case FD_LOSS:
        return "Compare the targets, and how the ranks' losses are weighted: a mean of means is "
               "wrong if they count different numbers of tokens.";
    case FD_GRADIENT:
        return "Look at the backward pass just before this module's, and at what scales gradients: "
               "a missing reduction, clipping by one rank's norm, or losses that count other "
               "tokens.";
    case FD_MODEL_INPUT:
    case FD_MODULE_OUTPUT:
        return "Look between the last agreement and this place for a missing collective, a slice "
               "that does not match the weights' shards, or something added on every rank.";
    default:
        return "Compare how the two runs restore and update this state.";
    }
}

void fd_word_boundary_unexplained(fd_wording *to) {
    to->summary = fd_phrase(to, "The first value to differ is %s, %s.", title(to), magnitudes(to));
    fd_word_note(to,
                 "The place is measured, but the cause is not: the runs' ops cannot be paired.");
    to->next = advice_for(details_of(to)->boundary.role);
}

void fd_word_boundary_result(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    const double error = to->finding->relative_error;
    to->summary = fd_phrase(
        to, "Training state agrees up to rounding, and %s does not%s.", details->result.title,
        isnan(error)
            ? ""
            : fd_phrase(to, ": its relative error is about %.2g, where rounding explains %.2g",
                        error, details->result.limit));
    to->next = "Compare how the two runs compute it, and name the tensors on the way with "
               "firstdiff.watch().";
}

void fd_word_other_form(fd_wording *to) {
    to->summary = "The runs hold their parameters in other forms, and agree up to rounding.";
    to->next = "Pass --tolerance auto.";
}

void fd_word_boundary_setting(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    to->summary =
        fd_phrase(to, "The optimizer steps with %s %s against %s.", details->argument.name,
                  details->argument.values[0], details->argument.values[1]);
    to->next = "Check whether the setting, or its schedule, depends on the number of ranks.";
}

const char *fd_word_boundary_remark(const fd_wording *to, const fd_remark *remark) {
    switch (remark->type) {
    case FD_NOTE_NOISY_PARAMETER:
        return fd_phrase(to,
                         "The optimizer had already moved %s apart, though its gradient agreed, so "
                         "the fault may be in the last update.",
                         remark->names[0]);
    case FD_NOTE_ONLY_ROUNDING_REMAINS:
        return "What follows from it differs by no more than rounding.";
    case FD_NOTE_BOUNDARY_AGREES:
        return fd_phrase(to, "Before it, %s still agrees.",
                         fd_boundary_title(to->arena, details_of(to)->last_agreeing));
    case FD_NOTE_BY_MAGNITUDE:
        return fd_phrase(to,
                         "The pieces of %s do not say where they lie in the whole, so only their "
                         "magnitudes were compared, and the true error may be larger.",
                         title(to));
    case FD_NOTE_PIECES_COMPARED_TOGETHER:
        return fd_phrase(to,
                         "The ranks' pieces were compared together, so it may be born on any of "
                         "them, and not only on rank %" PRId64 ".",
                         to->finding->rank);
    case FD_NOTE_ALREADY_DRIFTED:
        return "The runs had already drifted beyond the tolerance.";
    case FD_LABEL_FIRST_DIFFERENCE:
        return "first difference";
    default:
        FD_ASSERT(remark->type == FD_LABEL_LAST_AGREEMENT);
        return "last agreement";
    }
}

/* "output of blocks.0", or "parameter up.weight". */
static const char *mark_text(const fd_wording *to, const fd_light_mark *mark) {
    const fd_boundary_name *name = &mark->name;
    const bool is_input = name->role == FD_MODEL_INPUT;
    if (!is_input && name->role != FD_MODULE_OUTPUT && name->role != FD_MODEL_OUTPUT) {
        return mark->title;
    }
    return fd_phrase(to, "%s%s of %s", is_input ? "input" : "output", name->name,
                     *name->module ? name->module : "the model");
}

void fd_word_light_first_mark(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    to->summary = fd_phrase(to, "The first recorded value to differ is the %s: %s.",
                            mark_text(to, &details->light.first),
                            fd_both_values_text(to, details->light.tensors));
    if (details->light.last_agreeing.title) {
        fd_word_note(to, "Before it, the %s still agrees.",
                     mark_text(to, &details->light.last_agreeing));
    }
    if (details->light.all_ranks_received) {
        fd_word_note(to, "Every rank had received a differing result by then, so the rank on which "
                         "it is born is not known.");
    }
    fd_word_note(to, "A light run has no ops, so the cause is not known.");
}

void fd_word_light_step(fd_wording *to) {
    const char *symptom = to->sides.are_ranks ? "Replicas differ" : "Training state differs";
    if (to->finding->type == FD_LIGHT_NOT_FINITE_FROM_STEP) {
        symptom = "Training state holds NaN or Inf";
    }
    to->summary = fd_phrase(
        to, "%s from step %" PRId64 " on. A light run has no ops to say where that is born.",
        symptom, to->finding->step);
}

void fd_word_dropped_digest(fd_wording *to) {
    const fd_boundary_details *details = details_of(to);
    to->summary = fd_phrase(to,
                            "The %s digest first differs at step %" PRId64
                            ", of which --last has kept only the digests.",
                            fd_role_name(details->dropped.role), to->finding->step);
    if (details->dropped.ranks > 1) {
        fd_word_note(to,
                     "It differs on %" PRIu64
                     " ranks at once, so the rank on which it is born is not known.",
                     details->dropped.ranks);
    }
}

const char *fd_word_level_remark(const fd_wording *to, const fd_remark *remark) {
    switch (remark->type) {
    case FD_NOTE_MAY_BEGIN_AT_DROPPED_STEP:
        return fd_phrase(
            to,
            "It is seen in the steps that were kept, and may be what began at step %" PRId64 ".",
            remark->numbers[0]);
    case FD_NOTE_EARLIER_STEPS_DROPPED:
        return "The steps before it were dropped, and it may have begun in any of them.";
    case FD_LABEL_LIGHT_RESULT:
        return "differing result";
    default:
        FD_ASSERT(remark->type == FD_LABEL_LIGHT_CONTRIBUTION);
        return "differing contribution";
    }
}

const char *fd_word_record_in_full(const fd_wording *to, const fd_remark *remark) {
    const char *const *steps = remark->names;
    if (to->report->question != FD_ASKED_DIFF) {
        return fd_phrase(to, "Record the job again in full, with --steps %s.", steps[0]);
    }
    if (to->report->levels && to->report->levels->has_full_ranks && remark->numbers[1] &&
        !to->report->offset) {
        return fd_phrase(to, "Record both runs again with --ranks %" PRId64 " --steps %s.",
                         remark->numbers[0], steps[0]);
    }
    return to->report->offset
               ? fd_phrase(to, "Record again in full: A with --steps %s, and B with --steps %s.",
                           steps[0], steps[1])
               : fd_phrase(to, "Record both runs again in full, with --steps %s.", steps[0]);
}
