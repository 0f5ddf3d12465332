#include "analysis/replicas/census.h"

#include "analysis/replicas/gradient.h"
#include "analysis/replicas/stages.h"
#include "analysis/replicas/usage.h"

static uint64_t name_key(const char *owner, const char *name, size_t length) {
    uint64_t key = fd_hash_string(owner);
    for (size_t i = 0; i < length; i++) {
        key = fd_mix(key, (unsigned char)name[i]);
    }
    return key;
}

static uint64_t whole_name_key(const fd_site *site) {
    return name_key(site->module_class, site->name, strlen(site->name));
}

static uint64_t memory_key(const fd_value *mark) {
    const fd_access *access = mark->access;
    return fd_mix(fd_mix(access->storage, (uint64_t)access->offset), access->layout->type_key);
}

static fd_holding *holding_at(const fd_member *member, const fd_map *map, uint64_t key) {
    const uint64_t index = fd_map_get(map, key);
    return index ? member->holdings.items[index - 1] : NULL;
}

static void enrol(fd_roster *roster, fd_member *member, const fd_value *mark, uint64_t key) {
    const fd_site *site = mark->node->op->site;
    fd_holding *holding = FD_NEW(roster->arena, fd_holding, 1);
    *holding = (fd_holding){.member = member,
                            .name = site->name,
                            .owner = site->module_class,
                            .layout = mark->access->layout,
                            .key = key,
                            .leader = holding};
    FD_PUSH(roster->arena, member->holdings, holding);
    fd_map_put(roster->arena, &member->by_key, key, member->holdings.count);
}

/* Two models of one class have the same names, so the first that this step has not met is taken. */
static fd_holding *find_by_name(fd_roster *roster, fd_member *member, const fd_value *mark,
                                fd_holdings *newcomers) {
    uint64_t key = fd_mix(whole_name_key(mark->node->op->site), mark->access->layout->type_key);
    fd_holding *holding = holding_at(member, &member->by_key, key);
    while (holding && holding->stamp == roster->stamp) {
        key = fd_mix(key, 1);
        holding = holding_at(member, &member->by_key, key);
    }
    if (!holding && newcomers) {
        enrol(roster, member, mark, key);
        holding = holding_at(member, &member->by_key, key);
        FD_PUSH(&roster->analysis->walk.scratch, *newcomers, holding);
    }
    if (holding) {
        holding->stamp = roster->stamp;
        fd_map_put(roster->arena, &member->by_memory, memory_key(mark),
                   fd_map_get(&member->by_key, key));
    }
    return holding;
}

static fd_sightings sight_parameters(fd_roster *roster, fd_member *member,
                                     const fd_step_graph *graph, fd_holdings *newcomers) {
    fd_arena *scratch = &roster->analysis->walk.scratch;
    const fd_values marks = fd_marked(scratch, graph, FD_PARAMETER);
    fd_holding **known = FD_NEW(scratch, fd_holding *, marks.count);
    roster->stamp++;
    for (size_t i = 0; i < marks.count; i++) {
        known[i] = holding_at(member, &member->by_memory, memory_key(marks.items[i]));
        /* Two parameters may share their memory. */
        known[i] = known[i] && fd_equal(known[i]->name, fd_name_of(marks.items[i]->node)) ? known[i]
                                                                                          : NULL;
        if (known[i]) {
            known[i]->stamp = roster->stamp;
        }
    }
    fd_sightings found = {0};
    for (size_t i = 0; i < marks.count; i++) {
        fd_value *mark = marks.items[i];
        if (!known[i] && fd_has_digest(mark->access) && mark->access->layout->elements &&
            !fd_ignores_state(roster->analysis->options, mark->node->op->site)) {
            known[i] = find_by_name(roster, member, mark, newcomers);
        }
        if (known[i]) {
            FD_PUSH(scratch, found, (fd_sighting){known[i], mark, FD_PARAMETER, ""});
        }
    }
    return found;
}

