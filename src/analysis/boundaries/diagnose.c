/* Says why the first boundary that differs does.
 *
 * The ops of two layouts cannot be paired, so no walk can prove a cause. Instead there is one small
 * rule for each thing that is known to go wrong. A rule looks at how the boundary's pieces differ,
 * and at the few ops that produced it since the last boundary that agrees. The rules are tried from
 * the most specific on, and the last one always applies.
 *
 * For example, run A has one rank, and run B splits the layer `down` over two. The output of `up`
 * agrees, and that of `down` does not. B's two outputs differ from each other, their sum is A's,
 * and no reduction reads them: the rule not_reduced reports a missing all-reduce.
 *
 * One run is the suspect, and the finding points into it. That is the run that is not the
 * reference, unless only the reference's ranks disagree with each other.
 *
 * To add a rule, write its function, list it in apply_rules, and give it a type and a wording. */
#include "analysis/boundaries/producers.h"
#include "analysis/loss.h"
#include "model/details.h"
#include "trace/describe.h"

/* Each piece that is tried costs a pass over its rank's step. */
enum { MOST_PIECES_TRIED = 256 };

typedef struct boundary_diagnosis {
    const fd_layout_comparison *comparison;
    fd_report *report;
    fd_arena *scratch;
    const fd_boundaries *all;
    const fd_boundary *boundary;
    double threshold;
    int suspect;     /* a side */
    fd_map agreeing; /* by the address of a mark; indices into `all`, from 1 */
    fd_producers producers[2];
    bool knows_rank; /* else any of the suspect's ranks may be at fault */

    /* The rule that applies fills these. */
    fd_boundary_fault fault;
    fd_boundary_details *details;
} boundary_diagnosis;

static const fd_producers *suspect_ops(const boundary_diagnosis *diagnosis) {
    return &diagnosis->producers[diagnosis->suspect];
}

static const fd_producers *trusted_ops(const boundary_diagnosis *diagnosis) {
    return &diagnosis->producers[!diagnosis->suspect];
}

static bool is_visible_op(const fd_node *node) { return fd_kind_of(node) != FD_REGION; }

static bool is_draw(const fd_node *node) { return node->op->extras->draw != NULL; }

static bool is_batch_norm(const fd_node *node) { return fd_node_is(node, FD_OP_BATCH_NORM); }

static bool is_discontinuous(const fd_node *node) { return fd_node_is(node, FD_OP_DISCONTINUOUS); }

/* The op that made the value in the suspect run, or else its mark. */
static const fd_node *last_writer(const boundary_diagnosis *diagnosis) {
    const fd_node *writer = fd_latest_op(suspect_ops(diagnosis), is_visible_op);
    return writer ? writer : suspect_ops(diagnosis)->mark;
}

static fd_boundary_name copy_name(fd_report *report, const fd_boundary *boundary) {
    return (fd_boundary_name){boundary->role, fd_report_format(report, "%s", boundary->module),
                              fd_report_format(report, "%s", boundary->name)};
}

static void set_location(boundary_diagnosis *diagnosis, const fd_node *node) {
    diagnosis->fault.finding.locations[fd_side_of(node)] = fd_location_of(diagnosis->report, node);
}

static void add_note(boundary_diagnosis *diagnosis, fd_remark note) {
    fd_add_note(diagnosis->report, &diagnosis->fault.finding, note);
}

/* Starts the finding at an op of either run, beside the other run's mark. */
static void start_finding(boundary_diagnosis *diagnosis, fd_finding_type type,
                          fd_confidence confidence, const fd_node *node) {
    FD_ASSERT(!diagnosis->details);
    fd_report *report = diagnosis->report;
    const fd_boundary *boundary = diagnosis->boundary;
    const int side = fd_side_of(node);
    diagnosis->details = FD_NEW(&report->arena, fd_boundary_details, 1);
    diagnosis->details->boundary = copy_name(report, boundary);
    diagnosis->details->side = side;
    diagnosis->fault.node = node;

    fd_finding *finding = &diagnosis->fault.finding;
    *finding = fd_new_finding(report, type, node);
    finding->details.boundary = diagnosis->details;
    finding->confidence = confidence;
    finding->rank = fd_rank_of(side == diagnosis->suspect ? node : suspect_ops(diagnosis)->mark);
    if (!fd_is_forward(boundary) && boundary->role != FD_LOSS && !*finding->module) {
        finding->module = diagnosis->details->boundary.module;
    }
    set_location(diagnosis, node);
    set_location(diagnosis, diagnosis->producers[!side].mark);
}

