/* Finds the ops that produced a boundary's value, and what is unusual among them.
 *
 * It goes back from the mark through one step of one rank, with a set of wanted storages. An op
 * that writes one is a producer, and its inputs become wanted. A mark that agrees settles its
 * storage, so the search goes no further there. Following whole storages is coarser than the walk's
 * dataflow, and enough here, where the ops only explain a difference that the boundaries have
 * placed. */
#include "analysis/boundaries/producers.h"

#include "align/align.h"
#include "base/occurrence.h"
#include "graph/dataflow.h"
#include "trace/describe.h"
#include "trace/extent.h"

/* The states of a storage: its writers are looked for, or it is known to agree from here back. */
enum { WANTED = 1, SETTLED = 2 };

/* Bounds the search for a reduction, which is made for every boundary that differs. */
enum { MOST_OPS_AHEAD = 4096 };
/* Bounds the searches that try each of one run's latest ops against each of the other's. */
enum { MOST_OPS_TRIED = 512 };

static bool uses_wanted(const fd_op *op, fd_use use, const fd_map *storages) {
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == use && fd_map_get(storages, op->accesses[i].storage) == WANTED) {
            return true;
        }
    }
    return false;
}

static void set_storages(fd_arena *arena, const fd_op *op, fd_use use, fd_map *storages,
                         uint64_t state) {
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].use == use && op->accesses[i].storage) {
            fd_map_put(arena, storages, op->accesses[i].storage, state);
        }
    }
}

static bool is_made_in_setup(const fd_node *mark) {
    const fd_value *write = mark->op->access_count ? mark->values->previous_write : NULL;
    return write && write->node->op->site->phase == FD_SETUP;
}

fd_producers fd_find_producers(fd_arena *arena, const fd_node *mark, const fd_map *agreeing,
                               fd_reach reach) {
    fd_producers producers = {.mark = mark};
    const fd_role role = mark->op->site->role;
    const bool is_start = role == FD_INITIAL_PARAMETER || role == FD_MODEL_INPUT ||
                          (role == FD_BUFFER && is_made_in_setup(mark));
    const bool reaches_setup = is_start || reach == FD_INTO_SETUP;
    fd_map storages = {0};
    /* The weights are judged by themselves. */
    fd_map weights = {0};
    const fd_values *parameters = &mark->graph->marked[FD_PARAMETER];
    for (size_t i = 0; !is_start && i < parameters->count; i++) {
        fd_map_put(arena, &weights, parameters->items[i]->access->storage, WANTED);
    }
    set_storages(arena, mark->op, FD_READS, &storages, WANTED);
    for (size_t i = fd_index_of(mark); i-- > 0;) {
        const fd_node *node = &mark->graph->nodes[i];
        const fd_op *op = node->op;
        if (op->site->phase == FD_SETUP && !reaches_setup) {
            break;
        }
        if (op->site->phase == FD_SETUP && uses_wanted(op, FD_WRITES, &weights)) {
            continue;
        }
        const fd_use shown = op->site->kind == FD_MARK ? FD_READS
                             : op->extras->collective  ? FD_WILL_RECEIVE
                                                       : FD_WRITES;
        /* Gradients may lie side by side in one buffer, and none is made from another. */
        const bool is_neighbour = role == FD_GRADIENT && op->site->role == FD_GRADIENT;
        if (!is_neighbour && fd_map_get(agreeing, (uintptr_t)node) &&
            uses_wanted(op, shown, &storages)) {
            set_storages(arena, op, shown, &storages, SETTLED);
            producers.last_agreeing =
                producers.last_agreeing || shown == FD_WRITES ? producers.last_agreeing : node;
        } else if (op->site->kind == FD_REGION || uses_wanted(op, FD_WRITES, &storages) ||
                   uses_wanted(op, FD_WILL_RECEIVE, &storages)) {
            set_storages(arena, op, FD_READS, &storages, WANTED);
            if (op->site->kind != FD_ALLOCATE && op->site->kind != FD_WAIT) {
                FD_PUSH(arena, producers.ops, node);
            }
        }
    }
    return producers;
}

