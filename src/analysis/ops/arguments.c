/* Two ops were given another scalar, flag, dtype or shape.
 *
 * Arguments are compared slot by slot, and the first that differs is named. An optimizer needs
 * more. Its ops get its settings only after arithmetic in Python (Adam's `addcdiv_` sees -lr / (1 -
 * beta1^t)), and two implementations of one optimizer have no ops in common. So the settings are
 * recorded and compared themselves, and replace the explanation of any argument or code path that
 * differs inside the optimizer. */
#include "analysis/ops/rules.h"
#include "base/occurrence.h"

typedef FD_VECTOR(const fd_argument *) argument_list;

static bool same_argument(const fd_argument *a, const fd_argument *b) {
    if (a->type == FD_TEXT || b->type == FD_TEXT) {
        return a->type == b->type && fd_equal(a->text, b->text);
    }
    return a->type == b->type ? a->integer == b->integer
                              : fd_argument_number(a) == fd_argument_number(b);
}

/* The scalars that bear on this write: of a list op, only those at its index. `dtype`,
 * `output_mask` and the flags that only say how a gradient is stored are left out if the two
 * results have the same type anyway. */
static argument_list arguments_of(fd_arena *arena, const fd_value *write, bool same_type) {
    const fd_op *op = write->node->op;
    const bool by_index = fd_is_list_op(write->node);
    argument_list list = {0};
    for (uint32_t start = 0, end = 0; start < op->argument_count; start = end) {
        const uint32_t slot = op->arguments[start].slot;
        /* A list is as long as the tensors', and counting it for each of them would take long. */
        const uint32_t last = start + write->siblings - 1;
        end =
            by_index && last < op->argument_count && op->arguments[last].slot == slot ? last : end;
        while (end < op->argument_count && op->arguments[end].slot == slot) {
            end++;
        }
        if (slot >= FD_RESULT_SLOT ||
            (same_type && fd_is_one_of(fd_slot_name(arena, op->site, slot),
                                       "dtype output_mask sparse sparse_grad"))) {
            continue;
        }
        const bool takes_one = by_index && end - start == write->siblings;
        const uint32_t first = takes_one ? start + write->position : start;
        for (uint32_t i = first; i < (takes_one ? first + 1 : end); i++) {
            FD_PUSH(arena, list, &op->arguments[i]);
        }
    }
    return list;
}

static const fd_value *tensor_in(const fd_node *node, uint32_t slot) {
    for (uint32_t i = 0; i < node->op->access_count; i += node->values[i].siblings) {
        if (node->values[i].access->slot == slot && node->values[i].access->use == FD_READS) {
            return &node->values[i];
        }
    }
    return NULL;
}

static bool has_nan_or_inf(const fd_op *op, uint32_t slot) {
    for (uint32_t i = 0; i < op->argument_count; i++) {
        const fd_argument *argument = &op->arguments[i];
        if (argument->slot == slot && argument->type == FD_REAL && !isfinite(argument->real)) {
            return true;
        }
    }
    return false;
}

static const char *tensor_text(fd_report *report, const fd_value *tensor) {
    const fd_tensor_summary summary = fd_summarize_tensor(report, tensor);
    return summary.elements ? summary.elements : summary.layout;
}

static void add_argument_details(fd_walk *walk, const fd_candidate *candidate,
                                 fd_finding *finding) {
    fd_report *report = walk->report;
    fd_arena *arena = walk->scratch;
    fd_argument_details *argument = &fd_new_op_details(walk, candidate, finding)->argument;
    const uint32_t slot = candidate->slot;
    const int named_side = candidate->arguments[0] || tensor_in(candidate->nodes[0], slot) ? 0 : 1;
    argument->name = fd_report_format(
        report, "%s", fd_slot_name(arena, candidate->nodes[named_side]->op->site, slot));
    for (int side = 0; side < 2; side++) {
        const fd_node *node = candidate->nodes[side];
        const fd_value *tensor = tensor_in(node, slot);
        /* Of a list op's scalars, show only the one that goes with this tensor. */
        const fd_op element = {.arguments = candidate->arguments[side], .argument_count = 1};
        const fd_op *op = fd_is_list_op(node) && candidate->arguments[side] ? &element : node->op;
        argument->is_tensor[side] = tensor != NULL;
        argument->values[side] = fd_report_format(
            report, "%s", tensor ? tensor_text(report, tensor) : fd_argument_text(arena, op, slot));
        finding->shows_not_finite |= !tensor && has_nan_or_inf(op, slot);
    }
}