static double largest_element(const fd_assembled_list *tensors) {
    double largest = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        largest = fmax(largest, tensors->items[i].fingerprint.max_abs);
    }
    return largest;
}

static fd_magnitudes magnitudes_of(const fd_boundary *boundary) {
    if (isinf(boundary->error) && boundary->rms[0] > 0) {
        return (fd_magnitudes){.kind = FD_ONE_SIDE_NOT_FINITE};
    }
    const fd_magnitudes figures[] = {
        {FD_ROOT_MEAN_SQUARE, {boundary->rms[0], boundary->rms[1]}},
        {FD_LARGEST_MAGNITUDE,
         {largest_element(&boundary->assembled[0]), largest_element(&boundary->assembled[1])}}};
    for (size_t i = 0; i < FD_COUNT(figures); i++) {
        const double *values = figures[i].values;
        if (fabs(values[1] - values[0]) > FD_ALIKE_MAGNITUDES * values[0]) {
            return figures[i];
        }
    }
    return (fd_magnitudes){.kind = FD_MAGNITUDES_ALIKE};
}

/* NaN unless the boundary is the loss. Its pieces are only terms of the step's. */
static fd_magnitudes step_losses(const boundary_diagnosis *diagnosis) {
    fd_magnitudes losses = {FD_STEP_LOSS, {NAN, NAN}};
    if (diagnosis->boundary->role == FD_LOSS) {
        fd_run_losses(diagnosis->comparison->analysis->run_views,
                      suspect_ops(diagnosis)->mark->graph->number, losses.values);
    }
    return losses;
}

/* For a finding whose summary gives them. */
static void add_magnitudes(boundary_diagnosis *diagnosis) {
    fd_magnitudes magnitudes = magnitudes_of(diagnosis->boundary);
    const fd_magnitudes losses = step_losses(diagnosis);
    if (fabs(losses.values[1] - losses.values[0]) > FD_ALIKE_MAGNITUDES * fabs(losses.values[0])) {
        magnitudes = losses;
    }
    diagnosis->details->magnitudes = magnitudes;
    diagnosis->fault.finding.shows_not_finite =
        magnitudes.kind == FD_ONE_SIDE_NOT_FINITE ||
        !isfinite(magnitudes.values[0] + magnitudes.values[1]);
}

/* Rules for runs that differ before they have computed anything. */

static bool is_initial(const fd_boundary *boundary) {
    return boundary->role == FD_INITIAL_PARAMETER || boundary->role == FD_INITIAL_OPTIMIZER_STATE;
}

/* A piece that should be another part of the tensor than the first, yet has its norm; or NULL. */
static const fd_piece *repeated_shard(const boundary_diagnosis *diagnosis) {
    const fd_pieces *pieces = &diagnosis->boundary->pieces[diagnosis->suspect];
    const fd_access *first = pieces->items[0].access;
    for (size_t i = 1; i < pieces->count; i++) {
        const fd_access *access = pieces->items[i].access;
        const bool has_other_offset = access->layout->type_key != first->layout->type_key;
        /* Plain pieces have no offsets, and a later one may rightly be a replica of the first. */
        const bool is_next_part = !access->layout->global_shape &&
                                  diagnosis->boundary->method == FD_BY_MAGNITUDE &&
                                  access->digest == first->digest && i == 1;
        if ((has_other_offset || is_next_part) && fd_norm(access) == fd_norm(first)) {
            return &pieces->items[i];
        }
    }
    return NULL;
}

