/* What the report says of each parameter, apart from the origins.
 *
 * The table has replica groups, and the report has a row for each name. Under tensor parallelism
 * one name has a group for each shard, and its row merges them. Warnings then name what could drift
 * though it has not, and what could not be told from a shard. */
#include <inttypes.h>
#include <stdlib.h>

#include "analysis/replicas/param_table.h"
#include "model/scope.h"

static bool has_string(const fd_strings *list, const char *text) {
    for (size_t i = 0; i < list->count; i++) {
        if (fd_equal(list->items[i], text)) {
            return true;
        }
    }
    return false;
}

/* Whether reductions link all the copies, directly or through each other. */
static bool is_synchronised(fd_arena *scratch, const fd_replica_group *group) {
    const fd_param_copies *copies = &group->copies;
    bool *is_linked = FD_NEW(scratch, bool, copies->count);
    fd_map process_groups = {0};
    size_t linked = 0;
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (size_t i = 0; i < copies->count; i++) {
            const fd_param_copy *copy = copies->items[i];
            bool joins = !linked || copy->gradient_is_received || copy->is_gathered ||
                         copy->local_sgd_from != INT64_MAX;
            for (size_t k = 0; k < copy->reductions.count; k++) {
                joins |=
                    fd_map_get(&process_groups, fd_hash_string(copy->reductions.items[k])) != 0;
            }
            if (is_linked[i] || !joins) {
                continue;
            }
            is_linked[i] = has_grown = true;
            linked++;
            for (size_t k = 0; k < copy->reductions.count; k++) {
                fd_map_put(scratch, &process_groups, fd_hash_string(copy->reductions.items[k]), 1);
            }
        }
    }
    return linked == copies->count;
}

static bool is_trained(const fd_replica_group *group) {
    for (size_t i = 0; i < group->copies.count; i++) {
        if (group->copies.items[i]->is_trained) {
            return true;
        }
    }
    return false;
}

static void add_state(fd_report *report, fd_replicated *row, const fd_replica_group *group) {
    for (size_t i = 0; i < group->drifted_state.count; i++) {
        fd_add_message(report, &row->drifted_state, "%s", group->drifted_state.items[i]);
    }
    const fd_param_copy *first = group->copies.items[0];
    for (size_t i = 0; i < first->tensors.count; i++) {
        const fd_tracked_tensor *tensor = &first->tensors.items[i];
        if (tensor->role == FD_OPTIMIZER_STATE && !has_string(&row->equal_state, tensor->suffix)) {
            FD_PUSH(&report->arena, row->equal_state,
                    fd_report_format(report, "%s", tensor->suffix));
        }
    }
    size_t kept = 0;
    for (size_t i = 0; i < row->equal_state.count; i++) {
        if (!has_string(&row->drifted_state, row->equal_state.items[i])) {
            row->equal_state.items[kept++] = row->equal_state.items[i];
        }
    }
    row->equal_state.count = kept;
}

/* Of the groups of one name, the row shows the gaps of the first to part, or else of the widest.
 */