bool fd_have_same_scalars(const fd_op *a, const fd_op *b) {
    bool same = a->argument_count == b->argument_count &&
                (!a->argument_count || fd_equal(a->site->parameters, b->site->parameters));
    for (uint32_t i = 0; same && i < a->argument_count; i++) {
        same = a->arguments[i].slot == b->arguments[i].slot &&
               same_argument(&a->arguments[i], &b->arguments[i]);
    }
    return same;
}

/* Sets the candidate's slot and arguments to the first that differ. A side may have none there. */
static bool find_differing_scalar(fd_walk *walk, fd_value *const writes[2],
                                  fd_candidate *candidate) {
    if (!fd_is_list_op(writes[0]->node) && !fd_is_list_op(writes[1]->node) &&
        fd_have_same_scalars(writes[0]->node->op, writes[1]->node->op)) {
        return false;
    }
    const bool same_type =
        writes[0]->access->layout->type_key == writes[1]->access->layout->type_key;
    const argument_list a = arguments_of(walk->scratch, writes[0], same_type);
    const argument_list b = arguments_of(walk->scratch, writes[1], same_type);
    for (size_t i = 0; i < a.count || i < b.count; i++) {
        const fd_argument *x = i < a.count ? a.items[i] : NULL;
        const fd_argument *y = i < b.count ? b.items[i] : NULL;
        if (x && y && x->slot == y->slot && same_argument(x, y)) {
            continue;
        }
        const uint32_t slots[] = {x ? x->slot : UINT32_MAX, y ? y->slot : UINT32_MAX};
        candidate->slot = slots[0] < slots[1] ? slots[0] : slots[1];
        candidate->arguments[0] = slots[0] == candidate->slot ? x : NULL;
        candidate->arguments[1] = slots[1] == candidate->slot ? y : NULL;
        return true;
    }
    return false;
}

/* A tensor against None, such as a bias or a mask. */
static bool find_lone_tensor(fd_value *const writes[2], fd_candidate *candidate) {
    for (int side = 0; side < 2; side++) {
        const fd_node *node = writes[side]->node;
        for (uint32_t i = 0; i < node->op->access_count; i += node->values[i].siblings) {
            const fd_access *access = node->values[i].access;
            if (access->use == FD_READS && !tensor_in(writes[1 - side]->node, access->slot)) {
                candidate->slot = access->slot;
                return true;
            }
        }
    }
    return false;
}

/* A constant that was changed once shows at every line that uses it. */
static void add_value_keys(fd_walk *walk, fd_candidate *candidate) {
    const fd_argument *a = candidate->arguments[0];
    const fd_argument *b = candidate->arguments[1];
    if (!a || !b || a->type == FD_TEXT || b->type == FD_TEXT) {
        return;
    }
    if (a->type == FD_INTEGER && b->type == FD_INTEGER) {
        fd_add_size_key(walk, candidate, a->integer, b->integer);
    }
    const uint64_t parameter = fd_mix(fd_keys_of(candidate->nodes[0])->name, candidate->slot);
    fd_add_key(walk, candidate, "values", fd_mix(parameter, (uint64_t)a->integer),
               (uint64_t)b->integer);
}

bool fd_inputs_agree(const fd_op *a, const fd_op *b) {
    for (uint32_t i = 0; i < a->access_count && i < b->access_count; i++) {
        if (a->accesses[i].use != FD_WRITES && fd_values_differ(&a->accesses[i], &b->accesses[i])) {
            return false;
        }
    }
    return true;
}

