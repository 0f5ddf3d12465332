/* One small rule for each thing that is known to go wrong between layouts. The boundary says where;
 * the rules look at how its pieces differ, and at the few ops that led to it, to say why. */
#include <inttypes.h>

#include "analysis/boundaries/blame.h"
#include "model/boundary_scope.h"
#include "trace/describe.h"

enum { MOST_RANKS_TRIED = 256 };

/* One flipped decision among many elements moves a tensor by no more than this. */
static const double largest_flip = 0.03;

static bool other_data(fd_diagnosis *the) {
    const fd_lineage *lineage = &the->lineages[the->odd];
    if (the->boundary->role != FD_MODEL_INPUT || lineage->last_agreeing) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_INPUT, FD_HIGH, lineage->mark);
    the->finding.phase = FD_DATA;
    the->finding.text.summary =
        fd_report_format(the->report, "The runs are given other data: %s differs, %s.",
                         fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next = "Make the ranks' batches of a step add up to the same samples in both "
                             "runs: check the batch size per rank, the sampler and its seed.";
    return true;
}

static bool not_reduced(fd_diagnosis *the) {
    const fd_boundary *boundary = the->boundary;
    if (boundary->role == FD_LOSS || !fd_is_spread(boundary, the->odd, the->bar) ||
        !(fd_error_as_terms(boundary) <= the->bar) ||
        fd_is_reduced_later(the->match->scratch, the->lineages[the->odd].mark)) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_MISSING_SYNC, FD_HIGH, the->lineages[the->odd].mark);
    the->knows_rank = true;
    the->finding.text.summary = fd_report_format(
        the->report,
        "In run %s each rank holds only its own term of %s: their sum or mean is run %s's "
        "value, but no collective forms it.",
        fd_run_name(the->odd), fd_diagnosis_title(the), fd_run_name(!the->odd));
    the->finding.text.next = boundary->role == FD_GRADIENT
                                 ? "All-reduce this gradient before the step or, with tensor "
                                   "parallelism, that of the next split layer's input."
                                 : "All-reduce this value over the ranks that split the layer.";
    return true;
}

static bool other_draw(fd_diagnosis *the) {
    const fd_node *a = fd_latest_op(&the->lineages[the->odd], fd_draws);
    const fd_node *b = fd_latest_op(&the->lineages[!the->odd], fd_draws);
    if (!a || !b ||
        (a->op->draw->state_before == b->op->draw->state_before &&
         a->op->draw->state_after == b->op->draw->state_after)) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_RANDOM, FD_HIGH, a);
    the->finding.locations[!the->odd] = fd_location_of(the->report, b);
    the->finding.text.summary =
        fd_report_format(the->report, "%s draws other numbers, so %s differs, %s.", fd_name_of(a),
                         fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next =
        "Turn dropout and other noise off in both runs: a tensor that is cut or "
        "computed in another way gets other random numbers.";
    return true;
}

/* The wrong scalar may be one rank's alone, which the sum of all ranks' pieces does not tell. */
static fd_scalar_pair clash_on_any_rank(fd_diagnosis *the) {
    fd_arena *arena = the->match->scratch;
    const fd_pieces *pieces = &the->boundary->pieces[the->odd];
    fd_scalar_pair clash = fd_find_other_scalar(arena, the->lineages);
    for (size_t i = 0; !clash.nodes[0] && i < pieces->count && i < MOST_RANKS_TRIED; i++) {
        fd_lineage sides[2];
        sides[!the->odd] = the->lineages[!the->odd];
        sides[the->odd] = fd_trace_lineage(arena, pieces->items[i].mark, &the->agreeing);
        clash = fd_find_other_scalar(arena, sides);
        the->lineages[the->odd] = clash.nodes[0] ? sides[the->odd] : the->lineages[the->odd];
    }
    return clash;
}

/* The last output on the way that both runs have, in sizes that do not fit each other. */
static const fd_boundary *last_misfit(const fd_diagnosis *the) {
    for (size_t i = the->all->count; i-- > 0;) {
        const fd_boundary *other = the->all->items[i];
        const fd_pieces *pieces = &other->pieces[the->odd];
        if (other->role != FD_MODULE_OUTPUT || other->method != FD_UNCOMPARED ||
            !other->wholes[0].count || !other->wholes[1].count) {
            continue;
        }
        for (size_t k = 0; k < pieces->count; k++) {
            if (fd_passes_through(&the->lineages[the->odd], &pieces->items[k])) {
                return other;
            }
        }
    }
    return NULL;
}

