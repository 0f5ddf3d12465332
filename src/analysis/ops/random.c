/* A draw starts from another state of its generator.
 *
 * Every draw records the generator's state before and after it. A draw that matters is blamed if
 * the states before it differ. To say why they do, each side's chain of states is followed back to
 * the last draw on which the sides agreed. What lies between is that side's detour: a reseed, draws
 * that the other side did not make, or a draw of another size.
 *
 * A data loader's draws reach a batch through Python or through workers, where no dataflow shows.
 * So whatever differs inside a loader is put down to its first differing draw, if it has one. */
#include "analysis/ops/rules.h"

/* Each step that is searched has to be loaded. */
enum { MOST_STEPS_SEARCHED = 16 };
/* The size of PyTorch's CPUGeneratorImplState, which checkpoints hold and so cannot change. */
enum { CPU_STATE_BYTES = 5056 };

/* What one run did to a generator since the last draw on which the runs agreed. */
typedef struct detour {
    const fd_node *reseed;      /* the last that the other run does not match */
    const fd_node *extra_draw;  /* the first */
    const fd_node *uneven_draw; /* both runs made it from one state, and it left them in two */
    const fd_node *restore;     /* the last return to an earlier state */
    size_t extra_draws;
    bool is_whole; /* else it goes back further than the steps that were searched */
} detour;

/* Adds a draw or a reseed to the detour. Returns whether the detour began earlier still. */
static bool add_to_detour(fd_node *node, const fd_node *other_draw, detour *found) {
    const fd_draw *draw = node->op->extras->draw;
    const fd_node *partner = fd_partner(node);
    /* An extra draw equals the other run's next one, and may have been paired with it. */
    const fd_draw *other =
        partner && partner->op->serial < other_draw->op->serial ? partner->op->extras->draw : NULL;
    const bool is_reseed = fd_kind_of(node) == FD_RESEED;
    if (other && other->state_after == draw->state_after) {
        return false;
    }
    if (is_reseed) {
        found->reseed = node;
        return false;
    }
    if (!other) {
        found->extra_draw = node;
        found->extra_draws++;
    } else if (other->state_before == draw->state_before) {
        found->uneven_draw = node;
        return false;
    }
    return true;
}

/* The generator as an op finds it. For an op that does not draw, that is the default one as it was
 * last left; all zeros if no draw or reseed shows that. */
static fd_draw generator_at(const fd_node *user) {
    if (user->op->extras->draw) {
        return *user->op->extras->draw;
    }
    for (const fd_node *node = user;
         node && user->graph->number - node->graph->number <= MOST_STEPS_SEARCHED;
         node = fd_previous_node(node)) {
        const fd_draw *event = node->op->extras->draw;
        if (event && !event->generator) {
            return (fd_draw){0, event->seed, event->state_after, event->state_after};
        }
    }
    return (fd_draw){0};
}

/* Follows the generator's state back, and so skips what was drawn and then undone, as it is under
 * fork_rng and in recomputation. */
static detour detour_before(const fd_node *draw, const fd_node *other_draw) {
    detour found = {0};
    const fd_draw start = generator_at(draw);
    uint64_t state = start.state_before;
    const fd_node *restore = NULL;
    fd_node *node = fd_previous_node(draw);
    for (; node && draw->graph->number - node->graph->number <= MOST_STEPS_SEARCHED &&
           fd_partner_graph(node->graph);
         node = fd_previous_node(node)) {
        const fd_draw *event = node->op->extras->draw;
        if (!event || event->generator != start.generator || event->state_after != state) {
            continue;
        }
        if (fd_node_is(node, FD_OP_RESTORES_GENERATOR)) {
            restore = restore ? restore : node;
            continue;
        }
        /* Recomputation draws again what forward drew. */
        if (restore && node->op->site->phase == FD_BACKWARD) {
            continue;
        }
        found.restore = found.restore ? found.restore : restore;
        restore = NULL;
        state = event->state_before;
        if (!add_to_detour(node, other_draw, &found)) {
            break;
        }
    }
    found.is_whole = !node || draw->graph->number - node->graph->number <= MOST_STEPS_SEARCHED;
    found.reseed = restore ? restore : found.reseed;
    return found;
}

/* Whether activation checkpointing draws again in backward, without having restored the state. */
static bool is_stray_recomputation(const fd_node *draw, const detour *before) {
    return draw->op->site->phase == FD_BACKWARD && !*draw->op->site->node && !before->restore;
}

/* Draws of one op that the alignment left unpaired on both sides are no extra ones. */
static size_t count_extra_draws(const detour *longer, const detour *shorter) {
    const bool are_alike = shorter->extra_draw && fd_keys_of(shorter->extra_draw)->near ==
                                                      fd_keys_of(longer->extra_draw)->near;
    return longer->extra_draws - (are_alike ? shorter->extra_draws : 0);
}

const fd_node *fd_first_extra_draw(const fd_candidate *candidate) {
    const detour a = detour_before(candidate->nodes[0], candidate->nodes[1]);
    const detour b = detour_before(candidate->nodes[1], candidate->nodes[0]);
    if (a.reseed || b.reseed ||
        candidate->nodes[0]->op->extras->draw->seed !=
            candidate->nodes[1]->op->extras->draw->seed) {
        return NULL;
    }
    return a.extra_draws > b.extra_draws ? a.extra_draw : b.extra_draw;
}

