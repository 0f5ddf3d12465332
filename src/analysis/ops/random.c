/* `random`: the generator's state differs at a draw that matters. */
#include <inttypes.h>

#include "analysis/ops/walk.h"

enum { LOADER_STEPS_BACK = 4, MOST_STEPS_SEARCHED = 16 };

/* What one run did to a generator since the last draw on which the runs agreed. */
typedef struct detour {
    const fd_node *reseed;      /* the last that the other run does not match */
    const fd_node *lone_draw;   /* the first */
    const fd_node *uneven_draw; /* both runs made it from one state, and it left them in two */
    const fd_node *restore;     /* the last return to an earlier state */
    size_t lone_draws;

} detour;

static bool take_event(fd_node *node, const fd_node *facing_draw, detour *found) {
    const fd_draw *draw = node->op->draw;
    const fd_node *partner = fd_partner(node);
    /* An extra draw equals the other run's next one, and may have been paired with it. */
    const fd_draw *other =
        partner && partner->op->serial < facing_draw->op->serial ? partner->op->draw : NULL;
    const bool is_reseed = fd_kind_of(node) == FD_RESEED;

    if (other && other->state_after == draw->state_after) {

        return false;
    }
    if (is_reseed) {
        found->reseed = node;
        return false;
    }
    if (!other) {
        found->lone_draw = node;
        found->lone_draws++;
    } else if (other->state_before == draw->state_before) {
        found->uneven_draw = node;
        return false;
    }
    return true;
}

/* Follows the generator's state back, and so skips what was drawn and then undone, as it is under
 * fork_rng and in recomputation. */
