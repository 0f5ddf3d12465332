/* Agreement that only the values show. Ranks that start with the same random numbers hold one
 * parameter. Zeros and ones are equal by chance, so for those it matters how they are used. */
#include "analysis/replicas/agreement.h"

enum { MOST_STARTS_COMPARED = 64, FEWEST_ELEMENTS = 16 };
/* Independent shards are 1.4 apart, and the sketch is not wrong by this much. */
static const double near_gap = 0.25;
/* The largest value over the typical one; uniform noise has 1.7. */
static const double least_spread = 1.4;

static const char starts_equal[] = "it starts equal on these ranks";

/* Equal for the holdings that could be one parameter. */
static uint64_t kin_key(const fd_holding *holding) {
    return fd_mix(fd_mix(holding->key, holding->member->stage), holding->piece);
}

static uint64_t start_key(const fd_holding *holding) {
    return fd_mix(kin_key(holding), holding->start.digest);
}

static void bind_by_gradient(fd_assembly *assembly, fd_holding *holding) {
    for (size_t i = 0; holding->first_gradient && i < holding->reductions.count; i++) {
        const uint64_t group = fd_hash_string(holding->reductions.items[i]);
        fd_bind(assembly, holding, fd_mix(fd_mix(holding->key, holding->first_gradient), group),
                "a collective gives these ranks the same gradient for it", FD_DECLARED);
    }
}

/* Ranks that seed alike give their experts, and their shards, the same start. */
static bool may_start_equal_by_chance(const fd_map *varied, const fd_holding *holding) {
    return fd_is_expert(holding) ||
           (holding->is_marked_shard && !fd_map_get(varied, kin_key(holding)));
}

static double gap_at_start(const fd_holding *a, const fd_holding *b) {
    if (!(a->start.flags & b->start.flags & FD_HAS_STATISTICS)) {
        return NAN;
    }
    return fd_fingerprint_distance(&a->start, a->layout->dtype, &b->start, b->layout->dtype) /
           a->start.norm;
}

/* A job that was resumed, or recorded late, may have drifted before we first see it. */
static void bind_if_near(fd_assembly *assembly, fd_holding *holding) {
    const double typical = holding->start.norm / sqrt((double)holding->layout->elements);
    if (holding->layout->elements < FEWEST_ELEMENTS ||
        (holding->usage != FD_NORMALISES && holding->start.max_abs < least_spread * typical)) {
        return;
    }
    for (uint64_t i = 0; i < MOST_STARTS_COMPARED; i++) {
        fd_holding *other = fd_first_with(assembly, holding, fd_mix(kin_key(holding), i));
        if (fd_leader_of(other) == fd_leader_of(holding) ||
            gap_at_start(other, holding) < near_gap) {
            fd_unite(assembly, other, holding, "it is nearly equal on these ranks when first seen",
                     FD_INFERRED);
            return;
        }
    }
}

static void bind_by_use(fd_assembly *assembly, fd_holding *holding, uint64_t model) {
    const bool is_plain = !holding->is_marked_shard && !fd_is_expert(holding);
    uint64_t company = model;
    if (is_plain && holding->usage == FD_ADDED && holding->follows) {
        company = (uintptr_t)fd_leader_of(holding->follows);
    } else if (is_plain && (holding->usage == FD_ADDED || holding->usage == FD_NORMALISES)) {
        company = 0;
    } else if (!is_plain) {
        return;
    }
    fd_bind(assembly, holding, fd_mix(start_key(holding), company), starts_equal, FD_INFERRED);
}

/* The kin keys of parameters that some ranks start otherwise than others. */
static fd_map find_varied(fd_assembly *assembly) {
    fd_map varied = {0};
    for (size_t i = 0; i < assembly->open.count; i++) {
        fd_holding *holding = assembly->open.items[i];
        const fd_holding *first = fd_first_with(assembly, holding, ~kin_key(holding));
        if (first->start.digest != holding->start.digest) {
            fd_map_put(assembly->scratch, &varied, kin_key(holding), 1);
        }
    }
    return varied;
}

void fd_infer_from_values(fd_assembly *assembly) {
    const fd_holdings *open = &assembly->open;
    const fd_map varied = find_varied(assembly);
    for (size_t i = 0; i < open->count; i++) {
        bind_by_gradient(assembly, open->items[i]);
    }
    for (size_t i = 0; i < open->count; i++) {
        fd_holding *holding = open->items[i];
        if (!fd_starts_constant(holding) && !may_start_equal_by_chance(&varied, holding)) {
            fd_bind(assembly, holding, start_key(holding), starts_equal, FD_INFERRED);
            bind_if_near(assembly, holding);
        } else if (holding->first_gradient) {
            fd_bind(assembly, holding, fd_mix(start_key(holding), holding->first_gradient),
                    starts_equal, FD_INFERRED);
        }
    }
    /* What is still in doubt is shared by the ranks that share everything else. */
    uint64_t *models = FD_NEW(assembly->scratch, uint64_t, assembly->roster->members.count);
    for (size_t i = 0; i < open->count; i++) {
        fd_holding *holding = open->items[i];
        if (!fd_starts_constant(holding)) {
            models[holding->member->index] += fd_mix(1, (uintptr_t)fd_leader_of(holding));
        }
    }
    for (size_t i = 0; i < open->count; i++) {
        fd_holding *holding = open->items[i];
        if (fd_starts_constant(holding)) {
            bind_by_use(assembly, holding, models[holding->member->index]);
        }
    }
}
