/* `missing_sync`: what rightly differs by rank reaches a replica, with no reduction on the way. */
#include "analysis/replicas/inquest.h"
#include "analysis/replicas/words.h"

/* A candidate, with what `describe` needs beside it. */
typedef struct charge {
    fd_candidate candidate;
    fd_inquest *inquest;
    const fd_drift_case *own;
    fd_drift_cases all;
    fd_plot met;
    const fd_value *met_from;
} charge;

static charge *new_charge(fd_inquest *inquest, fd_cause cause, fd_node *const nodes[2],
                          fd_value *downstream) {
    charge *made = FD_NEW(&inquest->walk->scratch, charge, 1);
    *made = (charge){.candidate = *fd_new_candidate(inquest->walk, cause, nodes[0], nodes[1],
                                                    &(fd_query){downstream, NAN, true}),
                     .inquest = inquest,
                     .met = inquest->fence.met,
                     .met_from = inquest->fence.met_from};
    return made;
}

static size_t shared_prefix(const char *a, const char *b) {
    size_t length = 0;
    while (a[length] && a[length] == b[length]) {
        length++;
    }
    return length;
}

static const char *last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot : name;
}

/* A group over which the holding's gradient and that of its replica on `other` are reduced. */
static const char *group_shared_with(const fd_holding *holding, const fd_member *other) {
    for (size_t i = 0; holding->family && i < holding->family->holdings.count; i++) {
        const fd_holding *replica = holding->family->holdings.items[i];
        for (size_t k = 0; replica->member == other && k < replica->reductions.count; k++) {
            for (size_t own = 0; own < holding->reductions.count; own++) {
                if (fd_equal(holding->reductions.items[own], replica->reductions.items[k])) {
                    return replica->reductions.items[k];
                }
            }
        }
    }
    return NULL;
}

/* The parameter most like this one whose gradient the two ranks do reduce. */
static const fd_sighting *find_sibling(const charge *made) {
    const fd_inquest *inquest = made->inquest;
    const fd_birth *birth = made->own->birth;
    fd_map charged = {0};
    for (size_t i = 0; i < made->all.count; i++) {
        fd_map_put(&inquest->walk->scratch, &charged,
                   (uintptr_t)made->all.items[i]->birth->sides[0], 1);
    }
    const fd_holding *own = birth->sides[0];
    const fd_sighting *best = NULL;
    size_t best_likeness = 0;
    for (size_t i = 0; i < inquest->seen[0].count; i++) {
        const fd_sighting *sighting = &inquest->seen[0].items[i];
        const fd_holding *other = sighting->holding;
        if (sighting->role != FD_GRADIENT || fd_map_get(&charged, (uintptr_t)other) ||
            !group_shared_with(other, birth->sides[1]->member)) {
            continue;
        }
        const size_t likeness = 1 + 4 * shared_prefix(own->name, other->name) +
                                2 * (size_t)(other->layout->type_key == own->layout->type_key) +
                                fd_equal(last_part(own->name), last_part(other->name));
        best = likeness > best_likeness ? sighting : best;
        best_likeness = likeness > best_likeness ? likeness : best_likeness;
    }
    return best;
}

/* Returns the sibling, or NULL. */
static const fd_holding *note_sibling(const charge *made, fd_finding *finding) {
    fd_walk *walk = made->inquest->walk;
    const fd_birth *birth = made->own->birth;
    const fd_sighting *sibling = find_sibling(made);
    const char *group = sibling ? group_shared_with(sibling->holding, birth->sides[1]->member) : "";
    const fd_launches launches =
        sibling ? fd_route_of(walk, sibling->mark, NULL).collectives : (fd_launches){0};
    for (size_t i = 0; i < launches.count; i++) {
        if (fd_equal(launches.items[i]->op->collective->group, group)) {
            fd_add_quoted_note(walk->report, finding,
                               "Its sibling %s is reduced over these ranks, by %s at %s.",
                               sibling->holding->name, fd_name_of(launches.items[i]),
                               fd_place_text(walk->report, launches.items[i]));
            fd_add_quoted_related(walk->report, finding, "reduction of a sibling",
                                  launches.items[i]);
            return sibling->holding;
        }
    }
    fd_add_quoted_note(walk->report, finding,
                       "No other parameter's gradient is reduced over these ranks either.");
    return NULL;
}

static const char *why_they_differ(const charge *made) {
    const fd_batches *batches = made->inquest->batches;
    if (batches[0].inputs != batches[1].inputs) {
        return "The model's inputs differ";
    }
    return batches[0].targets != batches[1].targets ? "The targets differ"
                                                    : "The shards of other tensors differ";
}

static bool is_reduced_in_part(const fd_drift_case *one) {
    return one->routes[0].collectives.count && one->routes[1].collectives.count &&
           fd_equal(one->routes[0].collectives.items[0]->op->collective->group,
                    one->routes[1].collectives.items[0]->op->collective->group);
}