static bool wrong_shards(boundary_diagnosis *diagnosis) {
    const fd_boundary *boundary = diagnosis->boundary;
    const int suspect = diagnosis->suspect;
    const fd_assembled *expected = boundary->assembled[!suspect].items;
    const bool is_sharded =
        (double)boundary->pieces[suspect].items->access->layout->elements < expected->elements;
    /* If the suspect has held the right tensor unsharded, only the sharding can be wrong. */
    const bool had_full_tensor =
        (double)expected->first->access->layout->elements == expected->elements &&
        fd_graph_holds(suspect_ops(diagnosis)->mark->graph, expected->first->access);
    const bool is_permuted = fabs(boundary->rms[1] / boundary->rms[0] - 1) <= FD_ERROR_FLOOR;
    if (!is_initial(boundary) || !is_sharded || !(had_full_tensor || is_permuted)) {
        return false;
    }
    const fd_piece *repeated = repeated_shard(diagnosis);
    if (repeated) {
        diagnosis->producers[suspect] = fd_find_producers(diagnosis->scratch, repeated->mark,
                                                          &diagnosis->agreeing, FD_WITHIN_STEP);
        diagnosis->knows_rank = true;
    }
    start_finding(diagnosis, FD_BOUNDARY_WRONG_SHARDS, had_full_tensor ? FD_HIGH : FD_MEDIUM,
                  last_writer(diagnosis));
    fd_boundary_details *details = diagnosis->details;
    details->shards.is_permuted = is_permuted;
    if (repeated) {
        details->shards.is_repeated = true;
        details->shards.ranks[0] = fd_rank_of(fd_first_mark(boundary, suspect));
        details->shards.ranks[1] = fd_rank_of(repeated->mark);
    } else if (!is_permuted) {
        add_magnitudes(diagnosis);
    }
    return true;
}

/* The draw into the marked tensor itself, or NULL. A broadcast of all parameters in one buffer puts
 * every other parameter's draw among the producers too. */
static const fd_node *own_draw(const fd_producers *producers) {
    for (size_t i = 0; i < producers->ops.count; i++) {
        const fd_op *op = producers->ops.items[i]->op;
        if (op->extras->draw && op->access_count &&
            op->accesses[op->access_count - 1].storage == producers->mark->op->accesses->storage) {
            return producers->ops.items[i];
        }
    }
    return NULL;
}

static bool other_start(boundary_diagnosis *diagnosis) {
    if (!is_initial(diagnosis->boundary)) {
        return false;
    }
    const fd_node *draw = own_draw(suspect_ops(diagnosis));
    draw = draw ? draw : own_draw(trusted_ops(diagnosis));
    bool is_random = true;
    for (int side = 0; side < 2; side++) {
        is_random &= fd_latest_op(&diagnosis->producers[side], is_draw) &&
                     !fd_latest_op(&diagnosis->producers[side], fd_is_entry);
    }
    start_finding(diagnosis, is_random ? FD_BOUNDARY_RANDOM_START : FD_BOUNDARY_LOADED_START,
                  FD_MEDIUM, is_random && draw ? draw : last_writer(diagnosis));
    add_magnitudes(diagnosis);
    return true;
}

static bool starts_without_optimizer_state(const fd_producers *producers) {
    const uint64_t roles = producers->mark->graph->entry->summary.roles;
    return roles >> FD_INITIAL_PARAMETER & 1 && !(roles >> FD_INITIAL_OPTIMIZER_STATE & 1);
}

static bool optimizer_not_restored(boundary_diagnosis *diagnosis) {
    const bool is_fresh[] = {starts_without_optimizer_state(&diagnosis->producers[0]),
                             starts_without_optimizer_state(&diagnosis->producers[1])};
    if (diagnosis->boundary->role != FD_OPTIMIZER_STATE || is_fresh[0] == is_fresh[1]) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_FRESH_OPTIMIZER, FD_HIGH,
                  diagnosis->producers[is_fresh[1]].mark);
    add_magnitudes(diagnosis);
    diagnosis->knows_rank = true;
    return true;
}

/* Rules for what the runs compute. */

/* An input that is made from a boundary that agrees, such as another model's output, is no data. */
static bool other_data(boundary_diagnosis *diagnosis) {
    if (diagnosis->boundary->role != FD_MODEL_INPUT || suspect_ops(diagnosis)->last_agreeing) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_DATA, FD_HIGH, suspect_ops(diagnosis)->mark);
    add_magnitudes(diagnosis);
    diagnosis->fault.finding.phase = FD_DATA;
    return true;
}

/* A loss is left out, since each rank rightly keeps its own term. */
static bool not_reduced(boundary_diagnosis *diagnosis) {
    const fd_boundary *boundary = diagnosis->boundary;
    const fd_node *mark = suspect_ops(diagnosis)->mark;
    if (boundary->role == FD_LOSS || !diagnosis->comparison->is_distributed ||
        !fd_copies_differ(boundary, diagnosis->suspect, diagnosis->threshold) ||
        !(fd_error_as_terms(boundary) <= diagnosis->threshold) ||
        fd_is_reduced_later(diagnosis->scratch, mark)) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_NOT_REDUCED, FD_HIGH, mark);
    diagnosis->knows_rank = true;
    return true;
}