/* Where the runs work on other amounts of data, as with and without a cache, other ops and other
 * scalars may be just what makes their results equal. */
static bool out_of_sight(fd_diagnosis *the) {
    const fd_boundary *misfit = fd_is_forward(the->boundary) ? last_misfit(the) : NULL;
    if (!misfit) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_UPSTREAM, FD_LOW, the->lineages[the->odd].mark);
    the->finding.text.summary =
        fd_report_format(the->report, "The first value that can be seen to differ is %s, %s.",
                         fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    fd_add_quoted_note(
        the->report, &the->finding,
        "It may be born anywhere since the last agreement: values on the way, such as %s, have "
        "other sizes in the two runs, and could not be compared.",
        fd_boundary_title(the->report, misfit));
    the->finding.text.next =
        "To place it, compare two runs that give their modules the same shapes.";
    return true;
}

static bool other_argument(fd_diagnosis *the) {
    fd_arena *arena = the->match->scratch;
    const fd_scalar_pair clash = clash_on_any_rank(the);
    const fd_node *const *nodes = clash.nodes;
    if (!nodes[0]) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_ARGUMENT, fd_is_forward(the->boundary) ? FD_HIGH : FD_MEDIUM,
              nodes[the->odd]);
    the->knows_rank = true;
    the->finding.locations[!the->odd] = fd_location_of(the->report, nodes[!the->odd]);
    the->finding.text.summary = fd_report_format(
        the->report, "%s is given %s = %s against %s, and %s differs.", fd_name_of(nodes[0]),
        fd_slot_name(arena, nodes[0]->op->site, clash.slot),
        fd_argument_text(arena, nodes[0]->op, clash.slot),
        fd_argument_text(arena, nodes[1]->op, clash.slot), fd_diagnosis_title(the));
    the->finding.text.next =
        "Find where this value is set in each run, and whether it is worked out "
        "from a size that sharding changes.";
    return true;
}

static bool other_dtype(fd_diagnosis *the) {
    const fd_dtype a = the->boundary->pieces[0].items->access->layout->dtype;
    const fd_dtype b = the->boundary->pieces[1].items->access->layout->dtype;
    if (a == b || the->boundary->error > fd_rounding_limit(a) + fd_rounding_limit(b)) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_ARGUMENT, FD_HIGH, the->lineages[the->odd].mark);
    the->finding.text.summary =
        fd_report_format(the->report, "The runs compute %s in %s against %s.",
                         fd_diagnosis_title(the), fd_dtype_name(a), fd_dtype_name(b));
    the->finding.text.next =
        "Use one precision in both runs, or pass a --tolerance for the shorter.";
    return true;
}

/* Whether a factor is the number of some of a run's ranks, or one over it. */
static bool is_rank_count(const fd_diagnosis *the, double factor) {
    const double count = fmax(factor, 1 / factor);
    const fd_run_view *run_views = the->match->analysis->run_views;
    return count > 1.5 && fabs(count / round(count) - 1) <= the->bar &&
           (fmod((double)run_views[0].traces.count, round(count)) == 0 ||
            fmod((double)run_views[1].traces.count, round(count)) == 0);
}

static bool other_factor(fd_diagnosis *the) {
    const double factor = fd_common_factor(the->boundary, the->bar);
    if (!(factor > 0) || isinf(factor)) {
        return false;
    }
    const fd_node *reduction = fd_latest_op(&the->lineages[the->odd], fd_is_reduction);
    const bool is_sum = reduction && is_rank_count(the, factor);
    fd_accuse(the, is_sum ? FD_CAUSE_COLLECTIVE : FD_CAUSE_ARGUMENT, FD_MEDIUM,
              is_sum ? reduction : fd_last_writer(the));
    the->knows_rank |= is_sum;
    the->finding.text.summary = fd_report_format(
        the->report, "In run B %s is %.4g times run A's%s.", fd_diagnosis_title(the), factor,
        is_sum ? ", as when ranks are summed in one and averaged in the other" : "");
    the->finding.text.next =
        is_sum ? "Divide by the number of ranks exactly once: in the loss, in the "
                 "reduction or after it."
               : "Look for a factor that is worked out from one rank's part alone: "
                 "a clipping norm, a count of tokens or of microbatches.";
    return true;
}

