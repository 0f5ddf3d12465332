/* The rules for runs that differ before they have computed anything. */
#include <inttypes.h>

#include "analysis/boundaries/blame.h"

static bool is_initial(const fd_boundary *boundary) {
    return boundary->role == FD_INITIAL_PARAMETER || boundary->role == FD_INITIAL_OPTIMIZER_STATE;
}

/* A piece that has the same values as an earlier one, and no reason to; or NULL. */
static const fd_piece *repeated_shard(const fd_diagnosis *the) {
    const fd_pieces *pieces = &the->boundary->pieces[the->odd];
    const fd_piece *first = pieces->items;
    for (size_t i = 1; i < pieces->count; i++) {
        const fd_piece *piece = &pieces->items[i];
        const bool has_other_place =
            piece->access->layout->type_key != first->access->layout->type_key;
        const bool is_part = !piece->access->layout->global_shape &&
                             the->boundary->method == FD_BY_MAGNITUDE &&
                             piece->access->digest == first->access->digest && i == 1;
        if ((has_other_place || is_part) && fd_norm(piece->access) == fd_norm(first->access)) {
            return piece;
        }
    }
    return NULL;
}

static bool wrong_shard(fd_diagnosis *the) {
    const fd_boundary *boundary = the->boundary;
    const fd_whole *whole = boundary->wholes[!the->odd].items;
    const fd_access *own = boundary->pieces[the->odd].items->access;
    const bool is_cut = (double)own->layout->elements < whole->elements;
    /* The odd run has made the other's whole tensor too, and so only the cutting is left. */
    const bool had_whole =
        (double)whole->first->access->layout->elements == whole->elements &&
        fd_graph_holds(the->lineages[the->odd].mark->graph, whole->first->access);
    const bool is_permuted = fabs(boundary->sizes[1] / boundary->sizes[0] - 1) <= FD_ERROR_FLOOR;
    if (!is_initial(boundary) || !is_cut || !(had_whole || is_permuted)) {
        return false;
    }
    const fd_piece *repeated = repeated_shard(the);
    if (repeated) {
        the->lineages[the->odd] =
            fd_trace_lineage(the->match->scratch, repeated->mark, &the->agreeing);
        the->knows_rank = true;
    }
    fd_accuse(the, FD_CAUSE_ARGUMENT, had_whole ? FD_HIGH : FD_MEDIUM, fd_last_writer(the));
    const char *how =
        is_permuted ? "they hold its values in other places" : fd_diagnosis_sizes(the);
    the->finding.text.summary = fd_report_format(
        the->report, "Run %s's shards do not make up %s of run %s: %s.", fd_run_name(the->odd),
        fd_diagnosis_title(the), fd_run_name(!the->odd),
        repeated ? fd_report_format(
                       the->report, "ranks %" PRId64 " and %" PRId64 " hold the same part",
                       fd_rank_of(fd_first_mark(boundary, the->odd)), fd_rank_of(repeated->mark))
                 : how);
    the->finding.text.next = "Check which slice each rank takes, and along which dimension.";
    return true;
}

/* A lineage through a broadcast has every parameter's draws, so only the tensor's own will do. */
static const fd_node *own_draw(const fd_lineage *lineage) {
    for (size_t i = 0; i < lineage->ops.count; i++) {
        const fd_op *op = lineage->ops.items[i]->op;
        if (op->draw && op->access_count &&
            op->accesses[op->access_count - 1].storage == lineage->mark->op->accesses->storage) {
            return lineage->ops.items[i];
        }
    }
    return NULL;
}

static bool other_start(fd_diagnosis *the) {
    if (!is_initial(the->boundary)) {
        return false;
    }
    const fd_node *draw = own_draw(&the->lineages[the->odd]);
    draw = draw ? draw : own_draw(&the->lineages[!the->odd]);
    bool is_drawn = true;
    for (int side = 0; side < 2; side++) {
        is_drawn &= fd_latest_op(&the->lineages[side], fd_draws) &&
                    !fd_latest_op(&the->lineages[side], fd_is_entry);
    }
    fd_accuse(the, is_drawn ? FD_CAUSE_RANDOM : FD_CAUSE_INPUT, FD_MEDIUM,
              is_drawn && draw ? draw : fd_last_writer(the));
    the->finding.text.summary =
        fd_report_format(the->report, "The runs start apart: %s differs, %s.",
                         fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next =
        "Start both from one checkpoint, or seed all ranks alike and initialise "
        "the model before it is sharded.";
    return true;
}

static bool starts_afresh(const fd_lineage *lineage) {
    const uint64_t roles = lineage->mark->graph->entry->summary.roles;
    return roles >> FD_INITIAL_PARAMETER & 1 && !(roles >> FD_INITIAL_OPTIMIZER_STATE & 1);
}

static bool state_not_restored(fd_diagnosis *the) {
    const int side = starts_afresh(&the->lineages[1]);
    if (the->boundary->role != FD_OPTIMIZER_STATE || starts_afresh(&the->lineages[0]) == side) {
        return false;
    }
    fd_accuse(the, FD_CAUSE_INPUT, FD_HIGH, the->lineages[side].mark);
    the->knows_rank = true;
    the->finding.text.summary =
        fd_report_format(the->report, "Run %s starts with no optimizer state, so %s differs, %s.",
                         fd_run_name(side), fd_diagnosis_title(the), fd_diagnosis_sizes(the));
    the->finding.text.next =
        "Save the optimizer's state_dict() with the checkpoint, and load it on resuming.";
    return true;
}

bool fd_blame_start(fd_diagnosis *the) {
    return wrong_shard(the) || other_start(the) || state_not_restored(the);
}