const fd_node *fd_latest_op(const fd_producers *producers, bool (*fits)(const fd_node *node)) {
    for (size_t i = 0; i < producers->ops.count; i++) {
        if (fits(producers->ops.items[i])) {
            return producers->ops.items[i];
        }
    }
    return NULL;
}

bool fd_passes_through(const fd_producers *producers, const fd_piece *piece) {
    for (size_t i = 0; piece->mark->graph == producers->mark->graph && i < producers->ops.count;
         i++) {
        const fd_op *op = producers->ops.items[i]->op;
        for (uint32_t k = 0; k < op->access_count; k++) {
            if (op->accesses[k].use == FD_WRITES &&
                op->accesses[k].storage == piece->access->storage) {
                return true;
            }
        }
    }
    return false;
}

bool fd_is_reduction(const fd_node *node) {
    return fd_kind_of(node) == FD_LAUNCH && fd_node_is(node, FD_OP_REDUCTION);
}

/* What one layout needs and another does not: moving data, and the parts of a split product. */
static bool is_layout_op(const fd_node *node) {
    return fd_kind_of(node) != FD_COMPUTE || node->op->site->traits & FD_COPIES ||
           !fd_node_is(node, FD_OP_ATEN) || fd_node_is(node, FD_OP_LAYOUT_ONLY);
}

bool fd_is_reduced_later(fd_arena *arena, const fd_node *mark) {
    fd_map storages = {0};
    set_storages(arena, mark->op, FD_READS, &storages, WANTED);
    const size_t start = fd_index_of(mark) + 1;
    for (size_t i = start; i < mark->graph->step.op_count && i < start + MOST_OPS_AHEAD; i++) {
        const fd_node *node = &mark->graph->nodes[i];
        if (uses_wanted(node->op, FD_READS, &storages) && is_layout_op(node)) {
            if (fd_is_reduction(node)) {
                return true;
            }
            set_storages(arena, node->op, FD_WRITES, &storages, WANTED);
        }
    }
    return false;
}

static bool is_in_forward_call(const fd_node *node) {
    return node->op->site->phase == FD_FORWARD && node->op->module_call;
}

static double number_of(const fd_argument *argument) {
    return argument->type == FD_REAL ? argument->real : (double)argument->integer;
}

bool fd_may_be_share(const fd_node *node, const fd_argument *a, const fd_argument *b) {
    if (a->type == FD_TEXT || b->type == FD_TEXT) {
        return false;
    }
    const double x = fabs(number_of(a));
    const double y = fabs(number_of(b));
    const double ratio = fmax(x, y) / fmin(x, y);
    return !is_in_forward_call(node) && fabs(ratio - round(ratio)) < FD_WHOLE_RATIO_SLACK &&
           fd_node_is(node, FD_OP_SCALE);
}

/* Whether two arguments differ in a way that no layout calls for. Most integers are sizes or
 * dimensions, and most strings are names, so of those only the listed slots count. */
bool fd_scalars_conflict(fd_arena *arena, const fd_node *node, const fd_argument *a,
                         const fd_argument *b) {
    if (a->slot != b->slot || a->slot >= FD_RESULT_SLOT || a->type == FD_TEXT ||
        b->type == FD_TEXT) {
        return a->slot == b->slot && a->type == b->type && a->type == FD_TEXT &&
               !fd_equal(a->text, b->text) &&
               fd_is_one_of(fd_slot_name(arena, node->op->site, a->slot), "approximate mode");
    }
    if (number_of(a) == number_of(b) || isnan(number_of(a)) || isnan(number_of(b))) {
        return false;
    }
    const char *slot = fd_slot_name(arena, node->op->site, a->slot);
    if (a->type == FD_INTEGER && b->type == FD_INTEGER) {
        return fd_is_one_of(slot, "alpha exponent min max diagonal ignore_index reduction") ||
               (is_in_forward_call(node) && fd_is_one_of(slot, "other dilation padding"));
    }
    return !fd_is_one_of(slot, "output_mask pin_memory");
}

static uint64_t kind_key(const fd_node *node) {
    const fd_site *site = node->op->site;
    return fd_mix(fd_mix(fd_hash_string(site->name), fd_hash_string(site->overload)),
                  fd_mix(fd_hash_string(site->module), fd_hash_string(site->node)));
}

