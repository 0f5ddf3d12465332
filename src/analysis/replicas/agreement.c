#include "analysis/replicas/agreement.h"

#include "analysis/replicas/stages.h"

fd_holding *fd_leader_of(fd_holding *holding) {
    while (holding->leader != holding) {
        holding->leader = holding->leader->leader;
        holding = holding->leader;
    }
    return holding;
}

void fd_unite(fd_assembly *assembly, fd_holding *a, fd_holding *b, const char *reason,
              fd_basis basis) {
    if (a->member != b->member && fd_leader_of(a) != fd_leader_of(b)) {
        fd_leader_of(b)->leader = fd_leader_of(a);
        FD_PUSH(assembly->scratch, assembly->bonds, (fd_bond){a, reason, basis});
    }
}

fd_holding *fd_first_with(fd_assembly *assembly, fd_holding *holding, uint64_t key) {
    const uint64_t index = fd_map_get(&assembly->by_key, key);
    if (index) {
        return assembly->keyed.items[index - 1];
    }
    FD_PUSH(assembly->scratch, assembly->keyed, holding);
    fd_map_put(assembly->scratch, &assembly->by_key, key, assembly->keyed.count);
    return holding;
}

void fd_bind(fd_assembly *assembly, fd_holding *holding, uint64_t key, const char *reason,
             fd_basis basis) {
    fd_holding *first = fd_first_with(assembly, holding, fd_mix(key, fd_hash_string(reason)));
    fd_unite(assembly, first, holding, reason, basis);
}

static void found_families(fd_assembly *assembly) {
    fd_roster *roster = assembly->roster;
    for (size_t i = 0; i < assembly->bonds.count; i++) {
        const fd_bond *bond = &assembly->bonds.items[i];
        fd_holding *leader = fd_leader_of(bond->holding);
        if (!leader->family) {
            leader->family = FD_NEW(roster->arena, fd_family, 1);
            *leader->family = (fd_family){.since = -1, .gap_stride = 1};
        }
        fd_family *family = leader->family;
        const size_t known = family->reasons.count;
        fd_add_once(roster->arena, &family->reasons, bond->reason);
        if (family->reasons.count > known) {
            family->reasons.items[known] = fd_format(roster->arena, "%s", bond->reason);
        }
        family->is_inferred |= bond->basis == FD_INFERRED;
    }
}

void fd_form_families(fd_roster *roster, const fd_holdings *newcomers) {
    fd_assembly assembly = {.roster = roster, .scratch = &roster->analysis->walk.scratch};
    fd_find_stages(roster);
    fd_apply_overrules(&assembly, newcomers);
    fd_apply_declarations(&assembly);
    fd_infer_from_values(&assembly);
    fd_infer_ties(&assembly);
    found_families(&assembly);
    for (size_t i = 0; i < newcomers->count; i++) {
        fd_holding *holding = newcomers->items[i];
        fd_family *family = holding->family = fd_leader_of(holding)->family;
        if (!family) {
            continue;
        }
        if (!family->holdings.count) {
            FD_PUSH(roster->arena, roster->families, family);
        }
        FD_PUSH(roster->arena, family->holdings, holding);
    }
}
