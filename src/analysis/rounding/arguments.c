/* Finds ops that take matching tensors and another scalar: another epsilon, or tanh against exact
 * GELU. In bfloat16 no number could show these, and they are faults all the same.
 *
 * Only scalars with a small effect are looked for. A large one either shows at the next boundary,
 * or is undone before it, as a microbatch's share of the loss is.
 *
 * An op is a suspect if the other run's module has no op of its name with its scalars. Its partner
 * is the op of that name with the nearest result. If the runs split their batches otherwise, no
 * results can be compared, and the partner is the op on the same line of the same module. */
#include "align/align.h"
#include "analysis/rounding/rounding.h"
#include "graph/dataflow.h"
#include "model/details.h"
#include "trace/describe.h"

/* Each suspect is tried against every op of its name. This bounds that, for each step. */
enum {
    MOST_PAIRS_TRIED = 1 << 22,
    MOST_RESCALINGS = 1 << 11,
    MOST_OPS_TO_SUM = 16,
    MOST_READS_TRIED = 4
};

typedef struct argument_search {
    fd_rounding_judge *judge;
    fd_arena *scratch;
    fd_flow flow;
    fd_map signatures[2];
    fd_map last_by_name[2]; /* indices into `live`, from 1 */
    size_t *earlier[2];     /* for each op, the one of its name before it, from 1 */
    size_t tried;
} argument_search;

static bool has_scalars(const fd_node *node) {
    return node->op->argument_count && fd_has_comparable_scalars(node) && fd_float_result(node);
}

static uint64_t module_key(const argument_search *search, const fd_node *node) {
    const char *module =
        fd_common_module(search->judge->comparison, fd_trace_of(node), node->op->site->module);
    return fd_hash_string(module ? module : "");
}

static uint64_t signature_of(const argument_search *search, const fd_node *node) {
    return fd_mix_arguments(fd_mix(module_key(search, node), node->op->site->name_hash), node->op);
}

static void index_ops(argument_search *search, int side) {
    const fd_nodes *live = &search->judge->live[side];
    search->earlier[side] = FD_NEW(search->scratch, size_t, live->count);
    for (size_t i = 0; i < live->count; i++) {
        if (has_scalars(live->items[i])) {
            fd_map_put(search->scratch, &search->signatures[side],
                       signature_of(search, live->items[i]), 1);
            search->earlier[side][i] = fd_map_put(search->scratch, &search->last_by_name[side],
                                                  live->items[i]->op->site->name_hash, i + 1);
        }
    }
}

static double rms_of(const fd_access *access) {
    return fd_norm(access) / sqrt((double)access->layout->elements);
}

/* The result of the next op that reads this one's, if it is an addition; else NULL. */
static const fd_access *sum_with_term(const fd_node *node) {
    const uint64_t storage = fd_float_result(node)->storage;
    const fd_node *end = node->graph->nodes + node->graph->step.op_count;
    for (const fd_node *next = node + 1; next < end && next - node < MOST_OPS_TO_SUM; next++) {
        for (uint32_t i = 0; fd_kind_of(next) == FD_COMPUTE && i < next->op->access_count; i++) {
            if (next->op->accesses[i].use == FD_READS && next->op->accesses[i].storage == storage) {
                return fd_node_is(next, FD_OP_ADD) ? fd_float_result(next) : NULL;
            }
        }
    }
    return NULL;
}

/* The write that the op's largest input sees, which has its statistics; NULL if it is not known. */
static const fd_access *main_input(argument_search *search, const fd_node *node) {
    fd_value *largest = NULL;
    for (fd_value *value = node->values; value < node->values + node->op->access_count; value++) {
        if (value->access->use == FD_READS &&
            (!largest || value->access->layout->elements > largest->access->layout->elements)) {
            largest = value;
        }
    }
    const fd_value *write = largest ? fd_only_source(&search->flow, largest) : NULL;
    return write ? write->access : NULL;
}

static bool are_within_rounding(const fd_rounding_judge *judge, const fd_access *a,
                                const fd_access *b) {
    return a && b && fd_relative_error(a, b) <= FD_JUMP_LIMIT * judge->rounding_error;
}

static bool have_matching_inputs(argument_search *search, const fd_node *a, const fd_node *b) {
    return are_within_rounding(search->judge, main_input(search, a), main_input(search, b));
}

/* The weight of a small term, as in `loss + 0.01 * extra`, changes the term greatly and the sum
 * little, and nothing can undo that. So the sums stand for the ops' results. A weight that is
 * written in the source changes its line too, and the term then shows that the ops are partners. */
