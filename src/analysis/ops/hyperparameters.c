/* An optimizer's ops get its settings only after arithmetic in Python, and two implementations of
 * one optimizer have no ops in common. So the settings are recorded, and compared, themselves. */
#include "analysis/ops/walk.h"

enum { NO_SETTING_DIFFERS = 1 };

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

/* Each name once, though several parameter groups may have it. */
static fd_hyperparameter_diffs compare_settings(fd_arena *arena, const fd_node *node) {
    settings sides[2];
    sides[fd_side_of(node)] = settings_of(arena, node->graph);
    sides[1 - fd_side_of(node)] = settings_of(arena, fd_partner_graph(node->graph));
    fd_map positions = {0};
    for (size_t i = 0; i < sides[1].count; i++) {
        fd_map_put(arena, &positions, sides[1].items[i].key, i + 1);
    }
    fd_map told = {0};
    fd_hyperparameter_diffs diffs = {0};
    for (size_t i = 0; i < sides[0].count; i++) {
        const setting *a = &sides[0].items[i];
        const uint64_t position = fd_map_get(&positions, a->key);
        const setting *b = position ? &sides[1].items[position - 1] : a;
        if (a->value != b->value && !isnan(a->value) &&
            !fd_map_put(arena, &told, fd_hash_string(a->name), 1)) {
            FD_PUSH(arena, diffs, (fd_hyperparameter_diff){a->name, {a->value, b->value}});
        }
    }
    return diffs;
}

/* A hash of the names that differ, which is never 0; NO_SETTING_DIFFERS if none does. */
static uint64_t settings_key(const fd_hyperparameter_diffs *diffs) {
    uint64_t key = 0;
    for (size_t i = 0; i < diffs->count; i++) {
        key = fd_mix(key, fd_hash_string(diffs->items[i].name)) | 2;
    }
    return key | NO_SETTING_DIFFERS;
}

static void add_hyperparameters(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    const fd_hyperparameter_diffs diffs =
        compare_settings(&walk->scratch, fd_candidate_node(candidate));
    for (size_t i = 0; i < diffs.count; i++) {
        fd_hyperparameter_diff diff = diffs.items[i];
        diff.name = fd_report_format(walk->report, "%s", diff.name);
        FD_PUSH(&walk->report->arena, details->hyperparameters, diff);
        finding->shows_not_finite |= !isfinite(diff.values[0]) || !isfinite(diff.values[1]);
    }
}

void fd_blame_hyperparameters(fd_walk *walk, fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    if (node->op->site->phase != FD_OPTIMIZER ||
        (candidate->cause != FD_CAUSE_ARGUMENT && candidate->cause != FD_CAUSE_CODE_PATH)) {
        return;
    }
    /* Every parameter asks, so the answer is kept for the step. */
    const uint64_t question = fd_mix(fd_hash_string("settings"), (uintptr_t)node->graph);
    if (!fd_map_get(&walk->memo, question)) {
        const fd_hyperparameter_diffs diffs = compare_settings(&walk->scratch, node);
        fd_map_put(&walk->scratch, &walk->memo, question, settings_key(&diffs));
    }
    const uint64_t key = fd_map_get(&walk->memo, question);
    if (key == NO_SETTING_DIFFERS) {
        return;
    }
    const bool runs_other_ops = candidate->cause == FD_CAUSE_CODE_PATH && !candidate->rests_on_size;
    fd_retype(candidate, runs_other_ops ? FD_OTHER_OPTIMIZER_OPS : FD_OTHER_HYPERPARAMETERS,
              add_hyperparameters);
    /* If its inputs differ too, the settings are the only evidence. Drop the keys that would join
     * it to the origin of those inputs. */
    if (candidate->rests_on_size) {
        candidate->keys.count = candidate->lasting_keys.count = 0;
    }
    candidate->status = FD_INDEPENDENT;
    candidate->confidence = FD_HIGH;
    candidate->rests_on_size = false;
    candidate->is_certain = true;

    fd_add_key(walk, candidate, "settings", key, 0);
}
