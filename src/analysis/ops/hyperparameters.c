/* An optimizer's ops get its settings only after arithmetic in Python, and two implementations of
 * one optimizer have no ops in common. So the settings are recorded, and compared, themselves. */
#include "analysis/ops/walk.h"

typedef struct differences {
    const char *text; /* "lr 0.1 against 0.01" */
    uint64_t key;     /* of their names; 0 if none differs */
} differences;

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

static differences compare_settings(fd_arena *arena, const fd_node *node) {
    settings sides[2];
    sides[fd_side_of(node)] = settings_of(arena, node->graph);
    sides[1 - fd_side_of(node)] = settings_of(arena, fd_partner_graph(node->graph));
    fd_map positions = {0};
    for (size_t i = 0; i < sides[1].count; i++) {
        fd_map_put(arena, &positions, sides[1].items[i].key, i + 1);
    }
    fd_map told = {0};
    fd_text text = {.arena = arena};
    uint64_t key = 0;
    for (size_t i = 0; i < sides[0].count; i++) {
        const setting *a = &sides[0].items[i];
        const uint64_t position = fd_map_get(&positions, a->key);
        const setting *b = position ? &sides[1].items[position - 1] : a;
        if (a->value != b->value && !isnan(a->value) &&
            !fd_map_put(arena, &told, fd_hash_string(a->name), 1)) {
            fd_append(&text, "%s%s %s against %s", key ? ", " : "", a->name,
                      fd_number_text(arena, a->value, false),
                      fd_number_text(arena, b->value, false));
            key = fd_mix(key, fd_hash_string(a->name)) | 2;
        }
    }
    return (differences){fd_text_string(&text), key};
}

static void describe(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_node *node = fd_candidate_node(candidate);
    const char *text = compare_settings(&walk->scratch, node).text;
    finding->text.summary =
        candidate->cause == FD_CAUSE_ARGUMENT
            ? fd_report_format(walk->report, "The optimizer steps with %s.", text)
            : fd_report_format(walk->report, "The optimizer steps with %s, and so runs other ops.",
                               text);
    finding->text.next =
        "Compare how the optimizer and its scheduler are built, stepped and restored.";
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
        fd_map_put(&walk->scratch, &walk->memo, question,
                   compare_settings(&walk->scratch, node).key | 1);
    }
    const uint64_t key = fd_map_get(&walk->memo, question);
    if (key == 1) {
        return;
    }
    /* With unequal inputs the settings are all the evidence, and no part of an earlier code path.
     */
    if (candidate->rests_on_size) {
        candidate->cause = FD_CAUSE_ARGUMENT;
        candidate->keys.count = candidate->lasting_keys.count = 0;
    }
    candidate->status = FD_INDEPENDENT;
    candidate->confidence = FD_HIGH;
    candidate->rests_on_size = false;
    candidate->is_certain = true;
    candidate->type = FD_QUOTED;
    candidate->describe = describe;
    fd_add_key(walk, candidate, "settings", key, 0);
}