static void add_gaps(fd_report *report, fd_replicated *row, const fd_replica_group *group) {
    const double shown = row->gaps.count ? row->gaps.items[row->gaps.count - 1].relative_error : -1;
    if (group->since < 0 || (row->since >= 0 && row->since < group->since) ||
        (row->since == group->since && !(group->last_gap.relative_error > shown))) {
        return;
    }
    row->since = group->since;
    row->gaps.count = 0;
    for (size_t i = 0; i < group->gaps.count; i++) {
        FD_PUSH(&report->arena, row->gaps, group->gaps.items[i]);
    }
    if (row->gaps.count && row->gaps.items[row->gaps.count - 1].step < group->last_gap.step) {
        FD_PUSH(&report->arena, row->gaps, group->last_gap);
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

/* Completes "They must agree, since". */
static const char *reason_text(fd_arena *arena, const fd_replica_reason *reason) {
    const char *dims = fd_dims_text(arena, &reason->dims);
    switch (reason->evidence) {
    case FD_BY_REPLICATED_OPTION:
        return "--replicated says so";
    case FD_BY_TIED_OPTION:
        return "--tied says so";
    case FD_BY_PLACEMENT:
        return fd_format(arena, "its placement along %s is Replicate", dims);
    case FD_BY_OMITTED_DIMS:
        return fd_format(arena, "its own mesh leaves out %s", dims);
    case FD_BY_PLAIN_TENSOR:
        return fd_format(arena, "it is a plain tensor among DTensors, and so whole along %s", dims);
    case FD_BY_DDP:
        return "DDP wraps it";
    case FD_BY_ZERO:
        return "ZeRO gathers it after each step";
    case FD_BY_DATA_PARALLEL_GROUP:
        return "these ranks are one of Megatron's data-parallel groups";
    case FD_BY_MEGATRON:
        return "Megatron's tensor_model_parallel is set on other parameters, and not on it";
    case FD_BY_SAME_GRADIENT:
        return "a collective gives these ranks the same gradient for it";
    case FD_BY_TIED_GRADIENT:
        return "it is tied across pipeline stages, which reduce its gradient";
    case FD_BY_EQUAL_START:
        return "it starts equal on these ranks";
    case FD_BY_NEAR_START:
        return "it is nearly equal on these ranks when first seen";
    case FD_BY_TIED_START:
        break;
    }
    return "it starts equal on two pipeline stages, as a tied weight does";
}

/* `listed` holds the reasons that each row has already. */
static void add_reasons(const fd_param_table *table, fd_replicated *row,
                        const fd_replica_group *group, fd_map *listed) {
    fd_arena *scratch = &table->analysis->scratch;
    for (size_t i = 0; i < group->reasons.count; i++) {
        const fd_replica_reason *reason = &group->reasons.items[i];
        if (!fd_map_put(scratch, listed, fd_mix(fd_hash_string(row->name), fd_reason_key(reason)),
                        1)) {
            row->reason = fd_report_format(table->analysis->report, "%s%s%s", row->reason,
                                           *row->reason ? "; " : "", reason_text(scratch, reason));
        }
    }
}

static void add_group(const fd_param_table *table, fd_replicated *row,
                      const fd_replica_group *group) {
    fd_report *report = table->analysis->report;
    fd_ranks ranks = {0};
    for (size_t i = 0; i < group->copies.count; i++) {
        const fd_param_copy *copy = group->copies.items[i];
        FD_PUSH(&report->arena, ranks, fd_rank_of_copy(copy));
        if (copy->is_outlier) {
            FD_PUSH(&report->arena, row->odd_ranks, fd_rank_of_copy(copy));
            qsort(row->odd_ranks.items, row->odd_ranks.count, sizeof(int64_t), ascending);
        }
    }
    FD_PUSH(&report->arena, row->groups, ranks);

    row->has_drifted |= group->param_differs;
    row->is_trained |= is_trained(group);
    row->is_synchronised &= is_synchronised(&table->analysis->scratch, group);
    add_state(report, row, group);
    add_gaps(report, row, group);
}

/* A tied weight has a row under each of its names. */
static void list_replicated(const fd_param_table *table, fd_map *rows) {
    fd_report *report = table->analysis->report;
    fd_arena *scratch = &table->analysis->scratch;
    fd_map listed = {0};
    fd_map listed_reasons = {0};
    for (size_t i = 0; i < table->groups.count; i++) {
        const fd_replica_group *group = table->groups.items[i];
        for (size_t k = 0; k < group->copies.count; k++) {
            const char *name = group->copies.items[k]->name;
            const uint64_t key = fd_hash_string(name);
            if (fd_map_put(scratch, &listed, fd_mix(key, i), 1)) {
                continue;
            }
            if (!fd_map_get(rows, key)) {
                FD_PUSH(&report->arena, report->replicated,
                        (fd_replicated){.name = fd_report_format(report, "%s", name),
                                        .reason = "",
                                        .since = -1,
                                        .is_synchronised = true});
                fd_map_put(scratch, rows, key, report->replicated.count);
            }
            fd_replicated *row = &report->replicated.items[fd_map_get(rows, key) - 1];
            add_group(table, row, group);
            add_reasons(table, row, group, &listed_reasons);
        }
    }
}

/* Returns the names that several ranks of one stage hold, and that only their values show to be
 * shards. */
static fd_strings list_unreplicated(const fd_param_table *table, const fd_map *rows) {
    fd_report *report = table->analysis->report;
    fd_arena *scratch = &table->analysis->scratch;
    fd_map listed = {0};
    fd_map held = {0};
    fd_strings presumed = {0};
    for (size_t i = 0; i < table->ranks.count; i++) {
        const fd_rank_params *rank_params = table->ranks.items[i];
        for (size_t k = 0; k < rank_params->copies.count; k++) {
            const fd_param_copy *copy = rank_params->copies.items[k];
            const uint64_t name = fd_hash_string(copy->name);
            if (fd_map_get(rows, name)) {
                continue;
            }
            if (!fd_map_put(scratch, &listed, name, 1)) {
                FD_PUSH(&report->arena, report->unreplicated,
                        fd_report_format(report, "%s", copy->name));
            }
            if (!copy->is_declared_shard && !copy->is_expert &&
                fd_map_put(scratch, &held, fd_mix(copy->key, rank_params->stage), 1) &&
                !fd_map_put(scratch, &listed, ~name, 1)) {
                FD_PUSH(scratch, presumed, copy->name);
            }
        }
    }
    return presumed;
}

static void warn_of_rows(fd_report *report, fd_arena *scratch) {
    fd_strings unsynced = {0};
    fd_strings rejoined = {0};
    for (size_t i = 0; i < report->replicated.count; i++) {
        const fd_replicated *row = &report->replicated.items[i];
        if (row->since < 0 && row->is_trained && !row->is_synchronised) {
            FD_PUSH(scratch, unsynced, row->name);
        } else if (row->since >= 0 && !row->has_drifted && !row->drifted_state.count) {
            FD_PUSH(scratch, rejoined, row->name);
        }
    }
    /* Without ops, no collective can be tied to a gradient. */
    if (unsynced.count && !fd_is_light(report)) {
        fd_add_message(
            report, &report->warnings,
            "Nothing synchronises %s over all the ranks that hold a replica. Replicas then agree "
            "only while their ranks compute the very same gradient, and one nondeterministic op "
            "parts them for good. firstdiff.keep_replicas_equal(model, optimizer) prevents that.",
            fd_names_text(scratch, &unsynced));
    }
    if (rejoined.count) {
        fd_add_message(
            report, &report->warnings,
            "The replicas of %s parted, and agree again at the end. That is as it should be if "
            "the job averages or broadcasts its parameters only now and then.",
            fd_names_text(scratch, &rejoined));
    }
}

static void warn_of_local_sgd(const fd_param_table *table) {
    fd_report *report = table->analysis->report;
    for (size_t i = 0; i < table->groups.count; i++) {
        const fd_param_copy *copy = table->groups.items[i]->copies.items[0];
        if (copy->local_sgd_from < copy->rank_params->step) {
            fd_add_message(report, &report->warnings,
                           "From step %" PRId64
                           " the job uses local SGD, whose replicas rightly differ after each "
                           "step, so they were compared only until then. `firstdiff guard` checks "
                           "them each time that they are averaged.",
                           copy->local_sgd_from);
            return;
        }
    }
}

void fd_summarize_params(const fd_param_table *table) {
    fd_report *report = table->analysis->report;
    fd_arena *scratch = &table->analysis->scratch;
    warn_of_local_sgd(table);
    fd_map rows = {0};
    list_replicated(table, &rows);
    const fd_strings presumed = list_unreplicated(table, &rows);
    warn_of_rows(report, scratch);
    if (presumed.count) {
        fd_add_message(
            report, report->replicated.count ? &report->warnings : &report->lacking,
            "Nothing says whether the ranks should agree on %s, and by their values%s they were "
            "taken for shards. If they are replicas, pass --replicated.",
            fd_names_text(scratch, &presumed),
            table->began_late ? ", in a recording that began late," : "");
    }
    for (size_t i = 0; i < table->possible_ties.count; i++) {
        const fd_param_copy *const *tied = table->possible_ties.items[i].copies;
        fd_add_message(report, &report->warnings,
                       "%s on rank %" PRId64 " and %s on rank %" PRId64
                       " start equal, perhaps only because the ranks seed alike. If they are one "
                       "weight, pass --tied %s,%s.",
                       tied[0]->name, fd_rank_of_copy(tied[0]), tied[1]->name,
                       fd_rank_of_copy(tied[1]), tied[0]->name, tied[1]->name);
    }
    if (table->differing_buffers.count) {
        fd_add_message(
            report, &report->warnings,
            "Buffers differ by rank: %s. That is usual for BatchNorm's statistics, but a "
            "checkpoint keeps those of one rank only.",
            fd_names_text(scratch, &table->differing_buffers));
    }
}
