#include "analysis/ops/walk.h"

#include "base/assert.h"

double fd_error_between(fd_walk *walk, fd_value *a, fd_value *b) {
    if (walk->measured.sides[0] != a || walk->measured.sides[1] != b) {
        walk->measured = (fd_pair){{a, b}};
        walk->measured_error = fd_relative_error(a->access, b->access);
    }
    return walk->measured_error;
}

void fd_follow(fd_walk *walk, fd_value *a, fd_value *b, fd_value *downstream) {
    if (fd_was_seen(a) && fd_was_seen(b)) {
        return;
    }
    fd_set_seen(a);
    fd_set_seen(b);
    /* The first way here is the shortest, and a second could close a loop. */
    if (!a->downstream && a != downstream) {
        a->downstream = downstream;
    }
    a->error = fd_error_between(walk, a, b);
    FD_PUSH(&walk->scratch, walk->queue, (fd_pair){{a, b}});
}

void fd_walk_from(fd_walk *walk, const fd_pair *state) {
    fd_value *mark = state->sides[0];
    mark->error = fd_relative_error(mark->access, state->sides[1]->access);
    walk->flow.arena = &walk->scratch;
    fd_remember_state(walk, state);
    const fd_query why = {mark, mark->error, true};
    const fd_answer answer = fd_explain_reads(walk, mark, state->sides[1], &why);
    if (answer.unwritten) {
        fd_add_candidate(walk, answer.unwritten);
    }
    fd_walk_on(walk);
}

void fd_walk_on(fd_walk *walk) {
    for (size_t next = 0; next < walk->queue.count; next++) {
        const fd_pair writes = walk->queue.items[next];
        fd_explain_writes(walk, writes.sides[0], writes.sides[1]);
    }
    walk->queue.count = 0;
}

void fd_walk_end_turn(fd_walk *walk) {
    const fd_walk ended = *walk;
    fd_walk_end_step(walk);
    walk->postponed = ended.postponed;
    walk->splits_batches_otherwise = ended.splits_batches_otherwise;
}

void fd_walk_end_step(fd_walk *walk) {
    fd_arena_free(&walk->scratch);
    *walk = (fd_walk){.arena = walk->arena,
                      .report = walk->report,
                      .amplification = walk->amplification,
                      .past_state = {walk->past_state[0], walk->past_state[1]},
                      .reordered = walk->reordered,
                      .stamp = walk->stamp};
}

fd_candidate *fd_make_candidate(fd_walk *walk, fd_finding_type type, fd_node *a, fd_node *b,
                                const fd_query *why) {
    FD_ASSERT(a || b);
    fd_candidate *candidate = FD_NEW(&walk->scratch, fd_candidate, 1);
    *candidate = (fd_candidate){.type = type,
                                .cause = fd_cause_of(type),
                                .nodes = {a, b},
                                .downstream = why->downstream,
                                .error = why->effect};
    candidate->step = fd_candidate_node(candidate)->graph->number;
    if (a && b && b->graph->number > candidate->step) {
        candidate->step = b->graph->number;
    }
    return candidate;
}

void fd_retype(fd_candidate *candidate, fd_finding_type type, fd_details_copier *add_details) {
    candidate->type = type;
    candidate->cause = fd_cause_of(type);
    candidate->add_details = add_details;
}

fd_candidates fd_take_candidates(fd_walk *walk) {
    const fd_candidates taken = walk->candidates;
    walk->candidates = (fd_candidates){0};
    return taken;
}

void fd_restore_candidates(fd_walk *walk, const fd_candidates *candidates) {
    for (size_t i = 0; i < candidates->count; i++) {
        FD_PUSH(&walk->scratch, walk->candidates, candidates->items[i]);
    }
}

void fd_add_key(fd_walk *walk, fd_candidate *candidate, const char *kind, uint64_t first,
                uint64_t second) {
    FD_PUSH(&walk->scratch, candidate->keys, fd_mix(fd_mix(fd_hash_string(kind), first), second));
}

