/* `race`: a value that differs was touched while a collective, or another stream, could still be
 * using it. */
#include "cause/races.h"
#include "cause/walk.h"

static void describe(fd_walk *walk, const fd_lead *lead, fd_finding *finding) {
    const fd_race race = {lead->launch, lead->nodes[lead->side], (fd_race_kind)lead->slot};
    fd_describe_race(walk->report, &race, finding);
    fd_note(walk->report, finding, "The race is in run %s.", fd_run_name(lead->side));
}

bool fd_blame_race(fd_walk *walk, fd_node *node, const fd_inquiry *why) {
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
        fd_lead *lead = fd_new_lead(walk, FD_CAUSE_RACE, nodes[0], nodes[1], why);
        lead->describe = describe;
        lead->side = side;
        lead->launch = race.launch;
        lead->slot = race.kind;
        FD_PUSH(&walk->scratch, lead->keys, fd_race_key(&race));
        fd_file(walk, lead);
    }
    return true;
}
