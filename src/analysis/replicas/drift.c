#include "analysis/replicas/drift.h"

enum { MOST_GAPS = 64, MOST_BIRTHS_AT_ONCE = 3 };

typedef enum moment { AT_START, AFTER_STEP, AT_END } moment;

typedef struct ballot {
    fd_holding *holding;
    uint64_t digest;
    const fd_fingerprint *print; /* or NULL */
} ballot;

typedef FD_VECTOR(ballot) ballots;

/* One quantity of one family, at one moment. */
typedef struct poll {
    fd_roster *roster;
    fd_family *family;
    const fd_quantity *quantity;
    moment when;
    int64_t step;
    bool follows_drift;
} poll;

static ballots collect(const poll *asked, bool only_unparted) {
    ballots cast = {0};
    const fd_holdings *holdings = &asked->family->holdings;
    for (size_t i = 0; i < holdings->count; i++) {
        fd_holding *holding = holdings->items[i];
        for (size_t k = 0; k < holding->quantities.count; k++) {
            const fd_quantity *own = &holding->quantities.items[k];
            const bool is_current = own->step == asked->step && holding->member->has_stepped;
            if (own->key != asked->quantity->key || (asked->when == AFTER_STEP && !is_current) ||
                (only_unparted && holding->has_parted)) {
                continue;
            }
            const ballot one =
                asked->when == AT_START
                    ? (ballot){holding, holding->start.digest, &holding->start}
                    : (ballot){holding, own->digest, asked->when == AT_END ? NULL : own->print};
            FD_PUSH(&asked->roster->analysis->walk.scratch, cast, one);
        }
    }
    return cast;
}

static bool is_unanimous(const ballots *cast) {
    for (size_t i = 1; i < cast->count; i++) {
        if (cast->items[i].digest != cast->items[0].digest) {
            return false;
        }
    }
    return true;
}

/* The first ballot of the commonest value. `majority` is its count, or 0 if another has as many. */
static const ballot *commonest(fd_arena *scratch, const ballots *cast, size_t *majority) {
    fd_map counts = {0};
    for (size_t i = 0; i < cast->count; i++) {
        const uint64_t digest = cast->items[i].digest;
        fd_map_put(scratch, &counts, digest, fd_map_get(&counts, digest) + 1);
    }
    const ballot *best = cast->items;
    bool is_tied = false;
    for (size_t i = 1; i < cast->count; i++) {
        const uint64_t most = fd_map_get(&counts, best->digest);
        const uint64_t count = fd_map_get(&counts, cast->items[i].digest);
        is_tied =
            count <= most && (is_tied || (count == most && cast->items[i].digest != best->digest));
        best = count > most ? &cast->items[i] : best;
    }
    *majority = is_tied ? 0 : fd_map_get(&counts, best->digest);
    return best;
}

static int64_t steps_made(const fd_holding *holding) {
    const fd_process *process = holding->member->process;
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    return last->number + (last->summary.ending == FD_STEPPED);
}

static void add_birth(const poll *asked, fd_holding *odd, fd_holding *usual, size_t majority) {
    const bool odd_is_first = majority || fd_holder(odd) < fd_holder(usual);
    fd_birth birth = {.sides = {odd_is_first ? odd : usual, odd_is_first ? usual : odd},
                      .step = asked->step,
                      .quantity = asked->quantity->key,
                      .majority = majority,
                      .is_initial = asked->when == AT_START,
                      .follows_drift = asked->follows_drift};
    if (asked->when == AT_END) {
        birth.step = steps_made(odd) < steps_made(usual) ? steps_made(odd) : steps_made(usual);
    }
    fd_family *family = asked->family;
    family->since = family->since < 0 ? birth.step : family->since;
    FD_PUSH(asked->roster->arena, asked->roster->births, birth);
}

/* Those that parted earlier have been accounted for, so only the rest are asked. */
static void find_births(const poll *asked) {
    fd_arena *scratch = &asked->roster->analysis->walk.scratch;
    const ballots cast = collect(asked, true);
    if (is_unanimous(&cast)) {
        return;
    }
    size_t majority = 0;
    const ballot *usual = commonest(scratch, &cast, &majority);
    fd_map told = {0};
    for (size_t i = 0; i < cast.count; i++) {
        const ballot *odd = &cast.items[i];
        if (odd->digest == usual->digest) {
            continue;
        }
        odd->holding->has_parted = true;
        odd->holding->was_outvoted |= majority > 0;
        if (told.count < (majority ? MOST_BIRTHS_AT_ONCE : 1) &&
            !fd_map_put(scratch, &told, odd->digest, 1)) {
            add_birth(asked, odd->holding, usual->holding, majority);
        }
    }
}