fd_candidate *fd_argument_candidate(fd_walk *walk, fd_value *const writes[2],
                                    const fd_query *query) {
    fd_node *const nodes[] = {writes[0]->node, writes[1]->node};
    const fd_layout *a = writes[0]->access->layout;
    const fd_layout *b = writes[1]->access->layout;
    fd_candidate found = {.type = FD_OTHER_ARGUMENT, .add_details = add_argument_details};
    if (!find_differing_scalar(walk, writes, &found) && !find_lone_tensor(writes, &found)) {
        /* Equal arguments and inputs can still give another dtype or shape, as the default dtype
         * does. */
        if (a->type_key == b->type_key || writes[0]->access->slot != writes[1]->access->slot ||
            !fd_inputs_agree(nodes[0]->op, nodes[1]->op)) {
            return NULL;
        }
        fd_retype(&found, FD_OTHER_RESULT_TYPE, fd_add_compared_tensors);
    }
    fd_candidate *candidate = fd_new_candidate(walk, found.type, nodes[0], nodes[1], query);
    candidate->add_details = found.add_details;
    candidate->slot = found.slot;
    for (int side = 0; side < 2; side++) {
        candidate->values[side] = writes[side];
        candidate->arguments[side] = found.arguments[side];
    }
    add_value_keys(walk, candidate);
    fd_add_layout_keys(walk, candidate, a, b);
    /* A draw of another size leaves the generator in another state. */
    if (nodes[0]->op->extras->draw && nodes[1]->op->extras->draw &&
        nodes[0]->op->extras->draw->state_after != nodes[1]->op->extras->draw->state_after) {
        fd_add_generator_key(walk, candidate, nodes[0]);
    }
    return candidate;
}

/* An optimizer's settings. */

/* The low bits of a settings_key. A setting of 0 turns something off, and so may select ops. */
enum { NO_SETTING_DIFFERS = 1, ONE_IS_OFF = 4 };

typedef struct setting {
    uint64_t key;
    const char *name;
    double value;
} setting;

typedef FD_VECTOR(setting) settings;

static settings settings_of(fd_arena *arena, const fd_step_graph *graph) {
    settings found = {0};
    for (size_t i = 0; graph && i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        for (uint32_t k = 0; op->site->role == FD_HYPERPARAMETERS && k < op->argument_count; k++) {
            const char *name = fd_slot_name(arena, op->site, op->arguments[k].slot);
            /* These choose an implementation, or are a scheduler's own notes. */
            if (op->arguments[k].type == FD_REAL &&
                !fd_is_one_of(name,
                              "fused foreach capturable differentiable initial_lr max_lr min_lr")) {
                const uint64_t key = fd_mix(fd_hash_string(op->site->name), fd_hash_string(name));
                FD_PUSH(arena, found, (setting){key, name, op->arguments[k].real});
            }
        }
    }
    return found;
}

/* Clears the keys of the settings that both sides have with equal values. */
static void drop_equal_settings(fd_arena *arena, settings sides[2]) {
    const fd_occurrences lists = fd_occurrences_for(arena, sides[0].count, sides[1].count);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sides[side].count; i++) {
            const setting *each = &sides[side].items[i];
            lists.keys[side][i] =
                fd_mix(each->key, fd_hash_bytes(&each->value, sizeof(double))) | 1;
        }
    }
    fd_pair_by_occurrence(&lists, sides[0].count, sides[1].count, false);
    for (size_t i = 0; i < sides[0].count; i++) {
        if (lists.matches[i] != FD_NO_MATCH) {
            sides[0].items[i].key = sides[1].items[lists.matches[i]].key = 0;
        }
    }
}

/* Each name once, though several parameter groups may have it. Every optimizer numbers its groups
 * from 0, so a key may come several times, and in any order. */
static fd_hyperparameter_diffs compare_settings(fd_arena *arena, const fd_node *node) {
    settings sides[2];
    sides[fd_side_of(node)] = settings_of(arena, node->graph);
    sides[1 - fd_side_of(node)] = settings_of(arena, fd_partner_graph(node->graph));
    drop_equal_settings(arena, sides);
    fd_map positions = {0};
    for (size_t i = sides[1].count; i-- > 0;) {
        fd_map_put(arena, &positions, sides[1].items[i].key | 1, i + 1);
    }
    fd_map listed = {0};
    fd_hyperparameter_diffs diffs = {0};
    for (size_t i = 0; i < sides[0].count; i++) {
        const setting *a = &sides[0].items[i];
        const uint64_t position = a->key ? fd_map_get(&positions, a->key | 1) : 0;
        const setting *b = position ? &sides[1].items[position - 1] : a;
        if (a->value != b->value && !isnan(a->value) &&
            !fd_map_put(arena, &listed, fd_hash_string(a->name), 1)) {
            FD_PUSH(arena, diffs, (fd_hyperparameter_diff){a->name, {a->value, b->value}});
        }
    }
    return diffs;
}

/* A hash of the names that differ, which is never 0; NO_SETTING_DIFFERS if none does. */
static uint64_t settings_key(const fd_hyperparameter_diffs *diffs) {
    uint64_t key = 0;
    bool is_off = false;
    for (size_t i = 0; i < diffs->count; i++) {
        key = fd_mix(key, fd_hash_string(diffs->items[i].name)) | 2;
        is_off |= diffs->items[i].values[0] == 0 || diffs->items[i].values[1] == 0;
    }
    return (key & ~(uint64_t)ONE_IS_OFF) | (is_off ? ONE_IS_OFF : 0) | NO_SETTING_DIFFERS;
}

