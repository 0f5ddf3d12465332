#include "analysis/replicas/table.h"

#include <stdlib.h>

#include "analysis/replicas/words.h"
#include "model/level_scope.h"

static bool has_string(const fd_strings *list, const char *text) {
    for (size_t i = 0; i < list->count; i++) {
        if (fd_equal(list->items[i], text)) {
            return true;
        }
    }
    return false;
}

/* Whether reductions link all the holdings, directly or through each other. */
static bool is_synchronised(fd_arena *scratch, const fd_family *family) {
    const fd_holdings *holdings = &family->holdings;
    bool *is_linked = FD_NEW(scratch, bool, holdings->count);
    fd_map groups = {0};
    size_t linked = 0;
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (size_t i = 0; i < holdings->count; i++) {
            const fd_holding *holding = holdings->items[i];
            bool joins = !linked || holding->gradient_is_received || holding->is_gathered;
            for (size_t k = 0; k < holding->reductions.count; k++) {
                joins |= fd_map_get(&groups, fd_hash_string(holding->reductions.items[k])) != 0;
            }
            if (is_linked[i] || !joins) {
                continue;
            }
            is_linked[i] = has_grown = true;
            linked++;
            for (size_t k = 0; k < holding->reductions.count; k++) {
                fd_map_put(scratch, &groups, fd_hash_string(holding->reductions.items[k]), 1);
            }
        }
    }
    return linked == holdings->count;
}

static bool is_trained(const fd_family *family) {
    for (size_t i = 0; i < family->holdings.count; i++) {
        if (family->holdings.items[i]->is_trained) {
            return true;
        }
    }
    return false;
}