bool fd_has_comparable_scalars(const fd_node *node) {
    return fd_kind_of(node) == FD_COMPUTE && !fd_is_list_op(node) &&
           !(node->op->site->traits & FD_COPIES);
}

/* A module may have many ops of one name. Layouts change their sizes, and ports their lines. */
static bool can_be_partners(const fd_node *a, const fd_node *b) {
    const fd_access *results[] = {fd_float_result(a), fd_float_result(b)};
    return fd_keys_of(a)->line == fd_keys_of(b)->line || !results[0] || !results[1] ||
           results[0]->layout->elements == results[1]->layout->elements;
}

/* A gradient has a module's backward ops once for each microbatch. So those of one line that have
 * the same numbers count once: this gives 0 for all but the first that it is asked about. */
static uint64_t key_of_all_microbatches(fd_arena *arena, fd_map *seen, const fd_node *node) {
    if (node->op->site->phase != FD_BACKWARD || !*node->op->site->module) {
        return 0;
    }
    const uint64_t key = fd_mix(kind_key(node), fd_keys_of(node)->line);
    uint64_t call = key;
    for (uint32_t i = 0; i < node->op->argument_count; i++) {
        const fd_argument *argument = &node->op->arguments[i];
        const double number = argument->type == FD_TEXT ? 0 : number_of(argument);
        uint64_t bits = 0;
        memcpy(&bits, &number, sizeof bits);
        call = fd_mix(call, bits);
    }
    return fd_count_occurrence(arena, seen, call) ? 0 : key;
}

static fd_scalar_pair find_other_scalar(fd_arena *arena, const fd_producers sides[2],
                                        bool merges_microbatches) {
    const fd_occurrences ops = fd_occurrences_for(arena, sides[0].ops.count, sides[1].ops.count);
    for (int side = 0; side < 2; side++) {
        fd_map seen = {0};
        for (size_t i = 0; i < sides[side].ops.count; i++) {
            const fd_node *node = sides[side].ops.items[i];
            ops.keys[side][i] =
                merges_microbatches ? key_of_all_microbatches(arena, &seen, node) : kind_key(node);
        }
    }
    fd_pair_by_occurrence(&ops, sides[0].ops.count, sides[1].ops.count, true);
    for (size_t i = sides[0].ops.count; i-- > 0;) {
        const fd_node *a = sides[0].ops.items[i];
        if (ops.matches[i] == FD_NO_MATCH || !fd_has_comparable_scalars(a)) {
            continue;
        }
        const fd_node *b = sides[1].ops.items[ops.matches[i]];
        for (uint32_t k = 0; k < a->op->argument_count && k < b->op->argument_count; k++) {
            if (fd_scalars_conflict(arena, a, &a->op->arguments[k], &b->op->arguments[k]) &&
                !fd_may_be_share(a, &a->op->arguments[k], &b->op->arguments[k]) &&
                can_be_partners(a, b)) {
                return (fd_scalar_pair){{a, b},
                                        {a->op->arguments[k].slot, a->op->arguments[k].slot}};
            }
        }
    }
    return (fd_scalar_pair){0};
}

fd_scalar_pair fd_find_other_scalar(fd_arena *arena, const fd_producers sides[2]) {
    const fd_scalar_pair pair = find_other_scalar(arena, sides, false);
    return pair.nodes[0] ? pair : find_other_scalar(arena, sides, true);
}

static bool has_constant_near(const fd_producers *among, const char *module, double value,
                              double within, fd_scalar_pair *found, int side) {
    for (size_t i = 0; i < among->ops.count && i < MOST_OPS_AHEAD; i++) {
        const fd_node *node = among->ops.items[i];
        for (uint32_t k = 0;
             k < node->op->argument_count && fd_equal(node->op->site->module, module); k++) {
            const fd_argument *argument = &node->op->arguments[k];
            if (argument->type == FD_REAL && fabs(argument->real / value - 1) <= within) {
                found->nodes[side] = node;
                found->slots[side] = argument->slot;
                return true;
            }
        }
    }
    return false;
}