static void add_hyperparameters(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    const fd_hyperparameter_diffs diffs =
        compare_settings(walk->scratch, fd_candidate_node(candidate));
    for (size_t i = 0; i < diffs.count; i++) {
        fd_hyperparameter_diff diff = diffs.items[i];
        diff.name = fd_report_format(walk->report, "%s", diff.name);
        FD_PUSH(&walk->report->arena, details->hyperparameters, diff);
        finding->shows_not_finite |= !isfinite(diff.values[0]) || !isfinite(diff.values[1]);
    }
}

void fd_retype_for_hyperparameters(fd_walk *walk, fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    if (node->op->site->phase != FD_OPTIMIZER ||
        (candidate->cause != FD_CAUSE_ARGUMENT && candidate->cause != FD_CAUSE_CODE_PATH)) {
        return;
    }
    /* There is a candidate for every parameter, so compare the settings once in a step. */
    const uint64_t memo_key = fd_mix(fd_hash_string("settings"), (uintptr_t)node->graph);
    if (!fd_map_get(&walk->memo, memo_key)) {
        const fd_hyperparameter_diffs diffs = compare_settings(walk->scratch, node);
        fd_map_put(walk->scratch, &walk->memo, memo_key, settings_key(&diffs));
    }
    const uint64_t key = fd_map_get(&walk->memo, memo_key);
    if (key == NO_SETTING_DIFFERS) {
        return;
    }
    const bool runs_other_ops =
        candidate->cause == FD_CAUSE_CODE_PATH && !candidate->rests_on_size && (key & ONE_IS_OFF);
    fd_retype(candidate, runs_other_ops ? FD_OTHER_OPTIMIZER_OPS : FD_OTHER_HYPERPARAMETERS,
              add_hyperparameters);
    /* If its inputs differ too, the settings are the only evidence. Drop the keys that would join
     * it to the origin of those inputs. */
    if (candidate->rests_on_size) {
        candidate->keys.count = candidate->derived_keys.count = 0;
    }
    candidate->status = FD_INDEPENDENT;
    candidate->confidence = FD_HIGH;
    candidate->rests_on_size = false;
    candidate->is_certain = true;
    candidate->settings_key = key | ONE_IS_OFF;
    fd_add_key(walk, candidate, "settings", candidate->settings_key, 0);
}

static bool has_schedule(fd_arena *arena, const fd_step_graph *graph) {
    for (size_t i = 0; i < graph->step.op_count; i++) {
        const fd_op *op = &graph->step.ops[i];
        for (uint32_t k = 0; op->site->role == FD_HYPERPARAMETERS && k < op->argument_count; k++) {
            if (fd_equal(fd_slot_name(arena, op->site, op->arguments[k].slot), "initial_lr")) {
                return true;
            }
        }
    }
    return false;
}

static bool same_settings(fd_arena *arena, const fd_step_graph *a, const fd_step_graph *b) {
    const settings x = settings_of(arena, a);
    const settings y = settings_of(arena, b);
    bool same = x.count && x.count == y.count;
    for (size_t i = 0; same && i < x.count; i++) {
        same = x.items[i].value == y.items[i].value;
    }
    return same;
}

bool fd_is_sudden_rate_change(fd_walk *walk, const fd_candidate *candidate) {
    fd_arena *arena = walk->scratch;
    const fd_node *node = fd_candidate_node(candidate);
    const fd_hyperparameter_diffs diffs = compare_settings(arena, node);
    if (diffs.count != 1 || !fd_equal(diffs.items[0].name, "lr")) {
        return false;
    }
    const fd_step_graph *const graphs[] = {node->graph, fd_partner_graph(node->graph)};
    const fd_step_graph *const before[] = {fd_load_step(graphs[0]->trace, graphs[0]->number - 1),
                                           fd_load_step(graphs[1]->trace, graphs[1]->number - 1)};
    return !has_schedule(arena, graphs[0]) && !has_schedule(arena, graphs[1]) &&
           same_settings(arena, before[0], before[1]) &&
           (same_settings(arena, before[0], graphs[0]) ||
            same_settings(arena, before[1], graphs[1]));
}