static bool other_draw(boundary_diagnosis *diagnosis) {
    const fd_node *own = fd_latest_op(suspect_ops(diagnosis), is_draw);
    const fd_node *other = fd_latest_op(trusted_ops(diagnosis), is_draw);
    if (!own || !other ||
        (own->op->extras->draw->state_before == other->op->extras->draw->state_before &&
         own->op->extras->draw->state_after == other->op->extras->draw->state_after)) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_DRAW, FD_HIGH, own);
    set_location(diagnosis, other);
    add_magnitudes(diagnosis);
    return true;
}

/* The last module output on the way that both runs have, in sizes that cannot be one tensor's. */
static const fd_boundary *last_uncompared_output(const boundary_diagnosis *diagnosis) {
    for (size_t i = diagnosis->all->count; i-- > 0;) {
        const fd_boundary *other = diagnosis->all->items[i];
        const fd_pieces *pieces = &other->pieces[diagnosis->suspect];
        if (other->role != FD_MODULE_OUTPUT || other->method != FD_UNCOMPARED ||
            !other->assembled[0].count || !other->assembled[1].count) {
            continue;
        }
        for (size_t k = 0; k < pieces->count; k++) {
            if (fd_passes_through(suspect_ops(diagnosis), &pieces->items[k])) {
                return other;
            }
        }
    }
    return NULL;
}

/* Runs that work on other amounts of data, as with and without a cache, need other ops and scalars
 * to get equal results. So this comes before the rules that would blame those. */
static bool after_uncompared(boundary_diagnosis *diagnosis) {
    const fd_boundary *uncompared =
        fd_is_forward(diagnosis->boundary) ? last_uncompared_output(diagnosis) : NULL;
    if (!uncompared) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_AFTER_UNCOMPARED, FD_LOW, suspect_ops(diagnosis)->mark);
    add_magnitudes(diagnosis);
    diagnosis->details->uncompared = copy_name(diagnosis->report, uncompared);
    return true;
}

/* The wrong scalar may be on one rank alone, and assembled pieces do not tell on which. The rank
 * that has it becomes the one that the diagnosis is about. */
static fd_scalar_pair other_scalar_on_any_rank(boundary_diagnosis *diagnosis) {
    const int suspect = diagnosis->suspect;
    const fd_pieces *pieces = &diagnosis->boundary->pieces[suspect];
    fd_producers sides[] = {diagnosis->producers[0], diagnosis->producers[1]};
    fd_scalar_pair pair = fd_find_other_scalar(diagnosis->scratch, sides);
    for (size_t i = 0; !pair.nodes[0] && i < pieces->count && i < MOST_PIECES_TRIED; i++) {
        sides[suspect] = fd_find_producers(diagnosis->scratch, pieces->items[i].mark,
                                           &diagnosis->agreeing, FD_WITHIN_STEP);
        pair = fd_find_other_scalar(diagnosis->scratch, sides);
    }
    if (pair.nodes[0]) {
        diagnosis->producers[suspect] = sides[suspect];
    } else if (fd_is_forward(diagnosis->boundary)) {
        pair = fd_find_other_scalar(diagnosis->scratch, diagnosis->fault.producers);
    }
    return pair.nodes[0] ? pair : fd_find_near_constant(diagnosis->fault.producers);
}

static bool has_non_finite_argument(const fd_op *op, uint32_t slot) {
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const fd_argument *argument = &op->arguments[i];
        if (argument->slot == slot && argument->type == FD_REAL && !isfinite(argument->real)) {
            return true;
        }
    }
    return false;
}