static double distance_of_sums(argument_search *search, const fd_node *a, const fd_node *b) {
    const bool is_same_factor =
        fd_node_is(a, FD_OP_SCALE) && a->op->site->phase == FD_FORWARD &&
        (fd_keys_of(a)->near == fd_keys_of(b)->near ||
         (fd_keys_of(a)->module == fd_keys_of(b)->module && have_matching_inputs(search, a, b)));
    const fd_access *sums[] = {is_same_factor ? sum_with_term(a) : NULL,
                               is_same_factor ? sum_with_term(b) : NULL};
    return sums[0] && sums[1] && !fd_same_value(sums[0], sums[1])
               ? fd_relative_error(sums[0], sums[1])
               : NAN;
}

/* How far apart the two ops' results are; NaN if they cannot be partners. */
static double distance_between(argument_search *search, const fd_node *a, const fd_node *b) {
    const fd_site *sites[] = {a->op->site, b->op->site};
    if (a->op->access_count != b->op->access_count || !fd_equal(sites[0]->node, sites[1]->node) ||
        (sites[0]->phase == FD_OPTIMIZER) != (sites[1]->phase == FD_OPTIMIZER)) {
        return NAN;
    }
    const fd_access *results[] = {fd_float_result(a), fd_float_result(b)};
    if (!search->judge->splits_batch_otherwise || sites[0]->phase == FD_OPTIMIZER) {
        const double distance = fd_relative_error(results[0], results[1]);
        return distance >= FD_SMALL_EFFECT ? fmin(distance, distance_of_sums(search, a, b))
                                           : distance;
    }
    const bool is_same_place = sites[0]->phase == FD_FORWARD && a->op->module_call &&
                               results[0]->layout->elements > 1 &&
                               fd_keys_of(a)->line == fd_keys_of(b)->line &&
                               module_key(search, a) == module_key(search, b);
    return is_same_place ? fabs(log(rms_of(results[1]) / rms_of(results[0]))) : NAN;
}

/* The nearest, which has the suspect's own scalars if any that is as near has; or NULL. */
static fd_node *find_partner(argument_search *search, const fd_node *suspect) {
    const int other = !fd_side_of(suspect);
    fd_node *best = NULL;
    double nearest = FD_SMALL_EFFECT;
    for (size_t i = fd_map_get(&search->last_by_name[other], suspect->op->site->name_hash);
         i && search->tried++ < MOST_PAIRS_TRIED; i = search->earlier[other][i - 1]) {
        fd_node *candidate = search->judge->live[other].items[i - 1];
        const double distance = distance_between(search, suspect, candidate);
        if (distance < nearest ||
            (best && distance == nearest &&
             fd_mix_arguments(0, candidate->op) == fd_mix_arguments(0, suspect->op))) {
            best = candidate;
            nearest = distance;
        }
    }
    return best;
}

static double input_size(argument_search *search, fd_node *node) {
    const fd_access *input = main_input(search, node);
    return input ? rms_of(input) : NAN;
}

/* A port may have no boundary before the fault at which its rounding would show. */
static void note_rounded_inputs(argument_search *search, fd_node *const nodes[2]) {
    fd_rounding_judge *judge = search->judge;
    const fd_access *inputs[] = {main_input(search, nodes[0]), main_input(search, nodes[1])};
    judge->has_rounding |= !judge->has_fault && are_within_rounding(judge, inputs[0], inputs[1]) &&
                           !fd_same_value(inputs[0], inputs[1]);
}

/* x * 2 against (x * 1.9) * (2 / 1.9) has equal results from other scalars, and the inputs show it.
 */
static bool inputs_make_up_for(argument_search *search, fd_node *const nodes[2],
                               const fd_argument *const scalars[2]) {
    if (scalars[0]->type != FD_REAL || scalars[1]->type != FD_REAL ||
        search->judge->splits_batch_otherwise) {
        return false;
    }
    const double inputs = fabs(log(input_size(search, nodes[0]) / input_size(search, nodes[1])));
    return inputs > fmin(FD_SMALL_EFFECT, fabs(log(fabs(scalars[0]->real / scalars[1]->real))) / 2);
}

/* Flags mostly choose a shape or a kernel, and what else they do has no small effect. */
static bool is_conflict(argument_search *search, fd_node *const nodes[2],
                        const fd_argument *const scalars[2]) {
    const bool are_reals = scalars[0]->type == FD_REAL && scalars[1]->type == FD_REAL;
    return scalars[0]->type != FD_FLAG &&
           fd_scalars_conflict(search->scratch, nodes[0], scalars[0], scalars[1]) &&
           (!fd_may_be_share(nodes[0], scalars[0], scalars[1]) ||
            have_matching_inputs(search, nodes[0], nodes[1])) &&
           !(are_reals && fabs(scalars[0]->real - scalars[1]->real) <=
                              FD_ERROR_FLOOR * fabs(scalars[0]->real)) &&
           !inputs_make_up_for(search, nodes, scalars);
}