static const char *advice(fd_report *report, const charge *made, const fd_holding *sibling) {
    const fd_holding *holding = made->own->birth->sides[0];
    if (is_reduced_in_part(made->own)) {
        return "Reduce after the last backward pass of the step; under DDP, run that one outside "
               "no_sync().";
    }
    if (!made->inquest->fence.data_differs) {
        return "Each rank has only a part of this gradient. Sum it over these ranks, or sum the "
               "gradient of the activation that enters the shards, in backward.";
    }
    if (holding->is_under_ddp && !sibling) {
        return "Call the DDP wrapper and not the module inside it, and run the step's last "
               "backward "
               "pass outside no_sync().";
    }
    if (sibling && sibling->is_under_ddp) {
        return "Wrap the model in DDP again: it reduces only the parameters that needed a gradient "
               "when it was made, and that it was not told to ignore.";
    }
    return sibling
               ? fd_report_format(report, "Reduce these gradients where that of %s is reduced.",
                                  sibling->name)
               : "All-reduce these gradients over that group before the optimizer steps, or call "
                 "firstdiff.keep_replicas_equal(model, optimizer).";
}

static void describe_missing_sync(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    const charge *made = (const charge *)candidate;
    fd_report *report = walk->report;
    const fd_birth *birth = made->own->birth;
    const fd_holding *holding = birth->sides[0];
    fd_strings names = {0};
    for (size_t i = 0; i < made->all.count; i++) {
        FD_PUSH(&walk->scratch, names, made->all.items[i]->birth->sides[0]->name);
    }
    finding->text.summary = fd_report_format(
        report, "%s across %s, and the gradient%s of %s %s %sreduced over them.",
        why_they_differ(made), fd_group_text(&walk->scratch, birth), names.count > 1 ? "s" : "",
        fd_names_text(&walk->scratch, &names), names.count > 1 ? "are" : "is",
        is_reduced_in_part(made->own) ? "only partly " : "not ");
    finding->module = fd_copy_string(&report->arena, holding->name,
                                     (size_t)(last_part(holding->name) - holding->name));
    finding->text.next = advice(report, made, note_sibling(made, finding));
    if (!made->inquest->fence.data_differs && made->met_from) {
        fd_add_quoted_related(report, finding, "takes this rank's own shard", made->met_from->node);
    }
    if (holding->family->is_inferred) {
        fd_add_quoted_note(
            report, finding,
            "Only its values say that %s is a replica. If it is a shard, pass --sharded.",
            holding->name);
    }
}

void fd_blame_missing_sync(fd_inquest *inquest, const fd_drift_cases *cases) {
    for (size_t i = 0; i < cases->count; i++) {
        const fd_drift_case *one = cases->items[i];
        fd_value *const *gradients = one->gradient.sides;
        fd_value *state = one->state.sides[0];
        state->error = fd_relative_error(state->access, one->state.sides[1]->access);
        charge *made = new_charge(
            inquest, FD_CAUSE_MISSING_SYNC,
            (fd_node *const[]){fd_first_reader(gradients[0]), fd_first_reader(gradients[1])},
            one->birth->is_initial ? NULL : state);
        made->own = one;
        made->all = *cases;
        made->candidate.describe = describe_missing_sync;
        if (!inquest->fence.data_differs && one->birth->sides[0]->family->is_inferred) {
            made->candidate.confidence = FD_MEDIUM;
        }
        if (gradients[0] && gradients[1]) {
            made->candidate.values[0] = gradients[0];
            made->candidate.values[1] = gradients[1];
            made->candidate.error = fd_relative_error(gradients[0]->access, gradients[1]->access);
        }
        fd_add_candidate(inquest->walk, &made->candidate);
    }
}

static void describe_local_factor(fd_walk *walk, const fd_candidate *candidate,
                                  fd_finding *finding) {
    const charge *made = (const charge *)candidate;
    finding->text.summary =
        fd_report_format(walk->report,
                         "%s changes %s by a value that each rank makes from its own %s, and that "
                         "is not reduced over %s.",
                         fd_op_title(walk->report, candidate->nodes[0]),
                         fd_value_title(walk->report, candidate->downstream),
                         made->met == FD_OWN_DATA ? "batch" : "shards",
                         fd_group_text(&walk->scratch, made->inquest->fence.births));
    fd_add_quoted_related(walk->report, finding, "takes what differs by rank",
                          made->met_from->node);
    finding->text.next =
        "All-reduce that value before it is used. For clipping, the norm must be that of "
        "all ranks' gradients together.";
}

void fd_blame_local_factor(fd_inquest *inquest) {
    fd_value *entry = inquest->fence.met_from;
    for (const fd_value *value = entry; value->downstream; value = value->downstream) {
        if (value->downstream->access->layout->elements > value->access->layout->elements) {
            entry = value->downstream;
        }
    }
    charge *made = new_charge(inquest, FD_CAUSE_MISSING_SYNC,
                              (fd_node *const[]){entry->node, fd_partner(entry->node)}, entry);
    made->candidate.error = entry->error;
    made->candidate.describe = describe_local_factor;
    fd_add_candidate(inquest->walk, &made->candidate);
}
