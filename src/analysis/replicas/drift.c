/* Compares the digests within each replica group: at the start, after each step, and at the end.
 *
 * Where they differ, the most common digest is taken to be right. If ranks 0 to 3 have the digests
 * x, x, y and x, there is one drift event, which pairs rank 2 with rank 0 and has a majority of 3.
 * Rank 2's copy is then left out of the search for events until the whole group agrees again, so
 * that lasting drift is diagnosed once. Its size is still measured in each step, as a gap. */
#include "analysis/replicas/param_table.h"
#include "base/assert.h"
#include "base/occurrence.h"

/* These bound a group's list of gaps, and the outliers of one tensor that are diagnosed. */
enum { MOST_GAPS = 64, MOST_EVENTS_AT_ONCE = 3 };

typedef enum moment { AT_START, AFTER_STEP, AT_END } moment;

typedef struct sample {
    fd_param_copy *copy;
    uint64_t digest;
    const fd_fingerprint *fingerprint; /* or NULL */
} sample;

typedef FD_VECTOR(sample) samples;

/* One tensor of one replica group, at one moment. */
typedef struct drift_check {
    fd_param_table *table;
    fd_replica_group *group;
    const fd_tracked_tensor *tensor;
    moment when;
    int64_t step;
    bool follows_drift;
} drift_check;

static samples collect_samples(const drift_check *check, bool skip_drifted) {
    samples values = {0};
    const fd_param_copies *copies = &check->group->copies;
    for (size_t i = 0; i < copies->count; i++) {
        fd_param_copy *copy = copies->items[i];
        for (size_t k = 0; k < copy->tensors.count; k++) {
            const fd_tracked_tensor *own = &copy->tensors.items[k];
            const bool is_current =
                own->step == copy->rank_params->step && copy->rank_params->has_stepped;
            if (own->key != check->tensor->key || (check->when == AFTER_STEP && !is_current) ||
                (skip_drifted && copy->has_drifted) ||
                (check->when != AT_START && own->step >= copy->local_sgd_from)) {
                continue;
            }
            const sample value =
                check->when == AT_START
                    ? (sample){copy, copy->start.digest, &copy->start}
                    : (sample){copy, own->digest, check->when == AT_END ? NULL : own->fingerprint};
            FD_PUSH(&check->table->analysis->scratch, values, value);
        }
    }
    return values;
}

static bool all_equal(const samples *values) {
    for (size_t i = 1; i < values->count; i++) {
        if (values->items[i].digest != values->items[0].digest) {
            return false;
        }
    }
    return true;
}

/* The first sample of the commonest value. `majority` is its count, or 0 if another has as many. */
static const sample *most_common(fd_arena *scratch, const samples *values, size_t *majority) {
    fd_map counts = {0};
    for (size_t i = 0; i < values->count; i++) {
        fd_count_occurrence(scratch, &counts, values->items[i].digest);
    }
    const sample *best = values->items;
    bool is_tied = false;
    for (size_t i = 1; i < values->count; i++) {
        const uint64_t most = fd_map_get(&counts, best->digest);
        const uint64_t count = fd_map_get(&counts, values->items[i].digest);
        is_tied = count <= most &&
                  (is_tied || (count == most && values->items[i].digest != best->digest));
        best = count > most ? &values->items[i] : best;
    }
    *majority = is_tied ? 0 : fd_map_get(&counts, best->digest);
    return best;
}

static int64_t steps_made(const fd_param_copy *copy) {
    const fd_process *process = copy->rank_params->process;
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    return last->number + (last->summary.ending == FD_STEPPED);
}

static void add_event(const drift_check *check, fd_param_copy *outlier, fd_param_copy *reference,
                      size_t majority) {
    FD_ASSERT(outlier != reference && outlier->group == reference->group);
    const bool outlier_is_first = majority || fd_rank_of_copy(outlier) < fd_rank_of_copy(reference);
    fd_drift_event event = {
        .sides = {outlier_is_first ? outlier : reference, outlier_is_first ? reference : outlier},
        .step = check->step,
        .tensor_key = check->tensor->key,
        .majority = majority,

        .is_initial = check->when == AT_START,
        .follows_drift = check->follows_drift};
    if (check->when == AT_END) {
        event.step = steps_made(outlier) < steps_made(reference) ? steps_made(outlier)
                                                                 : steps_made(reference);
    }
    for (int side = 0; side < 2; side++) {
        const fd_rank_params *rank_params = event.sides[side]->rank_params;
        const int64_t last = check->table->uses_join ? steps_made(event.sides[side]) : event.step;
        event.own_steps[side] = check->when == AT_END ? last : check->step - rank_params->lag;
    }
    fd_replica_group *group = check->group;
    group->since = group->since < 0 ? event.step : group->since;
    FD_PUSH(check->table->arena, check->table->events, event);
}