void fd_doubt_if_read(const fd_rounding_judge *judge, fd_finding *finding) {
    if (judge->step > judge->fault_step && judge->python_has_read) {
        finding->confidence = FD_MEDIUM;
        fd_add_note(judge->comparison->analysis->report, finding,
                    (fd_remark){.type = FD_NOTE_MAY_FOLLOW_FROM_PYTHON});
    }
}

void fd_add_argument_finding(fd_rounding_judge *judge, fd_finding_type type,
                             fd_node *const nodes[2], const char *name,
                             const char *const values[2]) {
    fd_analysis *analysis = judge->comparison->analysis;
    fd_report *report = analysis->report;
    /* One line in every layer is one origin, and so is one constant on every line. */
    const uint64_t keys[] = {fd_keys_of(nodes[0])->line, fd_constants_key(values)};
    size_t number = fd_count_repeat(judge, keys);
    if (!number) {
        fd_finding finding = fd_new_finding(report, type, nodes[!judge->comparison->reference]);
        fd_boundary_details *details = FD_NEW(&report->arena, fd_boundary_details, 1);
        finding.details.boundary = details;
        finding.kind = FD_KIND_FAULT;
        finding.relative_error =
            type == FD_ATTENTION_SCALE
                ? NAN
                : fd_relative_error(fd_float_result(nodes[0]), fd_float_result(nodes[1]));
        details->argument.name = fd_report_format(report, "%s", name);
        for (int side = 0; side < 2; side++) {
            finding.locations[side] = fd_location_of(report, nodes[side]);
            finding.ranks[side] = fd_rank_of(nodes[side]);
            details->argument.values[side] = fd_report_format(report, "%s", values[side]);
        }
        fd_doubt_if_read(judge, &finding);
        FD_PUSH(&report->arena, report->findings, finding);
        number = report->findings.count;
    }
    for (int side = 0; side < 2; side++) {
        fd_map_put(&analysis->arena, &judge->origin_keys, keys[side], number);
        fd_map_put(&analysis->arena, &judge->origin_keys, fd_keys_of(nodes[side])->line, number);
        fd_map_put(&analysis->arena, &judge->faulty_ops,
                   fd_op_key(side, fd_rank_of(nodes[side]), nodes[side]->op->serial), number);
        FD_PUSH(judge->comparison->scratch, judge->other_arguments, nodes[side]);
    }
    fd_note_fault(judge);
}

/* The latest read of a tensor into Python since the phase began, or NULL. */
static const fd_node *earlier_read(const fd_node *node, fd_phase phase) {
    while (node > node->graph->nodes && node[-1].op->site->phase == phase) {
        node--;
        if (fd_kind_of(node) == FD_ESCAPE && node->op->access_count) {
            return node;
        }
    }
    return NULL;
}

/* Whether Python has just read differing numbers, from which it may have worked the scalar out, as
 * a line search does. A read in another module, such as a logging hook's, does not count. */
static bool follows_differing_read(fd_node *const nodes[2]) {
    const fd_phase phase = nodes[0]->op->site->phase;
    const fd_node *reads[] = {earlier_read(nodes[0], phase), earlier_read(nodes[1], phase)};
    for (int i = 0; i < MOST_READS_TRIED && reads[0] && reads[1]; i++) {
        if (reads[0]->op->module_call == nodes[0]->op->module_call &&
            (nodes[0]->op->module_call || phase == FD_OPTIMIZER || !i) &&
            fd_values_differ(reads[0]->op->accesses, reads[1]->op->accesses)) {
            return true;
        }
        reads[0] = earlier_read(reads[0], phase);
        reads[1] = earlier_read(reads[1], phase);
    }
    return false;
}

/* In the steps after a fault, Python may work out other numbers from what it has read. */
static bool may_follow_from_fault(const fd_rounding_judge *judge,
                                  const fd_argument *const scalars[2]) {
    const bool is_setting = scalars[0]->type == FD_TEXT ||
                            (scalars[0]->type == FD_REAL && scalars[1]->type == FD_REAL &&
                             fd_looks_like_settings(scalars[0]->real, scalars[1]->real));
    return judge->step > judge->fault_step && judge->python_has_read && !is_setting;
}

static fd_node *repeated_forward_op(const fd_node *node) {
    fd_node *forward = fd_linked(node);
    return forward && forward->op->site->name_hash == node->op->site->name_hash &&
                   has_scalars(forward)
               ? forward
               : NULL;
}