static double widest_gap(const ballots *cast, fd_dtype dtype) {
    const fd_fingerprint *first = cast->items[0].print;
    double gap = 0;
    for (size_t i = 1; i < cast->count; i++) {
        const fd_fingerprint *other = cast->items[i].print;
        if (!(first->flags & other->flags & FD_HAS_STATISTICS)) {
            return NAN;
        }
        const double norm = fmaxf(first->norm, other->norm);
        gap = fd_worse(gap,
                       norm > 0 ? fd_fingerprint_distance(first, dtype, other, dtype) / norm : 0);
    }
    return gap;
}

/* When the list is full, every other entry goes, and half as many are taken from then on. */
static void note_gap(fd_arena *arena, fd_family *family, fd_gap gap) {
    family->last_gap = gap;
    if (family->gaps.count == MOST_GAPS) {
        for (size_t i = 0; i < MOST_GAPS / 2; i++) {
            family->gaps.items[i] = family->gaps.items[2 * i];
        }
        family->gaps.count = MOST_GAPS / 2;
        family->gap_stride *= 2;
    }
    if (!family->gaps.count ||
        gap.step - family->gaps.items[family->gaps.count - 1].step >= family->gap_stride) {
        FD_PUSH(arena, family->gaps, gap);
    }
}

/* Returns whether the holdings differ. */
static bool hold_poll(const poll *asked) {
    fd_roster *roster = asked->roster;
    fd_family *family = asked->family;
    const fd_quantity *quantity = asked->quantity;
    const ballots cast = collect(asked, false);
    if (cast.count < 2) {
        return quantity->role == FD_PARAMETER && family->is_apart;
    }
    const bool differs = !is_unanimous(&cast);
    if (quantity->role == FD_BUFFER) {
        if (differs) {
            fd_add_once(roster->arena, &roster->differing_buffers, quantity->name);
        }
        return false;
    }
    if (differs) {
        find_births(asked);
    }
    if (quantity->role == FD_PARAMETER) {
        family->is_apart = differs;
    } else if (differs) {
        fd_add_once(roster->arena, &family->drifted_state, quantity->suffix);
    }
    if (quantity->role == FD_PARAMETER && asked->when == AFTER_STEP && family->since >= 0) {
        note_gap(roster->arena, family, (fd_gap){asked->step, widest_gap(&cast, quantity->dtype)});
    }
    return differs;
}

static void compare_family(poll asked) {
    fd_family *family = asked.family;
    const fd_holding *first = family->holdings.items[0];
    const size_t count = asked.when == AFTER_STEP ? first->quantities.count : 1;
    family->has_any_apart = false;
    for (size_t i = 0; i < count; i++) {
        asked.quantity = &first->quantities.items[i];
        family->has_any_apart |= hold_poll(&asked);
    }
    /* After a repair, a new difference has an origin of its own. */
    for (size_t i = 0; !family->has_any_apart && i < family->holdings.count; i++) {
        family->holdings.items[i]->has_parted = false;
    }
}

static void compare_families(fd_roster *roster, size_t first, moment when, int64_t step) {
    poll asked = {.roster = roster, .when = when, .step = step};
    for (size_t i = 0; i < roster->families.count; i++) {
        asked.follows_drift |= roster->families.items[i]->has_any_apart;
    }
    for (size_t i = first; i < roster->families.count; i++) {
        asked.family = roster->families.items[i];
        compare_family(asked);
    }
}

void fd_compare_starts(fd_roster *roster, size_t first, int64_t step) {
    compare_families(roster, first, AT_START, step);
}

void fd_compare_step(fd_roster *roster, int64_t step) {
    compare_families(roster, 0, AFTER_STEP, step);
}

void fd_compare_ends(fd_roster *roster) { compare_families(roster, 0, AT_END, 0); }