/* When a job ends, its model may be gone, and then the last writes show how it was left. */
static void sight_last_writes(fd_roster *roster, const fd_member *member,
                              const fd_step_graph *graph, fd_sightings *found) {
    for (size_t i = graph->value_count; i-- > 0;) {
        fd_value *write = &graph->values[i];
        fd_holding *holding = write->access->use == FD_WRITES && fd_has_digest(write->access)
                                  ? holding_at(member, &member->by_memory, memory_key(write))
                                  : NULL;
        if (holding && holding->stamp != roster->stamp) {
            holding->stamp = roster->stamp;
            FD_PUSH(&roster->analysis->walk.scratch, *found,
                    (fd_sighting){holding, write, FD_PARAMETER, ""});
        }
    }
}

/* The length of a dotted name without its last part. */
static size_t parent_length(const char *name, size_t length) {
    const char *dot = memrchr(name, '.', length);
    return dot ? (size_t)(dot - name) : 0;
}

static void claim(fd_arena *arena, fd_map *map, uint64_t key, size_t index) {
    if (!fd_map_get(map, key)) {
        fd_map_put(arena, map, key, index + 1);
    }
}

/* The entry of the longest leading part of the mark's name that has one. */
static uint64_t find_ancestor(const fd_map *map, const fd_site *site, size_t *length) {
    uint64_t found = 0;
    for (*length = strlen(site->name); !found && *length;) {
        *length = parent_length(site->name, *length);
        found = fd_map_get(map, name_key(site->module_class, site->name, *length));
    }
    return found;
}

fd_sightings fd_sight(fd_roster *roster, fd_member *member, const fd_step_graph *graph,
                      fd_holdings *newcomers) {
    fd_arena *scratch = &roster->analysis->walk.scratch;
    fd_sightings found = sight_parameters(roster, member, graph, newcomers);
    if (graph->entry->summary.ending == FD_CLOSED) {
        sight_last_writes(roster, member, graph, &found);
    }
    /* Of two parameters with one name, the optimizer's is marked first. */
    fd_map parameters = {0};
    fd_map modules = {0};
    for (size_t i = 0; i < found.count; i++) {
        const fd_holding *holding = found.items[i].holding;
        size_t length = strlen(holding->name);
        claim(scratch, &parameters, name_key(holding->owner, holding->name, length), i);
        while (length) {
            length = parent_length(holding->name, length);
            claim(scratch, &modules, name_key(holding->owner, holding->name, length), i);
        }
    }
    for (size_t i = 0; i < graph->value_count; i++) {
        const fd_site *site = graph->values[i].node->op->site;
        const char *suffix = "";
        uint64_t index = 0;
        size_t length = 0;
        if (site->role == FD_GRADIENT || site->role == FD_INITIAL_PARAMETER) {
            index = fd_map_get(&parameters, whole_name_key(site));
        } else if (site->role == FD_OPTIMIZER_STATE) {
            index = find_ancestor(&parameters, site, &length);
            suffix = site->name + length + (site->name[length] == '.');
        } else if (site->role == FD_BUFFER) {
            index = find_ancestor(&modules, site, &length);
            suffix = site->name;
        }
        if (index && index <= found.count && !graph->values[i].position &&
            !fd_ignores_state(roster->analysis->options, site)) {
            const fd_sighting sighting = {found.items[index - 1].holding, &graph->values[i],
                                          site->role, suffix};
            FD_PUSH(scratch, found, sighting);
        }
    }
    return found;
}

uint64_t fd_quantity_key(const fd_sighting *sighting) {
    return fd_mix(fd_mix(sighting->role, fd_hash_string(sighting->suffix)),
                  sighting->mark->access->layout->type_key);
}

static bool follows_backward(const fd_node *node) {
    for (size_t back = 1; back <= fd_index_of(node); back++) {
        if ((node - back)->op->site->phase == FD_BACKWARD) {
            return true;
        }
    }
    return false;
}

fd_value *fd_update_by_hand(const fd_value *parameter) {
    fd_value *write = parameter->previous_write;
    return write && fd_same_view(write->access, parameter->access) && follows_backward(write->node)
               ? write
               : NULL;
}

/* A forward pass may change a parameter too, as a codebook's update and `max_norm` do. */
static bool is_training(const fd_value *write, bool is_by_hand) {
    return fd_kind_of(write->node) == FD_COMPUTE && (write->node->op->site->phase == FD_FORWARD ||
                                                     (is_by_hand && follows_backward(write->node)));
}