static detour detour_before(const fd_node *draw, const fd_node *facing_draw) {
    detour found = {0};
    uint64_t state = draw->op->draw->state_before;
    const fd_node *restore = NULL;
    for (fd_node *node = fd_previous_node(draw);
         node && draw->graph->number - node->graph->number <= MOST_STEPS_SEARCHED &&
         fd_partner_graph(node->graph);
         node = fd_previous_node(node)) {
        const fd_draw *event = node->op->draw;
        if (!event || event->generator != draw->op->draw->generator ||
            event->state_after != state) {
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
        if (!take_event(node, facing_draw, &found)) {
            break;
        }
    }
    found.reseed = restore ? restore : found.reseed;
    return found;
}

static bool is_stray_recomputation(const fd_node *draw, const detour *before) {
    return draw->op->site->phase == FD_BACKWARD && !*draw->op->site->node && !before->restore;
}

static const char *explain_detours(fd_walk *walk, const fd_candidate *candidate,
                                   fd_finding *finding) {
    fd_report *report = walk->report;
    const detour sides[] = {detour_before(candidate->nodes[0], candidate->nodes[1]),
                            detour_before(candidate->nodes[1], candidate->nodes[0])};
    const uint64_t seeds[] = {candidate->nodes[0]->op->draw->seed,
                              candidate->nodes[1]->op->draw->seed};
    for (int side = 0; side < 2; side++) {
        if (sides[side].reseed) {
            fd_add_quoted_related(report, finding, "reseed", sides[side].reseed);
        }
    }
    if (seeds[0] != seeds[1]) {
        finding->text.next =
            "Seed this generator alike in both runs, or record with --deterministic.";
        return fd_report_format(report, "its seed is %" PRIu64 " against %" PRIu64, seeds[0],
                                seeds[1]);
    }
    if (sides[0].reseed || sides[1].reseed) {
        finding->text.next =
            "If this is a resume, save torch.get_rng_state() with the checkpoint and "
            "restore it last. Otherwise remove the reseed.";
        const int side = sides[1].reseed != NULL;
        return fd_report_format(report, "run %s reset it with %s", fd_run_name(side),
                                fd_name_of(sides[side].reseed));
    }
    const bool strays[] = {is_stray_recomputation(candidate->nodes[0], &sides[0]),
                           is_stray_recomputation(candidate->nodes[1], &sides[1])};
    if (strays[0] != strays[1]) {
        finding->text.next =
            "Pass preserve_rng_state=True to checkpoint, and draw from the default "
            "generator inside it.";
        return fd_report_format(
            report, "run %s draws again when it recomputes, and not what its forward pass drew",
            fd_run_name(strays[1]));
    }
    const int side = sides[1].lone_draws >= sides[0].lone_draws;
    if (sides[side].lone_draw) {
        fd_add_quoted_related(report, finding, "extra draw", sides[side].lone_draw);
        finding->text.next = "Give the extra draw a torch.Generator of its own, or wrap it in "
                             "torch.random.fork_rng().";
        return fd_report_format(
            report, "run %s made %zu draw%s that run %s did not, the first by %s",
            fd_run_name(side), sides[side].lone_draws, sides[side].lone_draws > 1 ? "s" : "",
            fd_run_name(1 - side), fd_op_title(report, sides[side].lone_draw));
    }
    if (sides[0].uneven_draw) {
        fd_add_quoted_related(report, finding, "draw of another size", sides[0].uneven_draw);
        finding->text.next = "Give that earlier draw a torch.Generator of its own.";
        return fd_report_format(report, "an earlier %s drew another amount",
                                fd_op_title(report, sides[0].uneven_draw));
    }
    finding->text.next = "Compare where this generator is seeded, saved and restored.";
    if (!sides[0].restore != !sides[1].restore) {
        const fd_node *restore = sides[0].restore ? sides[0].restore : sides[1].restore;
        fd_add_quoted_related(report, finding, "reseed", restore);
        return fd_report_format(report, "run %s put it back to an earlier state",
                                fd_run_name(fd_side_of(restore)));
    }
    return "its state was set, or moved on, where the traces do not show it";
}

static void describe_random(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_node *node = candidate->nodes[0];
    finding->text.summary = fd_report_format(
        walk->report, "%s%s draws from %s in another state: %s.", fd_op_title(walk->report, node),
        node->op->loader ? " in the data loader" : "",
        node->op->draw->generator ? "a generator" : "the default generator",
        explain_detours(walk, candidate, finding));
}

fd_candidate *fd_random_candidate(fd_walk *walk, fd_node *a, fd_node *b, const fd_query *why) {
    fd_candidate *candidate = fd_new_candidate(walk, FD_CAUSE_RANDOM, a, b, why);
    candidate->describe = describe_random;
    fd_add_generator_key(walk, candidate, a);
    fd_add_generator_key(walk, candidate, b);
    return candidate;
}

/* A loader draws a seed for its workers even if it has none. */
static bool only_seeds_workers(const fd_node *draw) {
    const fd_frame *frame = draw->op->site->stack;
    return frame && fd_ends_with(frame->file, "/dataloader.py");
}

/* Its index, or the number of ops if there is none. */
static size_t find_differing_draw(fd_step_graph *graph, const fd_node *user, bool has_workers) {
    for (size_t i = 0; i < graph->step.op_count; i++) {
        fd_node *node = &graph->nodes[i];
        if (node->op->draw && node->op->loader == user->op->loader &&
            fd_kind_of(node) != FD_RESEED && (has_workers || !only_seeds_workers(node))) {
            const fd_node *partner = fd_partner(node);
            if (partner && partner->op->draw &&
                partner->op->draw->state_before != node->op->draw->state_before) {
                return i;
            }
        }
    }
    return graph->step.op_count;
}

static fd_node *first_differing_draw(fd_walk *walk, fd_step_graph *graph, const fd_node *user,
                                     bool has_workers) {
    if (!graph) {
        return NULL;
    }
    const uint64_t question =
        fd_mix(fd_mix(fd_hash_string("draw") + has_workers, (uintptr_t)graph), user->op->loader);
    if (!fd_map_get(&walk->memo, question)) {
        fd_map_put(&walk->scratch, &walk->memo, question,
                   find_differing_draw(graph, user, has_workers) + 1);
    }
    const size_t index = fd_map_get(&walk->memo, question) - 1;
    const size_t end = graph == user->graph ? fd_index_of(user) : graph->step.op_count;
    return index < end ? &graph->nodes[index] : NULL;
}

bool fd_charge_to_loader(fd_walk *walk, const fd_candidate *candidate) {
    const fd_node *node = fd_candidate_node(candidate);
    if (!node->op->loader) {
        return false;
    }
    const bool has_workers = fd_node_is(node, FD_OP_FROM_WORKER);
    fd_node *draw = NULL;
    for (int back = 0; !draw && back <= LOADER_STEPS_BACK; back++) {
        draw = first_differing_draw(
            walk, fd_load_step(fd_trace_of(node), node->graph->number - back), node, has_workers);
    }
    if (draw && !draw->is_blamed) {
        draw->is_blamed = true;
        const fd_query why = {candidate->downstream, NAN, false};
        fd_node *partner = fd_partner(draw);
        fd_add_candidate(walk, fd_side_of(draw) ? fd_random_candidate(walk, partner, draw, &why)
                                                : fd_random_candidate(walk, draw, partner, &why));
    }
    return draw != NULL;
}

void fd_add_loader_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node) {
    fd_add_key(walk, candidate, "loader", node->op->loader, (uint64_t)fd_side_of(node));
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string("loader"), (uintptr_t)node->graph), node->op->loader);
    if (fd_map_put(&walk->scratch, &walk->memo, key, 1)) {
        return;
    }
    /* A loader that works otherwise also draws otherwise, which shifts the draws after it. */
    for (size_t i = 0; i < node->graph->step.op_count; i++) {
        fd_node *other = &node->graph->nodes[i];
        if (other->op->draw && other->op->loader == node->op->loader && !fd_partner(other)) {
            fd_add_generator_key(walk, candidate, other);
            return;
        }
    }
}