fd_scalar_pair fd_find_near_constant(const fd_producers sides[2]) {
    for (size_t i = 0; i < sides[0].ops.count && i < MOST_OPS_TRIED; i++) {
        const fd_node *node = sides[0].ops.items[i];
        const char *module = node->op->site->module;
        for (uint32_t k = 0; *module && k < node->op->argument_count; k++) {
            const fd_argument *own = &node->op->arguments[k];
            fd_scalar_pair pair = {{node, NULL}, {own->slot, 0}};
            if (own->type != FD_REAL || own->real == 1 ||
                has_constant_near(&sides[1], module, own->real, FD_ERROR_FLOOR, &pair, 1) ||
                !has_constant_near(&sides[1], module, own->real, FD_SMALL_EFFECT, &pair, 1)) {
                continue;
            }
            const fd_op *other = pair.nodes[1]->op;
            for (uint32_t n = 0; n < other->argument_count; n++) {
                if (other->arguments[n].slot == pair.slots[1] && other->arguments[n].real != 1 &&
                    !has_constant_near(&sides[0], module, other->arguments[n].real, FD_ERROR_FLOOR,
                                       &(fd_scalar_pair){0}, 0)) {
                    return pair;
                }
            }
        }
    }
    return (fd_scalar_pair){0};
}

const fd_access *fd_float_result(const fd_node *node) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *access = &node->op->accesses[i];
        if (access->use == FD_WRITES && fd_dtype_is_float(access->layout->dtype)) {
            return access;
        }
    }
    return NULL;
}

bool fd_add_matching_ops(fd_arena *arena, const fd_producers sides[2], double threshold,
                         fd_map *agreeing) {
    bool has_any = false;
    for (size_t i = 0; i < sides[0].ops.count && i < MOST_OPS_TRIED; i++) {
        const fd_access *a = fd_float_result(sides[0].ops.items[i]);
        for (size_t k = 0;
             a && a->evidence == FD_STATISTICS && k < sides[1].ops.count && k < MOST_OPS_TRIED;
             k++) {
            const fd_access *b = fd_float_result(sides[1].ops.items[k]);
            if (b && fd_relative_error(a, b) <= threshold) {
                fd_map_put(arena, agreeing, (uintptr_t)sides[0].ops.items[i], SIZE_MAX);
                fd_map_put(arena, agreeing, (uintptr_t)sides[1].ops.items[k], SIZE_MAX);
                has_any = true;
            }
        }
    }
    return has_any;
}

/* An op and its in-place form are one kind, and so are all matrix products. */
static uint64_t op_family_key(const fd_node *node) {
    const char *name = fd_name_of(node);
    if (fd_op_is(name, FD_OP_MATRIX_PRODUCT)) {
        return 1;
    }
    return fd_hash_bytes(name, strlen(name) - fd_ends_with(name, "_"));
}

static bool is_receive(const fd_node *node) {
    return node->op->extras->collective && node->op->extras->collective->pattern == FD_RECEIVE;
}

/* The producers are those of one rank, and an earlier pipeline stage may have run any of its ops.
 */
static void add_ops_of_other_ranks(fd_arena *arena, const fd_node *mark, fd_map *known) {
    const fd_rank_traces *traces = &fd_trace_of(mark)->run_view->traces;
    for (size_t i = 0; i < traces->count; i++) {
        const fd_step_graph *graph = fd_load_step(traces->items[i], mark->graph->number);
        for (size_t k = 0; graph && graph != mark->graph && k < graph->step.op_count; k++) {
            fd_map_put(arena, known, op_family_key(&graph->nodes[k]), 1);
        }
    }
}

const fd_node *fd_find_lone_op(fd_arena *arena, const fd_producers *own,
                               const fd_producers *other) {
    fd_map known = {0};
    if (fd_latest_op(other, is_receive)) {
        add_ops_of_other_ranks(arena, other->mark, &known);
    }
    /* Nor is an op lone if the other run has it in that module, behind a boundary that agrees. */
    const fd_step_graph *graph = other->mark->graph;
    for (size_t i = 0; i < graph->step.op_count; i++) {
        if (*graph->nodes[i].op->site->module) {
            fd_map_put(arena, &known, kind_key(&graph->nodes[i]), 1);
        }
    }
    for (size_t i = 0; i < other->ops.count; i++) {
        /* A compiled region may hold any op. */
        if (fd_kind_of(other->ops.items[i]) == FD_REGION) {
            return NULL;
        }
        fd_map_put(arena, &known, op_family_key(other->ops.items[i]), 1);
    }
    for (size_t i = own->ops.count; i-- > 0;) {
        const fd_node *node = own->ops.items[i];
        if (!is_layout_op(node) && !fd_map_get(&known, op_family_key(node)) &&
            !fd_map_get(&known, kind_key(node))) {
            return node;
        }
    }
    return NULL;
}