static bool other_argument(boundary_diagnosis *diagnosis) {
    const fd_scalar_pair pair = other_scalar_on_any_rank(diagnosis);
    if (!pair.nodes[0]) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_ARGUMENT,
                  fd_is_forward(diagnosis->boundary) ? FD_HIGH : FD_MEDIUM,
                  pair.nodes[diagnosis->suspect]);
    set_location(diagnosis, pair.nodes[!diagnosis->suspect]);
    diagnosis->knows_rank = true;
    fd_report *report = diagnosis->report;
    diagnosis->details->argument.name =
        fd_report_format(report, "%s",
                         fd_slot_name(diagnosis->scratch, pair.nodes[diagnosis->suspect]->op->site,
                                      pair.slots[diagnosis->suspect]));
    for (int side = 0; side < 2; side++) {
        const fd_op *op = pair.nodes[side]->op;
        diagnosis->details->argument.values[side] = fd_report_format(
            report, "%s", fd_argument_text(diagnosis->scratch, op, pair.slots[side]));
        diagnosis->fault.finding.shows_not_finite |= has_non_finite_argument(op, pair.slots[side]);
    }
    return true;
}

/* No shape protects a square matrix from being transposed once too often. */
static bool other_order_of_matrix(boundary_diagnosis *diagnosis) {
    const fd_node *products[2];
    if (!fd_is_forward(diagnosis->boundary) ||
        !fd_find_reordered_matrix(diagnosis->scratch, diagnosis->producers, products)) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_MATRIX_ORDER, FD_HIGH, products[diagnosis->suspect]);
    set_location(diagnosis, products[!diagnosis->suspect]);
    return true;
}

static bool other_dtype(boundary_diagnosis *diagnosis) {
    const fd_boundary *boundary = diagnosis->boundary;
    const fd_dtype a = boundary->pieces[0].items->access->layout->dtype;
    const fd_dtype b = boundary->pieces[1].items->access->layout->dtype;
    if (a == b || boundary->error > fd_rounding_limit(a) + fd_rounding_limit(b)) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_DTYPE, FD_HIGH, suspect_ops(diagnosis)->mark);
    diagnosis->details->dtypes[0] = a;
    diagnosis->details->dtypes[1] = b;
    return true;
}

/* Whether a factor, or its inverse, can be the size of a group of either run's ranks. */
static bool is_rank_count(const boundary_diagnosis *diagnosis, double factor) {
    const double count = fmax(factor, 1 / factor);
    const fd_run_view *run_views = diagnosis->comparison->analysis->run_views;
    const bool is_several = count > 1.5;
    return is_several && fabs(count / round(count) - 1) <= diagnosis->threshold &&
           (fmod((double)run_views[0].traces.count, round(count)) == 0 ||
            fmod((double)run_views[1].traces.count, round(count)) == 0);
}

/* Any two losses have a ratio. It is a factor only if the gradients have it too; else NaN. */
static double factor_of_losses(const boundary_diagnosis *diagnosis) {
    const fd_magnitudes losses = step_losses(diagnosis);
    const double ratio = losses.values[1] / losses.values[0];
    size_t gradients = 0;
    size_t scaled = 0;
    for (size_t i = 0; i < diagnosis->all->count; i++) {
        const fd_boundary *other = diagnosis->all->items[i];
        if (other->role == FD_GRADIENT && other->method != FD_UNCOMPARED) {
            gradients++;
            scaled += fabs(fd_common_factor(other, diagnosis->threshold) / ratio - 1) <=
                      diagnosis->threshold;
        }
    }
    /* Some gradients are only noise. */
    return 2 * scaled > gradients ? ratio : NAN;
}

static bool other_factor(boundary_diagnosis *diagnosis) {
    double factor = fd_common_factor(diagnosis->boundary, diagnosis->threshold);
    if (isnan(factor) && diagnosis->boundary->role == FD_LOSS) {
        factor = factor_of_losses(diagnosis);
    }
    if (!(factor > 0) || isinf(factor)) {
        return false;
    }
    const fd_node *reduction = fd_latest_op(suspect_ops(diagnosis), fd_is_reduction);
    if (reduction && is_rank_count(diagnosis, factor)) {
        start_finding(diagnosis, FD_BOUNDARY_SUM_OR_MEAN, FD_MEDIUM, reduction);
        diagnosis->knows_rank = true;
    } else {
        start_finding(diagnosis, FD_BOUNDARY_FACTOR, FD_MEDIUM, last_writer(diagnosis));
    }
    diagnosis->details->factor = factor;
    return true;
}

