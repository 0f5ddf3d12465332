/* One weight on two pipeline stages, such as an embedding that is also the head. Equal values are
 * not enough: stages that seed alike, or that clone one layer, start equal too. */
#include <inttypes.h>

#include "analysis/replicas/agreement.h"

enum { MOST_DOUBTS = 3 };

static bool could_be_tied(const fd_holding *a, const fd_holding *b) {
    return a->member->stage != b->member->stage ||
           (!fd_map_get(&a->member->by_key, b->key) && !fd_map_get(&b->member->by_key, a->key));
}

static void tie_by_gradient(fd_assembly *assembly, fd_holding *holding) {
    for (size_t i = 0; holding->first_gradient && i < holding->reductions.count; i++) {
        const uint64_t key = fd_mix(fd_mix(holding->layout->type_key, holding->first_gradient),
                                    fd_hash_string(holding->reductions.items[i]));
        fd_holding *first = fd_first_with(assembly, holding, key);
        if (could_be_tied(first, holding)) {
            fd_unite(assembly, first, holding,
                     "it is tied across pipeline stages, which reduce its gradient", FD_DECLARED);
        }
    }
}

/* An earlier holding of another stage that starts with the same random values, or NULL. */
static fd_holding *twin_of(fd_assembly *assembly, fd_holding *holding) {
    if (fd_starts_constant(holding) || fd_is_expert(holding)) {
        return NULL;
    }
    fd_holding *first =
        fd_first_with(assembly, holding, fd_mix(holding->layout->type_key, holding->start.digest));
    return could_be_tied(first, holding) ? first : NULL;
}

static uint64_t members_key(const fd_holding *a, const fd_holding *b) {
    return fd_mix(a->member->index, b->member->index);
}

static bool looks_deliberate(const fd_holding *a, const fd_holding *b, uint64_t twins) {
    const bool is_one_table = a->usage == FD_EMBEDS || b->usage == FD_EMBEDS;
    return is_one_table || a->is_marked_shared || b->is_marked_shared ||
           (twins == 1 && !(a->was_drawn && b->was_drawn));
}

void fd_infer_ties(fd_assembly *assembly) {
    fd_roster *roster = assembly->roster;
    const fd_holdings *open = &assembly->open;
    fd_map twins = {0}; /* how many two members have */
    for (size_t i = 0; i < open->count; i++) {
        tie_by_gradient(assembly, open->items[i]);
        const fd_holding *twin = twin_of(assembly, open->items[i]);
        if (twin) {
            const uint64_t key = members_key(twin, open->items[i]);
            fd_map_put(assembly->scratch, &twins, key, fd_map_get(&twins, key) + 1);
        }
    }
    for (size_t i = 0; i < open->count; i++) {
        fd_holding *holding = open->items[i];
        fd_holding *twin = twin_of(assembly, holding);
        if (!twin || fd_leader_of(twin) == fd_leader_of(holding)) {
            continue;
        }
        const uint64_t count = fd_map_get(&twins, members_key(twin, holding));
        if (looks_deliberate(twin, holding, count)) {
            fd_unite(assembly, twin, holding,
                     "it starts equal on two pipeline stages, as a tied weight does", FD_INFERRED);
        } else if (count == 1 && roster->doubted_ties.count < MOST_DOUBTS) {
            FD_PUSH(roster->arena, roster->doubted_ties,
                    fd_format(
                        roster->arena,
                        "%s on rank %" PRId64 " and %s on rank %" PRId64
                        " start equal, perhaps only "
                        "because the ranks seed alike. If they are one weight, pass --tied %s,%s.",
                        twin->name, fd_holder(twin), holding->name, fd_holder(holding), twin->name,
                        holding->name));
        }
    }
}