/* An op that reads a transposed view has a sketch that cannot be compared with its input's. If it
 * scales the norm and the largest element alike, this gives by how much; else NaN. */
static double gain_by_magnitudes(const fd_access *input, const fd_access *result) {
    fd_fingerprint sides[2];
    if (!fd_access_fingerprint(input, &sides[0]) || !fd_access_fingerprint(result, &sides[1])) {
        return NAN;
    }
    const double gain = (double)sides[1].norm / sides[0].norm;
    const double mismatch = fabs((double)sides[1].max_abs / sides[0].max_abs / gain - 1);
    return mismatch <= fmax(FD_SAME_NORM, fd_dtype_epsilon(input->layout->dtype)) ? fabs(gain - 1)
                                                                                  : NAN;
}

fd_op_change fd_change_by(fd_flow *flow, const fd_node *node) {
    fd_op_change least = {NAN, NAN};
    const fd_value *end = node->values + node->op->access_count;
    const fd_value *result = node->values;
    while (result < end && result->access->use != FD_WRITES) {
        result++;
    }
    const bool computes = fd_kind_of(node) == FD_COMPUTE && result < end && !fd_is_list_op(node) &&
                          fd_dtype_is_float(result->access->layout->dtype);
    for (fd_value *read = node->values; computes && read < result; read++) {
        const fd_value *write = read->access->use == FD_READS ? fd_only_source(flow, read) : NULL;
        const fd_access *input = write ? write->access : NULL;
        const bool is_alike = input && input->layout->dtype == result->access->layout->dtype &&
                              input->layout->elements == result->access->layout->elements;
        const double error = !is_alike ? NAN
                             : fd_same_arrangement(input->layout, read->access->layout)
                                 ? fd_relative_error(input, result->access)
                                 : fmin(fd_relative_error(input, result->access),
                                        gain_by_magnitudes(input, result->access));
        if (error < FD_SMALL_EFFECT && !(error >= least.error)) {
            least = (fd_op_change){error, log(fd_norm(result->access) / fd_norm(input))};
        }
    }
    return least;
}

bool fd_is_rescaling(const fd_node *node, fd_op_change change) {
    size_t tensors = 0;
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        tensors +=
            node->op->accesses[i].use == FD_READS && node->op->accesses[i].layout->elements > 1;
    }
    return tensors == 1 && FD_CHANGE_MATCH * fabs(change.gain) > change.error;
}

/* The other run's op of the same kind and line, or NULL. */
static const fd_node *same_op_among(const fd_producers *others, const fd_node *node) {
    for (size_t i = 0; i < others->ops.count; i++) {
        const fd_node *other = others->ops.items[i];
        if (fd_keys_of(other)->near == fd_keys_of(node)->near) {
            return other;
        }
    }
    return NULL;
}

/* The number, or 0 for NaN. */
static double or_zero(double number) { return isnan(number) ? 0 : number; }