/* An op that leaves a tensor nearly as it was, and changes it by about the boundary's error. */
static bool small_change(boundary_diagnosis *diagnosis) {
    const fd_boundary *boundary = diagnosis->boundary;
    const double gain = log(boundary->rms[1] / boundary->rms[0]);
    const fd_small_change change =
        fd_find_small_change(diagnosis->scratch, diagnosis->producers, boundary->error,
                             boundary->is_sum_of_terms ? NAN : gain);
    if (!change.node) {
        return false;
    }
    const bool is_opaque = !fd_node_is(change.node, FD_OP_ATEN);
    start_finding(diagnosis, is_opaque ? FD_BOUNDARY_KERNEL_CHANGE : FD_BOUNDARY_SMALL_CHANGE,
                  FD_MEDIUM, change.node);
    diagnosis->details->change.size = change.size;
    diagnosis->details->change.is_gain = change.is_gain;
    return true;
}

static bool is_compute(const fd_node *node) { return fd_kind_of(node) == FD_COMPUTE; }

static bool is_forward_compute(const fd_node *node) {
    return fd_kind_of(node) == FD_COMPUTE && node->op->site->phase != FD_BACKWARD;
}

/* Every module's output agrees, the first gradient does not, and the runs split their batches
 * otherwise: so the pieces of the batch have other weights in the loss. */
static bool other_loss_weights(boundary_diagnosis *diagnosis) {
    const fd_boundary *loss = NULL;
    for (size_t i = 0; i < diagnosis->all->count && diagnosis->all->items[i] != diagnosis->boundary;
         i++) {
        const fd_boundary *earlier = diagnosis->all->items[i];
        loss = earlier->role == FD_LOSS                                                   ? earlier
               : earlier->role == FD_GRADIENT && fd_agrees(earlier, diagnosis->threshold) ? NULL
                                                                                          : loss;
    }
    if (diagnosis->boundary->role != FD_GRADIENT || !loss ||
        loss->pieces[0].count == loss->pieces[1].count || !loss->pieces[0].count ||
        !loss->pieces[1].count) {
        return false;
    }
    /* A gradient that was clipped or scaled afterwards may have been right when autograd made it.
     */
    for (int side = 0; side < 2; side++) {
        const fd_node *writer = fd_latest_op(&diagnosis->producers[side], is_compute);
        if (writer && writer->op->site->phase != FD_BACKWARD) {
            return false;
        }
    }
    const int side = loss->pieces[1].count > loss->pieces[0].count;
    const fd_producers ops = fd_find_producers(diagnosis->scratch, fd_first_mark(loss, side),
                                               &diagnosis->agreeing, FD_WITHIN_STEP);
    const fd_node *last = fd_latest_op(&ops, is_forward_compute);
    if (!last) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_LOSS_WEIGHTS, FD_MEDIUM, last);
    diagnosis->fault.finding.module = diagnosis->fault.finding.locations[side]->module;
    diagnosis->details->pieces[0] = loss->pieces[0].count;
    diagnosis->details->pieces[1] = loss->pieces[1].count;
    return true;
}

static bool local_batch_norm(boundary_diagnosis *diagnosis) {
    const fd_node *norm = fd_latest_op(suspect_ops(diagnosis), is_batch_norm);
    if (!norm || !diagnosis->comparison->is_distributed ||
        diagnosis->boundary->role == FD_GRADIENT ||
        !fd_latest_op(trusted_ops(diagnosis), is_batch_norm)) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_BATCH_NORM, FD_MEDIUM, norm);
    add_magnitudes(diagnosis);
    return true;
}

static bool other_ops(boundary_diagnosis *diagnosis) {
    fd_arena *scratch = diagnosis->scratch;
    const fd_node *own = fd_find_lone_op(scratch, suspect_ops(diagnosis), trusted_ops(diagnosis));
    const fd_node *other = fd_find_lone_op(scratch, trusted_ops(diagnosis), suspect_ops(diagnosis));
    if ((!own && !other) || diagnosis->boundary->role == FD_GRADIENT) {
        return false;
    }
    start_finding(diagnosis, FD_BOUNDARY_OTHER_OPS, own && other ? FD_MEDIUM : FD_LOW,
                  own ? own : other);
    add_magnitudes(diagnosis);
    if (own && other) {
        set_location(diagnosis, other);
        diagnosis->details->both_have_ops = true;
    }
    return true;
}