static bool is_batch_norm(const fd_node *node) { return fd_node_is(node, FD_OP_BATCH_NORM); }

static bool local_statistics(fd_diagnosis *the) {
    const fd_node *norm = fd_latest_op(&the->lineages[the->odd], is_batch_norm);
    if (!norm || !the->match->cuts_differ || the->boundary->role == FD_GRADIENT ||
        !fd_latest_op(&the->lineages[!the->odd], is_batch_norm)) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_CODE_PATH, FD_MEDIUM, norm);
    the->finding.text.summary = fd_report_format(
        the->report, "Batch normalisation sees only its rank's samples, and %s differs, %s.",
        fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next =
        "Use SyncBatchNorm, or put the layer in eval mode to compare the rest.";
    return true;
}

static bool decides(const fd_node *node) { return fd_node_is(node, FD_OP_DISCONTINUOUS); }

static bool other_ops(fd_diagnosis *the) {
    fd_arena *arena = the->match->scratch;
    const fd_node *own =
        fd_find_lone_op(arena, &the->lineages[the->odd], &the->lineages[!the->odd]);
    const fd_node *other =
        fd_find_lone_op(arena, &the->lineages[!the->odd], &the->lineages[the->odd]);
    if ((!own && !other) || the->boundary->role == FD_GRADIENT) {
        return false;
    }
    const fd_node *node = own ? own : other;
    fd_accuse(the, FD_CAUSE_CODE_PATH, own && other ? FD_MEDIUM : FD_LOW, node);
    const char *ops = fd_report_format(the->report, "Only run %s runs %s",
                                       fd_run_name(fd_side_of(node)), fd_name_of(node));
    if (own && other) {
        the->finding.locations[!the->odd] = fd_location_of(the->report, other);
        ops = fd_report_format(the->report, "The runs use %s against %s",
                               fd_name_of(the->odd ? other : own),
                               fd_name_of(the->odd ? own : other));
    }
    the->finding.text.summary =
        fd_report_format(the->report, "%s on the way to %s, which differs, %s.", ops,
                         fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next = "Compare what the two runs compute since the last agreement.";
    return true;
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

static void note_noisy_parameters(fd_diagnosis *the) {
    const fd_strings *noisy = &the->report->boundaries->noisy;
    for (size_t i = 0; i < noisy->count; i++) {
        if (fd_equal(fd_parent_name(the->match->scratch, noisy->items[i]), the->boundary->module)) {
            fd_add_quoted_note(
                the->report, &the->finding,
                "The optimizer had already moved %s apart, though its gradient agreed, so the "
                "fault may be in the last update.",
                noisy->items[i]);
        }
    }
}

static bool unexplained(fd_diagnosis *the) {
    const bool is_forward = fd_is_forward(the->boundary);
    fd_accuse(the, FD_CAUSE_CODE_PATH, FD_LOW,
              is_forward ? the->lineages[the->odd].mark : fd_last_writer(the));
    the->finding.text.summary =
        fd_report_format(the->report, "The first value to differ is %s, %s.",
                         fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next = advice_for(the->boundary->role);
    the->may_be_rounding =
        the->boundary->error < largest_flip &&
        (fd_latest_op(&the->lineages[0], decides) || fd_latest_op(&the->lineages[1], decides));
    fd_add_quoted_note(
        the->report, &the->finding,
        "The place is measured, but the cause is not: the runs' ops cannot be paired.");
    note_noisy_parameters(the);
    return true;
}

void fd_apply_rules(fd_diagnosis *the) {
    static bool (*const rules[])(fd_diagnosis *) = {
        fd_blame_start, other_data,   not_reduced,      other_draw, out_of_sight, other_argument,
        other_dtype,    other_factor, local_statistics, other_ops,  unexplained};
    for (size_t i = 0; i < FD_COUNT(rules) && !rules[i](the); i++) {
    }
}
