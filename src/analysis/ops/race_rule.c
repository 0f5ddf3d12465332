/* `race`: a value that differs was touched while a collective, or another stream, could still be
 * using it. */
#include "analysis/ops/walk.h"
#include "analysis/races/races.h"

static void add_race_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding) {
    const fd_race race = {candidate->launch, candidate->nodes[candidate->side], candidate->type};
    fd_add_race_details(walk->report, &race, finding);
    fd_add_note(walk->report, finding,
                (fd_remark){.type = FD_NOTE_SIDE_OF_RACE, .side = candidate->side});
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
        fd_candidate *candidate = fd_make_candidate(walk, race.type, nodes[0], nodes[1], why);
        candidate->add_details = add_race_details;
        candidate->side = side;
        candidate->launch = race.launch;

        FD_PUSH(&walk->scratch, candidate->keys, fd_race_key(&race));
        fd_add_candidate(walk, candidate);
    }
    return true;
}