static bool unexplained(boundary_diagnosis *diagnosis) {
    const fd_boundary *boundary = diagnosis->boundary;
    start_finding(diagnosis, FD_BOUNDARY_UNEXPLAINED, FD_LOW,
                  fd_is_forward(boundary) ? suspect_ops(diagnosis)->mark : last_writer(diagnosis));
    add_magnitudes(diagnosis);
    diagnosis->fault.may_be_rounding = boundary->error < FD_LARGEST_FLIP &&
                                       (fd_latest_op(&diagnosis->producers[0], is_discontinuous) ||
                                        fd_latest_op(&diagnosis->producers[1], is_discontinuous));
    const fd_strings *noisy = &diagnosis->report->boundaries->noisy;
    for (size_t i = 0; i < noisy->count; i++) {
        if (fd_equal(fd_parent_name(diagnosis->scratch, noisy->items[i]), boundary->module)) {
            add_note(diagnosis,
                     (fd_remark){.type = FD_NOTE_NOISY_PARAMETER, .names = {noisy->items[i]}});
        }
    }
    return true;
}

static void apply_rules(boundary_diagnosis *diagnosis) {
    static bool (*const rules[])(boundary_diagnosis *) = {
        wrong_shards, other_start,      optimizer_not_restored, other_data,         not_reduced,
        other_draw,   after_uncompared, other_order_of_matrix,  other_argument,     other_dtype,
        small_change, other_factor,     local_batch_norm,       other_loss_weights, other_ops,
        unexplained};
    for (size_t i = 0; i < FD_COUNT(rules); i++) {
        if (rules[i](diagnosis)) {
            break;
        }
    }
    FD_ASSERT(diagnosis->details);
}

/* What comes before and after the rules. */

/* Whether the run's ranks hold different values, and no reduction is about to combine them. */
static bool ranks_disagree(const boundary_diagnosis *diagnosis, int side) {
    return fd_copies_differ(diagnosis->boundary, side, diagnosis->threshold) &&
           !fd_is_reduced_later(diagnosis->scratch, fd_first_mark(diagnosis->boundary, side));
}

static int choose_suspect(const boundary_diagnosis *diagnosis) {
    const int reference = diagnosis->comparison->reference;
    const bool differs_by_batch =
        diagnosis->comparison->reference_splits_batch &&
        (fd_is_forward(diagnosis->boundary) || diagnosis->boundary->role == FD_LOSS);
    const bool only_reference_disagrees = !differs_by_batch &&
                                          ranks_disagree(diagnosis, reference) &&
                                          !ranks_disagree(diagnosis, !reference);
    return only_reference_disagrees ? reference : !reference;
}

/* The mark of the suspect's first assembled tensor that differs. A plain tensor has one holder, so
 * its rank is known; shards were added up over several. */
static const fd_node *choose_suspect_mark(boundary_diagnosis *diagnosis) {
    const fd_boundary *boundary = diagnosis->boundary;
    const int suspect = diagnosis->suspect;
    const fd_assembled_list *tensors = &boundary->assembled[suspect];
    diagnosis->knows_rank = diagnosis->comparison->analysis->run_views[suspect].traces.count == 1;
    for (size_t i = 0; boundary->method == FD_BY_SKETCH && i < tensors->count; i++) {
        if (tensors->items[i].error > diagnosis->threshold) {
            diagnosis->knows_rank |= !tensors->items[i].first->access->layout->global_shape;
            return tensors->items[i].first->mark;
        }
    }
    return fd_first_mark(boundary, suspect);
}

static void index_agreeing_marks(boundary_diagnosis *diagnosis) {
    for (size_t i = 0; i < diagnosis->all->count; i++) {
        const fd_boundary *other = diagnosis->all->items[i];
        for (int side = 0; side < 2 && fd_agrees(other, diagnosis->threshold); side++) {
            for (size_t k = 0; k < other->pieces[side].count; k++) {
                fd_map_put(diagnosis->scratch, &diagnosis->agreeing,
                           (uintptr_t)other->pieces[side].items[k].mark, i + 1);
            }
        }
    }
}

/* Two ops whose results agree are as good as a boundary, whatever their names. So harmless code
 * that comes before the fault, such as another attention kernel, is left out. */