/* Names what set the two generators apart, and fills in the side and the op that did it. */
static fd_generator_event find_event(fd_walk *walk, const fd_candidate *candidate,
                                     fd_op_details *details, fd_finding *finding) {
    fd_generator_details *generator = &details->generator;
    const detour sides[] = {detour_before(candidate->nodes[0], candidate->nodes[1]),
                            detour_before(candidate->nodes[1], candidate->nodes[0])};
    for (int side = 0; side < 2; side++) {
        if (sides[side].reseed) {
            fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_RESEED},
                           sides[side].reseed);
        }
    }
    if (generator->seeds[0] != generator->seeds[1]) {
        return FD_OTHER_SEED;
    }
    if (sides[0].reseed || sides[1].reseed) {
        details->side = sides[1].reseed != NULL;
        generator->op = fd_op_title(walk->report, sides[details->side].reseed);
        return FD_RESEEDED;
    }
    const bool redraws[] = {is_stray_recomputation(candidate->nodes[0], &sides[0]),
                            is_stray_recomputation(candidate->nodes[1], &sides[1])};
    if (redraws[0] != redraws[1]) {
        details->side = redraws[1];
        return FD_REDRAWN_IN_RECOMPUTATION;
    }
    details->side = sides[1].extra_draws >= sides[0].extra_draws;
    const detour *longer = &sides[details->side];
    const size_t extra_draws = count_extra_draws(longer, &sides[!details->side]);
    if (extra_draws) {
        fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_EXTRA_DRAW},
                       longer->extra_draw);
        generator->op = fd_op_title(walk->report, longer->extra_draw);
        generator->extra_draws = extra_draws;
        generator->may_be_more = !longer->is_whole;
        return FD_EXTRA_DRAWS;
    }
    if (sides[0].uneven_draw) {
        fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_UNEVEN_DRAW},
                       sides[0].uneven_draw);
        generator->op = fd_op_title(walk->report, sides[0].uneven_draw);
        return FD_UNEVEN_DRAW;
    }
    if (!sides[0].restore != !sides[1].restore) {
        const fd_node *restore = sides[0].restore ? sides[0].restore : sides[1].restore;
        fd_add_related(walk->report, finding, (fd_remark){.type = FD_LABEL_RESEED}, restore);
        details->side = fd_side_of(restore);
        return FD_STATE_RESTORED;
    }
    return FD_UNSEEN_EVENT;
}

static void add_generator_details(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    fd_op_details *details = fd_new_op_details(walk, candidate, finding);
    const fd_draw a = generator_at(candidate->nodes[0]);
    const fd_draw b = generator_at(candidate->nodes[1]);
    details->generator =
        (fd_generator_details){.seeds = {a.seed, b.seed},
                               .is_in_loader = candidate->nodes[0]->op->extras->loader != 0,
                               .is_default = !a.generator};
    details->generator.event = find_event(walk, candidate, details, finding);
}

fd_candidate *fd_random_candidate(fd_walk *walk, fd_node *a, fd_node *b, const fd_query *query) {
    fd_candidate *candidate = fd_new_candidate(walk, FD_OTHER_GENERATOR_STATE, a, b, query);
    candidate->add_details = add_generator_details;
    fd_add_generator_key(walk, candidate, a);
    fd_add_generator_key(walk, candidate, b);
    return candidate;
}

static void add_unknown_generator(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    fd_new_op_details(walk, candidate, finding)->generator =
        (fd_generator_details){.event = FD_UNSEEN_EVENT};
}

/* No op makes the tensor that `get_state` returns. */
static bool is_generator_state(const fd_value *value) {
    const fd_layout *layout = value->access->layout;
    return fd_kind_of(value->node) == FD_FIRST_SEEN && layout->dtype == FD_UINT8 &&
           layout->ndim == 1 && layout->elements == CPU_STATE_BYTES;
}

bool fd_retype_for_generator_state(fd_walk *walk, fd_candidate *candidate) {
    if (!is_generator_state(candidate->values[0]) || !is_generator_state(candidate->values[1])) {
        return false;
    }
    const uint64_t a = generator_at(candidate->nodes[0]).state_before;
    const uint64_t b = generator_at(candidate->nodes[1]).state_before;
    const bool is_default = a && b && a != b;
    fd_retype(candidate, FD_OTHER_KEPT_GENERATOR_STATE,
              is_default ? add_generator_details : add_unknown_generator);
    candidate->error = NAN;
    candidate->confidence = is_default ? FD_HIGH : FD_MEDIUM;
    if (is_default) {
        fd_add_key(walk, candidate, "generator", 0, 0);
    } else {
        /* It is not known which generator this is, so another finding may already be about it. */
        candidate->status = FD_DEPENDENT;
    }
    return true;
}

/* A loader draws a seed for its workers even if it has none. */
static bool only_seeds_workers(const fd_node *draw) {
    const fd_frame *frame = draw->op->site->stack;
    return frame && fd_ends_with(frame->file, "/dataloader.py");
}