static void add_state(fd_report *report, fd_replicated *row, const fd_family *family) {
    for (size_t i = 0; i < family->drifted_state.count; i++) {
        fd_add_message(report, &row->drifted_state, "%s", family->drifted_state.items[i]);
    }
    const fd_holding *first = family->holdings.items[0];
    for (size_t i = 0; i < first->quantities.count; i++) {
        const fd_quantity *quantity = &first->quantities.items[i];
        if (quantity->role == FD_OPTIMIZER_STATE &&
            !has_string(&row->equal_state, quantity->suffix)) {
            FD_PUSH(&report->arena, row->equal_state,
                    fd_report_format(report, "%s", quantity->suffix));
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

/* Of the families of one name, the row shows the gaps of the first to part, or else of the widest.
 */
static void add_gaps(fd_report *report, fd_replicated *row, const fd_family *family) {
    const double shown = row->gaps.count ? row->gaps.items[row->gaps.count - 1].relative_error : -1;
    if (family->since < 0 || (row->since >= 0 && row->since < family->since) ||
        (row->since == family->since && !(family->last_gap.relative_error > shown))) {
        return;
    }
    row->since = family->since;
    row->gaps.count = 0;
    for (size_t i = 0; i < family->gaps.count; i++) {
        FD_PUSH(&report->arena, row->gaps, family->gaps.items[i]);
    }
    if (row->gaps.count && row->gaps.items[row->gaps.count - 1].step < family->last_gap.step) {
        FD_PUSH(&report->arena, row->gaps, family->last_gap);
    }
}

static int ascending(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static void add_family(const fd_roster *roster, fd_replicated *row, const fd_family *family) {
    fd_report *report = roster->analysis->report;
    fd_ranks ranks = {0};
    for (size_t i = 0; i < family->holdings.count; i++) {
        const fd_holding *holding = family->holdings.items[i];
        FD_PUSH(&report->arena, ranks, fd_holder(holding));
        if (holding->was_outvoted) {
            FD_PUSH(&report->arena, row->odd_ranks, fd_holder(holding));
            qsort(row->odd_ranks.items, row->odd_ranks.count, sizeof(int64_t), ascending);
        }
    }
    FD_PUSH(&report->arena, row->groups, ranks);
    for (size_t i = 0; i < family->reasons.count; i++) {
        if (!strstr(row->reason, family->reasons.items[i])) {
            row->reason = fd_report_format(report, "%s%s%s", row->reason, *row->reason ? "; " : "",
                                           family->reasons.items[i]);
        }
    }
    row->has_drifted |= family->is_apart;
    row->is_trained |= is_trained(family);
    row->is_synchronised &= is_synchronised(&roster->analysis->walk.scratch, family);
    add_state(report, row, family);
    add_gaps(report, row, family);
}

/* A tied weight has a row under each of its names. */
static void list_replicated(const fd_roster *roster, fd_map *rows) {
    fd_report *report = roster->analysis->report;
    fd_arena *scratch = &roster->analysis->walk.scratch;
    fd_map listed = {0};
    for (size_t i = 0; i < roster->families.count; i++) {
        const fd_family *family = roster->families.items[i];
        for (size_t k = 0; k < family->holdings.count; k++) {
            const char *name = family->holdings.items[k]->name;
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
            add_family(roster, &report->replicated.items[fd_map_get(rows, key) - 1], family);
        }
    }
}

/* Returns the names that several ranks of one stage hold, and that only their values show to be
 * shards. */
static fd_strings list_unreplicated(const fd_roster *roster, const fd_map *rows) {
    fd_report *report = roster->analysis->report;
    fd_arena *scratch = &roster->analysis->walk.scratch;
    fd_map listed = {0};
    fd_map holders = {0};
    fd_strings presumed = {0};
    for (size_t i = 0; i < roster->members.count; i++) {
        const fd_member *member = roster->members.items[i];
        for (size_t k = 0; k < member->holdings.count; k++) {
            const fd_holding *holding = member->holdings.items[k];
            const uint64_t name = fd_hash_string(holding->name);
            if (fd_map_get(rows, name)) {
                continue;
            }
            if (!fd_map_put(scratch, &listed, name, 1)) {
                FD_PUSH(&report->arena, report->unreplicated,
                        fd_report_format(report, "%s", holding->name));
            }
            if (!holding->is_declared_shard && !fd_is_expert(holding) &&
                fd_map_put(scratch, &holders, fd_mix(holding->key, member->stage), 1) &&
                !fd_map_put(scratch, &listed, ~name, 1)) {
                FD_PUSH(scratch, presumed, holding->name);
            }
        }
    }
    return presumed;
}

static void warn_of_rows(fd_report *report, fd_arena *scratch) {
    fd_strings unguarded = {0};
    fd_strings healed = {0};
    for (size_t i = 0; i < report->replicated.count; i++) {
        const fd_replicated *row = &report->replicated.items[i];
        if (row->since < 0 && row->is_trained && !row->is_synchronised) {
            FD_PUSH(scratch, unguarded, row->name);
        } else if (row->since >= 0 && !row->has_drifted && !row->drifted_state.count) {
            FD_PUSH(scratch, healed, row->name);
        }
    }
    /* Without ops, no collective can be tied to a gradient. */
    if (unguarded.count && !fd_is_light(report)) {
        fd_add_message(
            report, &report->warnings,
            "Nothing synchronises %s over all the ranks that hold a replica. Replicas then agree "
            "only while their ranks compute the very same gradient, and one nondeterministic op "
            "parts them for good. firstdiff.keep_replicas_equal(model, optimizer) prevents that.",
            fd_names_text(scratch, &unguarded));
    }
    if (healed.count) {
        fd_add_message(
            report, &report->warnings,
            "The replicas of %s parted, and agree again at the end. That is as it should be if "
            "the job averages or broadcasts its parameters only now and then.",
            fd_names_text(scratch, &healed));
    }
}

void fd_tabulate(const fd_roster *roster) {
    fd_report *report = roster->analysis->report;
    fd_arena *scratch = &roster->analysis->walk.scratch;
    fd_map rows = {0};
    list_replicated(roster, &rows);
    const fd_strings presumed = list_unreplicated(roster, &rows);
    warn_of_rows(report, scratch);
    if (presumed.count) {
        fd_add_message(
            report, report->replicated.count ? &report->warnings : &report->lacking,
            "Nothing says whether the ranks should agree on %s, and by their values%s they were "
            "taken for shards. If they are replicas, pass --replicated.",
            fd_names_text(scratch, &presumed),
            roster->began_late ? ", in a recording that began late," : "");
    }
    for (size_t i = 0; i < roster->doubted_ties.count; i++) {
        fd_add_message(report, &report->warnings, "%s", roster->doubted_ties.items[i]);
    }
    if (roster->differing_buffers.count) {
        fd_add_message(
            report, &report->warnings,
            "Buffers differ by rank: %s. That is usual for BatchNorm's statistics, but a "
            "checkpoint keeps those of one rank only.",
            fd_names_text(scratch, &roster->differing_buffers));
    }
}