static void narrow_to_ops(boundary_diagnosis *diagnosis) {
    const double threshold =
        fmin(diagnosis->threshold, diagnosis->boundary->error / FD_CONTAINMENT_MARGIN);
    if (!fd_add_matching_ops(diagnosis->scratch, diagnosis->producers, threshold,
                             &diagnosis->agreeing)) {
        return;
    }
    for (int side = 0; side < 2; side++) {
        const fd_producers wide = diagnosis->producers[side];
        diagnosis->producers[side] =
            fd_find_producers(diagnosis->scratch, wide.mark, &diagnosis->agreeing, FD_WITHIN_STEP);
        diagnosis->producers[side].last_agreeing = wide.last_agreeing;
    }
}

/* Adds what was measured, whichever rule applied. */
static void add_evidence(boundary_diagnosis *diagnosis) {
    fd_report *report = diagnosis->report;
    fd_finding *finding = &diagnosis->fault.finding;
    const fd_boundary *boundary = diagnosis->boundary;
    const fd_producers *producers = suspect_ops(diagnosis);
    const double error = finding->type == FD_BOUNDARY_FACTOR && boundary->role == FD_LOSS
                             ? fabs(diagnosis->details->factor - 1)
                             : boundary->error;
    finding->relative_error = isfinite(error) ? error : NAN;
    finding->size = diagnosis->fault.may_be_rounding || boundary->error <= FD_LEAST_ROUNDING_LIMIT
                        ? FD_SIZE_UNKNOWN
                        : FD_BEYOND_ROUNDING;
    if (diagnosis->fault.node != producers->mark) {
        fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_FIRST_DIFFERENCE},
                       producers->mark);
    }
    if (producers->last_agreeing) {
        const size_t index = fd_map_get(&diagnosis->agreeing, (uintptr_t)producers->last_agreeing);
        FD_ASSERT(index > 0);
        diagnosis->details->last_agreeing = copy_name(report, diagnosis->all->items[index - 1]);
        fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_LAST_AGREEMENT},
                       producers->last_agreeing);
        add_note(diagnosis, (fd_remark){.type = FD_NOTE_BOUNDARY_AGREES});
    }
    if (boundary->method == FD_BY_MAGNITUDE) {
        add_note(diagnosis, (fd_remark){.type = FD_NOTE_BY_MAGNITUDE});
    }
    if (!diagnosis->knows_rank) {
        add_note(diagnosis, (fd_remark){.type = FD_NOTE_PIECES_COMPARED_TOGETHER});
    }
    for (int side = 0; side < 2; side++) {
        FD_ASSERT(finding->locations[side]);
        finding->ranks[side] = finding->locations[side]->rank;
    }
}

void fd_find_both_producers(fd_layout_comparison *comparison, const fd_boundaries *all,
                            const fd_boundary *boundary, fd_producers sides[2]) {
    boundary_diagnosis diagnosis = {.scratch = comparison->scratch, .all = all};
    index_agreeing_marks(&diagnosis);
    for (int side = 0; side < 2; side++) {
        sides[side] = fd_find_producers(diagnosis.scratch, fd_first_mark(boundary, side),
                                        &diagnosis.agreeing, FD_WITHIN_STEP);
    }
}

fd_boundary_fault fd_diagnose_boundary(fd_layout_comparison *comparison, const fd_boundaries *all,
                                       const fd_boundary *boundary, double threshold) {
    FD_ASSERT(boundary->assembled[0].count && boundary->assembled[1].count);
    boundary_diagnosis diagnosis = {.comparison = comparison,
                                    .report = comparison->analysis->report,
                                    .scratch = comparison->scratch,
                                    .all = all,
                                    .boundary = boundary,
                                    .threshold = threshold};
    diagnosis.suspect = choose_suspect(&diagnosis);
    index_agreeing_marks(&diagnosis);
    for (int side = 0; side < 2; side++) {
        const fd_node *mark = side == diagnosis.suspect ? choose_suspect_mark(&diagnosis)
                                                        : fd_first_mark(boundary, side);
        diagnosis.producers[side] =
            fd_find_producers(diagnosis.scratch, mark, &diagnosis.agreeing, FD_WITHIN_STEP);
    }
    for (int side = 0; side < 2; side++) {
        diagnosis.fault.producers[side] = fd_find_producers(
            diagnosis.scratch, diagnosis.producers[side].mark, &diagnosis.agreeing, FD_INTO_SETUP);
    }
    narrow_to_ops(&diagnosis);
    apply_rules(&diagnosis);
    add_evidence(&diagnosis);
    return diagnosis.fault;
}