static void check_suspect(argument_search *search, fd_node *suspect) {
    fd_node *partner = find_partner(search, suspect);
    const int side = fd_side_of(suspect);
    /* Two suspects would find each other twice. */
    if (!partner || (side && !fd_map_get(&search->signatures[1], signature_of(search, partner))) ||
        fd_same_value(fd_float_result(suspect), fd_float_result(partner)) ||
        fd_ignores_op(search->judge->comparison->analysis->options, suspect->op->site)) {
        return;
    }
    fd_node *const found[] = {side ? partner : suspect, side ? suspect : partner};
    /* A factor in forward comes again in backward, where its effect may look smaller. */
    fd_node *const forward[] = {repeated_forward_op(found[0]), repeated_forward_op(found[1])};
    fd_node *const *nodes = forward[0] && forward[1] ? forward : found;
    const fd_op *a = nodes[0]->op;
    const fd_op *b = nodes[1]->op;
    for (uint32_t i = 0, k = 0; i < a->argument_count && k < b->argument_count;) {
        const fd_argument *const scalars[] = {&a->arguments[i], &b->arguments[k]};
        if (is_conflict(search, nodes, scalars)) {
            if ((scalars[0]->type == FD_REAL && follows_differing_read(nodes)) ||
                may_follow_from_fault(search->judge, scalars)) {
                return;
            }
            const uint32_t slot = scalars[0]->slot;
            note_rounded_inputs(search, nodes);
            fd_add_argument_finding(
                search->judge, FD_SMALL_ARGUMENT, nodes,
                fd_slot_name(search->scratch, a->site, slot),
                (const char *const[]){fd_argument_text(search->scratch, a, slot),
                                      fd_argument_text(search->scratch, b, slot)});
            return;
        }
        i += scalars[0]->slot <= scalars[1]->slot;
        k += scalars[1]->slot <= scalars[0]->slot;
    }
}

void fd_find_other_arguments(fd_rounding_judge *judge) {
    fd_arena *scratch = judge->comparison->scratch;
    argument_search search = {.judge = judge, .scratch = scratch, .flow.arena = scratch};
    judge->other_arguments = (fd_nodes){0};
    index_ops(&search, 0);
    index_ops(&search, 1);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < judge->live[side].count; i++) {
            fd_node *node = judge->live[side].items[i];
            if (has_scalars(node) &&
                (!judge->settings_differ || node->op->site->phase != FD_OPTIMIZER) &&
                !fd_map_get(&search.signatures[!side], signature_of(&search, node))) {
                check_suspect(&search, node);
            }
        }
    }
    if (!judge->other_arguments.count) {
        fd_find_other_attention_scales(judge);
    }
}

typedef FD_VECTOR(double) gain_list;

static gain_list rescalings_of(fd_rounding_judge *judge, int side) {
    fd_flow flow = {.arena = judge->comparison->scratch};
    gain_list gains = {0};
    for (size_t i = 0; i < judge->live[side].count && gains.count < MOST_RESCALINGS; i++) {
        const fd_node *node = judge->live[side].items[i];
        const bool may_scale = node->op->site->phase != FD_OPTIMIZER &&
                               (fd_node_is(node, FD_OP_SCALE) || !fd_node_is(node, FD_OP_ATEN));
        const fd_op_change change =
            may_scale ? fd_change_by(&flow, node) : (fd_op_change){NAN, NAN};
        /* A formula written out by hand has factors near 1 too, such as 2 / sqrt(pi). */
        const bool is_formula = fd_node_is(node, FD_OP_ATEN) &&
                                (fabs(change.gain) > FD_LARGEST_STRAY_FACTOR ||
                                 fd_map_get(&judge->cleared_sites, fd_known_op_key(node)));
        if (fd_is_rescaling(node, change) && fabs(change.gain) > judge->floor && !is_formula) {
            FD_PUSH(flow.arena, gains, change.gain);
        }
    }
    return gains;
}

void fd_find_rescalings(fd_rounding_judge *judge) {
    const gain_list gains[] = {rescalings_of(judge, 0), rescalings_of(judge, 1)};
    memset(&judge->rescalings, 0, sizeof judge->rescalings);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < gains[side].count; i++) {
            const double gain = gains[side].items[i];
            bool is_shared = false;
            for (size_t k = 0; k < gains[!side].count && !is_shared; k++) {
                is_shared = fabs(gains[!side].items[k] / gain - 1) < FD_SMALL_EFFECT;
            }
            if (!is_shared) {
                FD_PUSH(judge->comparison->scratch, judge->rescalings, side ? gain : -gain);
            }
        }
    }
}