/* Copies that drifted earlier have their events already, so only the rest are compared. */
static void find_events(const drift_check *check) {
    fd_arena *scratch = &check->table->analysis->scratch;
    const samples values = collect_samples(check, true);
    if (all_equal(&values)) {
        return;
    }
    size_t majority = 0;
    const sample *reference = most_common(scratch, &values, &majority);
    fd_map reported = {0};
    for (size_t i = 0; i < values.count; i++) {
        const sample *outlier = &values.items[i];
        if (outlier->digest == reference->digest) {
            continue;
        }
        outlier->copy->has_drifted = true;
        outlier->copy->is_outlier |= majority > 0;
        if (reported.count < (majority ? MOST_EVENTS_AT_ONCE : 1) &&
            !fd_map_put(scratch, &reported, outlier->digest, 1)) {
            add_event(check, outlier->copy, reference->copy, majority);
        }
    }
}

static double widest_gap(const samples *values, fd_dtype dtype) {
    const fd_fingerprint *first = values->items[0].fingerprint;
    double gap = 0;
    for (size_t i = 1; i < values->count; i++) {
        const fd_fingerprint *other = values->items[i].fingerprint;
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
static void note_gap(fd_arena *arena, fd_replica_group *group, fd_gap gap) {
    group->last_gap = gap;
    if (group->gaps.count == MOST_GAPS) {
        for (size_t i = 0; i < MOST_GAPS / 2; i++) {
            group->gaps.items[i] = group->gaps.items[2 * i];
        }
        group->gaps.count = MOST_GAPS / 2;
        group->gap_stride *= 2;
    }
    FD_ASSERT(group->gaps.count < MOST_GAPS);
    if (!group->gaps.count ||
        gap.step - group->gaps.items[group->gaps.count - 1].step >= group->gap_stride) {
        FD_PUSH(arena, group->gaps, gap);
    }
}

/* Returns whether the copies differ. */
static bool compare_tensor(const drift_check *check) {
    fd_param_table *table = check->table;
    fd_replica_group *group = check->group;
    const fd_tracked_tensor *tensor = check->tensor;
    const samples values = collect_samples(check, false);
    if (values.count < 2) {
        return tensor->role == FD_PARAMETER && group->param_differs;
    }
    const bool differs = !all_equal(&values);
    if (tensor->role == FD_BUFFER) {
        if (differs) {
            fd_add_once(table->arena, &table->differing_buffers, tensor->name);
        }
        return false;
    }
    if (differs) {
        find_events(check);
    }
    if (tensor->role == FD_PARAMETER) {
        group->param_differs = differs;
    } else if (differs) {
        fd_add_once(table->arena, &group->drifted_state, tensor->suffix);
    }
    if (tensor->role == FD_PARAMETER && check->when == AFTER_STEP && group->since >= 0) {
        note_gap(table->arena, group, (fd_gap){check->step, widest_gap(&values, tensor->dtype)});
    }
    return differs;
}

static void compare_group(drift_check check) {
    fd_replica_group *group = check.group;
    FD_ASSERT(group->copies.count >= 2);
    const fd_param_copy *first = group->copies.items[0];
    const size_t count = check.when == AFTER_STEP ? first->tensors.count : 1;
    group->any_tensor_differs = false;
    for (size_t i = 0; i < count; i++) {
        check.tensor = &first->tensors.items[i];
        group->any_tensor_differs |= compare_tensor(&check);
    }
    /* After a repair, a new difference has an origin of its own. */
    for (size_t i = 0; !group->any_tensor_differs && i < group->copies.count; i++) {
        group->copies.items[i]->has_drifted = false;
    }
}

static void compare_groups(fd_param_table *table, size_t first, moment when, int64_t step) {
    drift_check check = {.table = table, .when = when, .step = step};
    for (size_t i = 0; i < table->groups.count; i++) {
        check.follows_drift |= table->groups.items[i]->any_tensor_differs;
    }
    for (size_t i = first; i < table->groups.count; i++) {
        check.group = table->groups.items[i];
        compare_group(check);
    }
}

void fd_compare_starts(fd_param_table *table, size_t first, int64_t step) {
    compare_groups(table, first, AT_START, step);
}

void fd_compare_step(fd_param_table *table, int64_t step) {
    compare_groups(table, 0, AFTER_STEP, step);
}

void fd_compare_ends(fd_param_table *table) { compare_groups(table, 0, AT_END, 0); }
