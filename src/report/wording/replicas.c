/* The findings that only two ranks of one run can have. */
#include <inttypes.h>

#include "base/assert.h"
#include "model/details.h"
#include "report/wording/wording.h"

enum { MOST_RANKS_NAMED = 8 };

/* "ranks 0 and 1 (mesh dimension tp)" */
static const char *group_text(const fd_wording *to, const fd_rank_group *group) {
    if (!group->name) {
        return fd_phrase(to, "ranks %" PRId64 " and %" PRId64, group->pair[0], group->pair[1]);
    }
    const char *title = group->mesh_dims.count ? fd_dims_text(to->arena, &group->mesh_dims)
                        : group->is_world      ? "the whole world"
                                               : fd_phrase(to, "process group %s", group->name);
    return fd_phrase(to, "ranks %s (%s)", fd_list_text(to->arena, &group->ranks, MOST_RANKS_NAMED),
                     title);
}

static const char *reduction_advice(const fd_wording *to, const fd_replica_details *details) {
    if (details->is_partly_reduced) {
        return "Reduce after the last backward pass of the step; under DDP, run that one outside "
               "no_sync().";
    }
    if (details->difference == FD_SHARDS_DIFFER) {
        return "Each rank has only a part of this gradient. Sum it over these ranks, or sum the "
               "gradient of the activation that enters the shards, in backward.";
    }
    if (!details->sibling.name) {
        return details->is_under_ddp
                   ? "Call the DDP wrapper and not the module inside it, and run the step's last "
                     "backward pass outside no_sync()."
                   : "All-reduce these gradients over that group before the optimizer steps, or "
                     "call firstdiff.keep_replicas_equal(model, optimizer).";
    }
    if (details->sibling.is_under_ddp) {
        return "Wrap the model in DDP again: it reduces only the parameters that needed a gradient "
               "when it was made, and that it was not told to ignore.";
    }
    return fd_phrase(to, "Reduce these gradients where that of %s is reduced.",
                     details->sibling.name);
}

void fd_word_unreduced_gradient(fd_wording *to) {
    static const char *const differences[] = {[FD_INPUTS_DIFFER] = "The model's inputs differ",
                                              [FD_TARGETS_DIFFER] = "The targets differ",
                                              [FD_SHARDS_DIFFER] =
                                                  "The shards of other tensors differ"};
    const fd_replica_details *details = to->finding->details.replica;
    const bool is_plural = details->parameters.count > 1;
    to->summary =
        fd_phrase(to, "%s across %s, and the gradient%s of %s %s %sreduced over them.",
                  differences[details->difference], group_text(to, &details->group),
                  is_plural ? "s" : "", fd_names_text(to->arena, &details->parameters),
                  is_plural ? "are" : "is", details->is_partly_reduced ? "only partly " : "not ");
    to->next = reduction_advice(to, details);
    if (details->sibling.name) {
        fd_word_note(to, "Its sibling %s is reduced over these ranks, by %s at %s.",
                     details->sibling.name, details->sibling.reduction->op,
                     fd_line_text(to, details->sibling.reduction));
    } else {
        fd_word_note(to, "No other parameter's gradient is reduced over these ranks either.");
    }
    if (details->is_inferred) {
        fd_word_note(to,
                     "Only its values say that %s is a replica. If it is a shard, pass --sharded.",
                     details->parameter);
    }
}

void fd_word_unreduced_factor(fd_wording *to) {
    const fd_replica_details *details = to->finding->details.replica;
    to->summary =
        fd_phrase(to,
                  "%s changes %s by a value that each rank makes from its own %s, and that "
                  "is not reduced over %s.",
                  details->op, fd_tensor_text(to, &details->tensor),
                  details->is_from_batch ? "batch" : "shards", group_text(to, &details->group));
    to->next = "All-reduce that value before it is used. For clipping, the norm must be that of "
               "all ranks' gradients together.";
}

void fd_word_one_rank_steps(fd_wording *to) {
    const int side = to->finding->details.replica->side;
    to->summary = fd_phrase(to, "%s makes this optimizer step, and %s skips it.",
                            to->sides.capital[side], to->sides.name[1 - side]);
    fd_word_note(to, "Unless a GradScaler skipped it, the ranks' later steps have other numbers.");
    to->next = "Decide on all ranks together whether to step: all-reduce the flag, such as "
               "GradScaler's check for Inf. Give every rank the same number of batches.";
}

void fd_word_one_rank_writes_late(fd_wording *to) {
    const fd_replica_details *details = to->finding->details.replica;
    to->summary = fd_phrase(to, "%s changes %s only on %s, after the last step.", details->op,
                            fd_tensor_text(to, &details->tensor), to->sides.name[details->side]);
    to->next = "Do the same on every rank, unless only this rank's model is used from here on.";
}

void fd_word_one_rank_state(fd_wording *to) {
    const fd_replica_details *details = to->finding->details.replica;
    to->summary = fd_phrase(
        to, "The optimizer starts with state on %s, such as %s, and with none on %s.",
        to->sides.name[details->side], details->state_name, to->sides.name[1 - details->side]);
    to->next = "Load the optimizer's state on every rank. DDP broadcasts only the model.";
}

const char *fd_word_majority(const fd_wording *to, const fd_remark *remark) {
    const char *host = remark->names[0];
    return fd_phrase(
        to, "%" PRId64 " replicas agree with each other, and not with rank %" PRId64 "%s%s.",
        remark->numbers[0], remark->numbers[1], host ? " on host " : "", host ? host : "");
}

const char *fd_word_replica_label(const fd_wording *to, const fd_remark *remark) {
    (void)to;
    switch (remark->type) {
    case FD_LABEL_SIBLING_REDUCTION:
        return "reduction of a sibling";
    case FD_LABEL_READS_OWN_SHARD:
        return "takes this rank's own shard";
    default:
        FD_ASSERT(remark->type == FD_LABEL_READS_RANK_VALUE);
        return "takes what differs by rank";
    }
}