/* The index of the first draw of this op's loader whose state differs, or the number of ops. */
static size_t find_differing_draw(fd_step_graph *graph, const fd_node *user, bool has_workers) {
    for (size_t i = 0; i < graph->step.op_count; i++) {
        fd_node *node = &graph->nodes[i];
        if (node->op->extras->draw && node->op->extras->loader == user->op->extras->loader &&
            fd_kind_of(node) != FD_RESEED && (has_workers || !only_seeds_workers(node))) {
            const fd_node *partner = fd_partner(node);
            if (partner && partner->op->extras->draw &&
                partner->op->extras->draw->state_before != node->op->extras->draw->state_before) {
                return i;
            }
        }
    }
    return graph->step.op_count;
}

/* The same, remembered for each step, and only if it comes before `user`. */
static fd_node *first_differing_draw(fd_walk *walk, fd_step_graph *graph, const fd_node *user,
                                     bool has_workers) {
    if (!graph) {
        return NULL;
    }
    const uint64_t memo_key = fd_mix(fd_mix(fd_hash_string("draw") + has_workers, (uintptr_t)graph),
                                     user->op->extras->loader);
    if (!fd_map_get(&walk->memo, memo_key)) {
        fd_map_put(walk->scratch, &walk->memo, memo_key,
                   find_differing_draw(graph, user, has_workers) + 1);
    }
    const size_t index = fd_map_get(&walk->memo, memo_key) - 1;
    const size_t end = graph == user->graph ? fd_index_of(user) : graph->step.op_count;
    return index < end ? &graph->nodes[index] : NULL;
}

/* The draw that this op's loader made last, if no draw of the other side is its partner. */
static fd_node *last_unpaired_draw(const fd_node *user) {
    for (fd_node *node = user && user->op->extras->loader ? fd_previous_node(user) : NULL;
         node && user->graph->number - node->graph->number <= FD_MOST_PREFETCHED_STEPS;
         node = fd_previous_node(node)) {
        if (node->op->extras->draw && node->op->extras->loader == user->op->extras->loader &&
            fd_kind_of(node) != FD_RESEED && !only_seeds_workers(node)) {
            return fd_partner(node) ? NULL : node;
        }
    }
    return NULL;
}

/* A resumed run shuffles in its first step, and the other run has done so in an earlier one. */
static bool blame_shuffles_of_two_steps(fd_walk *walk, const fd_candidate *candidate) {
    fd_node *user = fd_candidate_node(candidate);
    /* Views have no partners, and the op that collates them has. */
    user =
        fd_kind_of(user) == FD_VIEW && candidate->downstream ? candidate->downstream->node : user;
    fd_node *const users[] = {user, fd_partner(user)};
    fd_node *const draws[] = {last_unpaired_draw(users[fd_side_of(user)]),
                              last_unpaired_draw(users[!fd_side_of(user)])};
    if (!draws[0] || !draws[1] || fd_keys_of(draws[0])->near != fd_keys_of(draws[1])->near ||
        draws[0]->op->extras->draw->seed == draws[1]->op->extras->draw->seed) {
        return false;
    }
    if (!draws[0]->is_blamed) {
        draws[0]->is_blamed = true;
        const fd_query query = {candidate->downstream, NAN, false};
        fd_add_candidate(walk, fd_random_candidate(walk, draws[0], draws[1], &query));
    }
    return true;
}

bool fd_blame_loader_draw(fd_walk *walk, const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    if (!node->op->extras->loader) {
        return false;
    }
    const bool has_workers = fd_node_is(node, FD_OP_FROM_WORKER);
    fd_node *draw = NULL;
    for (int back = 0; !draw && back <= FD_MOST_PREFETCHED_STEPS; back++) {
        draw = first_differing_draw(
            walk, fd_load_step(fd_trace_of(node), node->graph->number - back), node, has_workers);
    }
    if (draw && !draw->is_blamed) {
        draw->is_blamed = true;
        const fd_query query = {candidate->downstream, NAN, false};
        fd_node *partner = fd_partner(draw);
        fd_add_candidate(walk, fd_side_of(draw) ? fd_random_candidate(walk, partner, draw, &query)
                                                : fd_random_candidate(walk, draw, partner, &query));
    }
    return draw || (walk->report->offset && blame_shuffles_of_two_steps(walk, candidate));
}

void fd_add_loader_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node) {
    fd_add_key(walk, candidate, "loader", node->op->extras->loader, (uint64_t)fd_side_of(node));
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string("loader"), (uintptr_t)node->graph), node->op->extras->loader);
    if (fd_map_put(walk->scratch, &walk->memo, key, 1)) {
        return;
    }
    /* A loader that works otherwise also draws otherwise, which shifts the draws after it. */
    for (size_t i = 0; i < node->graph->step.op_count; i++) {
        fd_node *other = &node->graph->nodes[i];
        if (other->op->extras->draw && other->op->extras->loader == node->op->extras->loader &&
            !fd_partner(other)) {
            fd_add_generator_key(walk, candidate, other);
            return;
        }
    }
}
