/* `race`: a value that differs was touched while a collective, or another stream, could still be
 * using it. */
#include "analysis/ops/walk.h"
#include "analysis/races/races.h"

static void describe(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_race race = {candidate->launch, candidate->nodes[candidate->side],
                          (fd_race_kind)candidate->slot};
    fd_describe_race(walk->report, &race, finding);
    fd_add_quoted_note(walk->report, finding, "The race is in run %s.",
                       fd_run_name(candidate->side));
}

bool fd_blame_race(fd_walk *walk, fd_node *node, const fd_query *why) {
    const fd_race race = fd_race_of(&walk->scratch, node);
    if (!race.launch) {
        return false;
    }
    const uint64_t key = fd_mix(fd_hash_string("racer"), (uintptr_t)race.access);
    if (!fd_map_put(&walk->scratch, &walk->memo, key, 1)) {
        fd_node *nodes[2];
        const int side = fd_side_of(node);
        nodes[side] = race.access;
        nodes[1 - side] = fd_partner(race.access);
        fd_candidate *candidate = fd_new_candidate(walk, FD_CAUSE_RACE, nodes[0], nodes[1], why);
        candidate->describe = describe;
        candidate->side = side;
        candidate->launch = race.launch;
        candidate->slot = race.kind;
        FD_PUSH(&walk->scratch, candidate->keys, fd_race_key(&race));
        fd_add_candidate(walk, candidate);
    }
    return true;
}