static void make_last_key_lasting(fd_walk *walk, fd_candidate *candidate) {
    FD_PUSH(&walk->scratch, candidate->lasting_keys,
            candidate->keys.items[candidate->keys.count - 1]);
}

void fd_add_generator_key(fd_walk *walk, fd_candidate *candidate, const fd_node *draw) {
    const uint64_t generator = draw->op->draw->generator;
    /* Only the default generator has the same number in both runs. */
    fd_add_key(walk, candidate, "generator", generator, generator ? (uint64_t)fd_side_of(draw) : 0);
    make_last_key_lasting(walk, candidate);
}

void fd_add_dtype_key(fd_walk *walk, fd_candidate *candidate, fd_dtype a, fd_dtype b) {
    if (a != b) {
        fd_add_key(walk, candidate, "dtype", a < b ? a : b, a < b ? b : a);
    }
}

void fd_add_size_key(fd_walk *walk, fd_candidate *candidate, int64_t a, int64_t b) {

    if (a != b && (a > FD_LARGEST_COMMON_INTEGER || b > FD_LARGEST_COMMON_INTEGER)) {
        fd_add_key(walk, candidate, "size", (uint64_t)a, (uint64_t)b);
    }
}

void fd_add_layout_keys(fd_walk *walk, fd_candidate *candidate, const fd_layout *a,
                        const fd_layout *b) {
    fd_add_dtype_key(walk, candidate, a->dtype, b->dtype);
    for (int dim = 0; a->ndim == b->ndim && dim < a->ndim; dim++) {
        fd_add_size_key(walk, candidate, a->shape[dim], b->shape[dim]);
    }
}

/* One line of one kind of module is one origin, in every step, layer and rank. For the causes that
 * lie in the code, so is all that one module does in one step, backward included. */
void fd_add_place_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node) {
    const fd_site *site = node->op->site;
    const uint64_t line = fd_mix(fd_keys_of(node)->line, fd_hash_string(site->module_class));
    fd_add_key(walk, candidate, "line", line, candidate->cause);
    make_last_key_lasting(walk, candidate);
    if (candidate->cause == FD_CAUSE_ARGUMENT || candidate->cause == FD_CAUSE_CODE_PATH) {
        const uint64_t module =
            fd_mix(fd_hash_string(site->module), fd_hash_string(site->module_class));
        fd_add_key(walk, candidate, "call", node->op->module_call ? module : line,
                   (uint64_t)node->graph->number);
    }
    if (candidate->cause == FD_CAUSE_INPUT && node->op->loader) {
        fd_add_loader_keys(walk, candidate, node);
    }
    if (walk->splits_batches_otherwise &&
        (candidate->cause == FD_CAUSE_ARGUMENT || candidate->cause == FD_CAUSE_CODE_PATH)) {
        fd_add_key(walk, candidate, "accumulation", 0, 0);
    }
    if (candidate->cause == FD_CAUSE_OPERATOR) {
        fd_add_key(walk, candidate, "operator", fd_keys_of(node)->name, 0);
    }
}

void fd_add_candidate(fd_walk *walk, fd_candidate *candidate) {
    fd_mind_kernels(walk, candidate);
    fd_blame_hyperparameters(walk, candidate);
    const bool can_come_through_python = candidate->cause == FD_CAUSE_INPUT ||
                                         candidate->cause == FD_CAUSE_ARGUMENT ||
                                         candidate->cause == FD_CAUSE_CODE_PATH;
    if (can_come_through_python &&
        (fd_charge_to_loader(walk, candidate) || fd_trace_through_python(walk, candidate))) {
        candidate->status = FD_DERIVED;
    }
    fd_add_final_candidate(walk, candidate);
}

void fd_add_final_candidate(fd_walk *walk, fd_candidate *candidate) {
    for (int side = 0; side < 2; side++) {
        if (candidate->nodes[side] && candidate->cause != FD_CAUSE_RACE) {
            fd_add_place_keys(walk, candidate, candidate->nodes[side]);
        }
    }
    FD_PUSH(&walk->scratch, walk->candidates, candidate);
}