fd_small_change fd_find_small_change(fd_arena *arena, const fd_producers sides[2], double error,
                                     double gain) {
    fd_flow flow = {.arena = arena};
    fd_small_change best = {0};
    double least_misfit = log(FD_CHANGE_MATCH);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sides[side].ops.count && i < MOST_OPS_AHEAD; i++) {
            const fd_node *node = sides[side].ops.items[i];
            const fd_op_change own = fd_change_by(&flow, node);
            if (!(own.error > 0)) {
                continue;
            }
            const fd_node *twin = same_op_among(&sides[!side], node);
            const fd_op_change other = twin ? fd_change_by(&flow, twin) : (fd_op_change){0, 0};
            /* It is a gain if that accounts for much of the change, whose sketch is less exact. */
            const bool is_gain = FD_CHANGE_MATCH * fabs(own.gain) > own.error && !isnan(gain);
            const double net = is_gain ? (own.gain - or_zero(other.gain)) * (side ? 1 : -1) / gain
                                       : (own.error - or_zero(other.error)) / error;
            const double misfit = fabs(log(net));
            const bool is_one_sided = FD_CHANGE_MATCH * or_zero(other.error) < own.error &&
                                      (!twin || !isnan(other.error));
            /* Any residual sum changes its input somewhat, so that counts only if the change is
             * small. */
            const bool may_scale = sides[side].mark->op->site->role != FD_GRADIENT ||
                                   fd_node_is(node, FD_OP_SCALE) || !fd_node_is(node, FD_OP_ATEN);
            const bool is_rescaling = is_gain && may_scale && fd_is_rescaling(node, own);
            const bool is_telling =
                is_rescaling || (own.error < FD_LARGEST_STRAY_FACTOR && !best.is_rescaling &&
                                 sides[side].mark->op->site->role != FD_GRADIENT);
            if (misfit <
                    (is_rescaling && !best.is_rescaling ? log(FD_CHANGE_MATCH) : least_misfit) &&
                is_one_sided && is_telling) {
                least_misfit = misfit;
                best = (fd_small_change){node, is_gain ? exp(own.gain) : own.error, is_gain,
                                         is_rescaling};
            }
        }
    }
    return best;
}

static bool is_matrix_product(const fd_node *node) {
    return fd_node_is(node, FD_OP_MATRIX_PRODUCT);
}

/* The product's right factor, if it is square; else NULL. */
static fd_value *square_factor(const fd_node *product) {
    fd_value *factor = NULL;
    for (uint32_t i = 0; product && i < product->op->access_count; i++) {
        factor = product->op->accesses[i].use == FD_READS ? &product->values[i] : factor;
    }
    const fd_layout *layout = factor ? factor->access->layout : NULL;
    return layout && layout->ndim == 2 && layout->shape[0] == layout->shape[1] ? factor : NULL;
}

/* An access with statistics of the matrix as it lies in memory, or NULL. No op has written weights
 * that are mapped from a file, and only a mark has those. */
static const fd_access *stored_form(fd_flow *flow, fd_value *read) {
    const fd_values writes = fd_sources_of(flow, read).writes;
    const fd_values *marked = read->node->graph->marked;
    const fd_values *const lists[] = {&writes, &marked[FD_INITIAL_PARAMETER],
                                      &marked[FD_FINAL_STATE]};
    for (size_t i = 0; i < FD_COUNT(lists); i++) {
        for (size_t k = 0; k < lists[i]->count; k++) {
            const fd_access *access = lists[i]->items[k]->access;
            if (access->storage == read->access->storage &&
                access->offset == read->access->offset &&
                access->layout->type_key == read->access->layout->type_key && fd_norm(access) > 0) {
                return access;
            }
        }
    }
    return NULL;
}

bool fd_find_reordered_matrix(fd_arena *arena, const fd_producers sides[2],
                              const fd_node *products[2]) {
    fd_flow flow = {.arena = arena};
    const fd_access *stored[2];
    fd_fingerprint fingerprints[2];
    bool is_read_transposed[2];
    for (int side = 0; side < 2; side++) {
        products[side] = fd_latest_op(&sides[side], is_matrix_product);
        fd_value *factor = square_factor(products[side]);
        stored[side] = factor ? stored_form(&flow, factor) : NULL;
        if (!stored[side] || !fd_access_fingerprint(stored[side], &fingerprints[side])) {
            return false;
        }
        is_read_transposed[side] =
            stored[side]->layout->strides[0] != factor->access->layout->strides[0];
    }
    const bool is_stored_alike = fd_relative_error(stored[0], stored[1]) < FD_SAME_ORDER_ERROR;
    return fabsf(fingerprints[1].norm / fingerprints[0].norm - 1) <= FD_SAME_NORM &&
           fingerprints[1].max_abs == fingerprints[0].max_abs &&
           is_stored_alike == (is_read_transposed[0] != is_read_transposed[1]);
}
