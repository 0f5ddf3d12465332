#include "cause/walk.h"

#include "cause/kernels.h"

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
    const fd_inquiry why = {mark, mark->error, true};
    const fd_answer answer = fd_explain_reads(walk, mark, state->sides[1], &why);
    if (answer.unwritten) {
        fd_file(walk, answer.unwritten);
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

fd_lead *fd_new_lead(fd_walk *walk, fd_cause cause, fd_node *a, fd_node *b, const fd_inquiry *why) {
    fd_lead *lead = FD_NEW(&walk->scratch, fd_lead, 1);
    *lead = (fd_lead){
        .cause = cause, .nodes = {a, b}, .downstream = why->downstream, .error = why->effect};
    lead->step = fd_lead_node(lead)->page->number;
    if (a && b && b->page->number > lead->step) {
        lead->step = b->page->number;
    }
    return lead;
}

void fd_add_key(fd_walk *walk, fd_lead *lead, const char *kind, uint64_t first, uint64_t second) {
    FD_PUSH(&walk->scratch, lead->keys, fd_mix(fd_mix(fd_hash_string(kind), first), second));
}

static void make_last_key_lasting(fd_walk *walk, fd_lead *lead) {
    FD_PUSH(&walk->scratch, lead->lasting_keys, lead->keys.items[lead->keys.count - 1]);
}

void fd_add_generator_key(fd_walk *walk, fd_lead *lead, const fd_node *draw) {
    const uint64_t generator = draw->op->draw->generator;
    /* Only the default generator has the same number in both runs. */
    fd_add_key(walk, lead, "generator", generator, generator ? (uint64_t)fd_side_of(draw) : 0);
    make_last_key_lasting(walk, lead);
}

void fd_add_dtype_key(fd_walk *walk, fd_lead *lead, fd_dtype a, fd_dtype b) {
    if (a != b) {
        fd_add_key(walk, lead, "dtype", a < b ? a : b, a < b ? b : a);
    }
}

void fd_add_size_key(fd_walk *walk, fd_lead *lead, int64_t a, int64_t b) {
    /* Smaller numbers are dimensions and modes, which unrelated ops have in common. */
    if (a != b && (a > 2 || b > 2)) {
        fd_add_key(walk, lead, "size", (uint64_t)a, (uint64_t)b);
    }
}

void fd_add_layout_keys(fd_walk *walk, fd_lead *lead, const fd_layout *a, const fd_layout *b) {
    fd_add_dtype_key(walk, lead, a->dtype, b->dtype);
    for (int dim = 0; a->ndim == b->ndim && dim < a->ndim; dim++) {
        fd_add_size_key(walk, lead, a->shape[dim], b->shape[dim]);
    }
}

/* One line of one kind of module is one origin, in every step, layer and rank. For the causes that
 * lie in the code, so is all that one module does in one step, backward included. */
void fd_add_place_keys(fd_walk *walk, fd_lead *lead, const fd_node *node) {
    const fd_site *site = node->op->site;
    const uint64_t line = fd_mix(fd_keys_of(node)->line, fd_hash_string(site->module_class));
    fd_add_key(walk, lead, "line", line, lead->cause);
    make_last_key_lasting(walk, lead);
    if (lead->cause == FD_CAUSE_ARGUMENT || lead->cause == FD_CAUSE_CODE_PATH) {
        const uint64_t module =
            fd_mix(fd_hash_string(site->module), fd_hash_string(site->module_class));
        fd_add_key(walk, lead, "call", node->op->module_call ? module : line,
                   (uint64_t)node->page->number);
    }
    if (lead->cause == FD_CAUSE_INPUT && node->op->loader) {
        fd_add_loader_keys(walk, lead, node);
    }
    if (walk->splits_batches_otherwise &&
        (lead->cause == FD_CAUSE_ARGUMENT || lead->cause == FD_CAUSE_CODE_PATH)) {
        fd_add_key(walk, lead, "accumulation", 0, 0);
    }
    if (lead->cause == FD_CAUSE_OPERATOR) {
        fd_add_key(walk, lead, "operator", fd_keys_of(node)->name, 0);
    }
}

void fd_file(fd_walk *walk, fd_lead *lead) {
    fd_mind_kernels(walk, lead);
    fd_blame_hyperparameters(walk, lead);
    const bool can_come_through_python = lead->cause == FD_CAUSE_INPUT ||
                                         lead->cause == FD_CAUSE_ARGUMENT ||
                                         lead->cause == FD_CAUSE_CODE_PATH;
    if (can_come_through_python &&
        (fd_charge_to_loader(walk, lead) || fd_trace_through_python(walk, lead))) {
        lead->standing = FD_DERIVED;
    }
    for (int side = 0; side < 2; side++) {
        if (lead->nodes[side] && lead->cause != FD_CAUSE_RACE) {
            fd_add_place_keys(walk, lead, lead->nodes[side]);
        }
    }
    FD_PUSH(&walk->scratch, walk->leads, lead);
}