fd_value *fd_start_of(fd_value *mark) {
    const bool is_by_hand = !(mark->node->graph->entry->summary.roles & 1U << FD_GRADIENT);
    fd_value *write = mark->previous_write;
    while (write && is_training(write, is_by_hand)) {
        write = write->previous_write;
    }
    const bool is_usable = write && write != mark->previous_write && fd_has_digest(write->access) &&
                           fd_same_view(write->access, mark->access);
    return is_usable ? write : mark;
}

static void note_start(fd_holding *holding, const fd_value *start) {
    fd_access_fingerprint(start->access, &holding->start);
    const fd_value *write = start->access->use == FD_WRITES ? start : start->previous_write;
    const fd_draw *draw = write ? write->node->op->draw : NULL;
    holding->was_drawn = draw && !draw->generator;
}

static void note_gradient(fd_roster *roster, fd_holding *holding, fd_value *mark) {
    fd_value *gradient = mark->node->op->site->role == FD_GRADIENT ? mark : fd_update_by_hand(mark);
    if (!gradient) {
        return;
    }
    const fd_route route = fd_route_of(&roster->analysis->walk, gradient, NULL);
    if (!route.sources.count && !route.collectives.count && gradient->access->use == FD_WRITES) {
        return;
    }
    holding->is_trained = true;
    holding->first_gradient = gradient->access->use == FD_WRITES ? 0 : gradient->access->digest;
    holding->gradient_is_received = route.is_received;
    for (size_t i = 0; i < route.collectives.count; i++) {
        fd_add_once(roster->arena, &holding->reductions,
                    route.collectives.items[i]->op->collective->group);
    }
}

static void note_value(fd_roster *roster, const fd_sighting *sighting) {
    fd_holding *holding = sighting->holding;
    const fd_access *access = sighting->mark->access;
    fd_fingerprint *print = FD_NEW(&roster->analysis->walk.scratch, fd_fingerprint, 1);
    fd_access_fingerprint(access, print);
    const fd_quantity quantity = {.role = sighting->role,
                                  .name = sighting->mark->node->op->site->name,
                                  .suffix = sighting->suffix,
                                  .key = fd_quantity_key(sighting),
                                  .digest = access->digest,
                                  .step = sighting->mark->node->graph->number,
                                  .print = print,
                                  .dtype = access->layout->dtype};
    for (size_t i = 0; i < holding->quantities.count; i++) {
        if (holding->quantities.items[i].key == quantity.key) {
            holding->quantities.items[i] = quantity;
            return;
        }
    }
    FD_PUSH(roster->arena, holding->quantities, quantity);
}

void fd_take_census(fd_roster *roster, fd_member *member, fd_step_graph *graph,
                    fd_holdings *newcomers) {
    const size_t known = member->holdings.count;
    const fd_sightings seen = fd_sight(roster, member, graph, newcomers);
    const bool is_by_hand = !(graph->entry->summary.roles & 1U << FD_GRADIENT);
    const uint64_t is_new = ++roster->stamp;
    for (size_t i = known; i < member->holdings.count; i++) {
        member->holdings.items[i]->stamp = is_new;
    }
    for (size_t i = 0; i < seen.count; i++) {
        const fd_sighting *sighting = &seen.items[i];
        fd_holding *holding = sighting->holding;
        if (!holding->is_trained && sighting->role == (is_by_hand ? FD_PARAMETER : FD_GRADIENT)) {
            note_gradient(roster, holding, sighting->mark);
        }
        if (!fd_has_digest(sighting->mark->access) || sighting->role == FD_GRADIENT) {
            continue;
        }
        /* The initial mark, where there is one, comes later in the list. */
        if (holding->stamp == is_new &&
            (sighting->role == FD_PARAMETER || sighting->role == FD_INITIAL_PARAMETER)) {
            note_start(holding, fd_start_of(sighting->mark));
        }
        if (sighting->role != FD_INITIAL_PARAMETER) {
            note_value(roster, sighting);
        }
    }
    if (member->holdings.count > known) {
        fd_note_usage(&roster->analysis->walk.scratch, graph, &seen);
    }
    if (!known) {
        fd_note_links(roster, member, graph);
    }
}
