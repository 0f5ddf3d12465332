/* The two searches of a run for races. `diff` warns of those that changed no value, and `firstdiff
 * races` makes one finding for each launch site that is raced with, and each missing wait. */
#include "analysis/analysis.h"
#include "analysis/races/races.h"
#include "base/hash.h"
#include "model/location.h"

/* The search for warnings takes all steps until it has been through so many ops. */
enum { MOST_OPS_SEARCHED = 2000000 };

typedef struct warning_search {
    fd_analysis *analysis;
    fd_race_warnings *warnings;
} warning_search;

static const char *shared_memory_text(fd_finding_type type) {
    if (type == FD_COLLECTIVE_RACE) {
        return "a buffer of the collective launched";
    }
    return type == FD_STREAM_RACE ? "a buffer that another stream uses"
                                  : "freed memory that another stream uses";
}

static void add_warning(void *context, const fd_race *race, uint64_t accesses) {
    (void)accesses;
    const warning_search *search = context;
    fd_analysis *analysis = search->analysis;
    fd_report *report = analysis->report;
    const int side = fd_side_of(race->later);
    const uint64_t key = fd_race_key(race);
    if (!fd_map_put(&analysis->arena, &analysis->warned, fd_mix(key, (uint64_t)side), 1)) {
        const char *text =
            fd_report_format(report,
                             "Run %s has a race that was not seen to change a value: %s uses %s at "
                             "%s. `firstdiff races` says more.",
                             fd_run_name(side), fd_place_text(report, race->later),
                             shared_memory_text(race->type), fd_place_text(report, race->earlier));
        FD_PUSH(&analysis->arena, search->warnings->all, (fd_race_warning){key, text});
    }
}

/* A race repeats with its step. So once the search has taken a while, it keeps to steps of a shape
 * that it has not met. */
bool fd_collect_race_warnings(fd_analysis *analysis, fd_race_warnings *warnings,
                              fd_rank_trace *trace, int64_t step) {
    const fd_step_entry *entry = fd_step_entry_of(trace, step);
    const fd_summary *summary = &entry->summary;
    if (!summary->visible_launches && !summary->streams && summary->ending != FD_CUT) {
        return false;
    }
    const uint64_t shape =
        fd_mix(fd_mix(fd_mix(trace->run_view->side, entry->op_count), summary->visible_launches),
               summary->streams);
    const bool is_new = !fd_map_put(&analysis->arena, &warnings->searched_shapes, shape, 1);
    if (!is_new && warnings->searched_ops >= MOST_OPS_SEARCHED) {
        return false;
    }
    warnings->searched_ops += entry->op_count;
    fd_find_races(&analysis->scratch, trace, step, add_warning,
                  &(warning_search){analysis, warnings});
    return entry->op_count > 0;
}

typedef struct race_search {
    fd_analysis *analysis;
    fd_map findings; /* by fd_race_key; indices, from 1 */
} race_search;

static void add_race(void *context, const fd_race *race, uint64_t accesses) {
    race_search *search = context;
    fd_report *report = search->analysis->report;
    if (fd_ignores_op(search->analysis->options, race->earlier->op->site) ||
        fd_ignores_op(search->analysis->options, race->later->op->site)) {
        return;
    }
    const uint64_t known = fd_map_get(&search->findings, fd_race_key(race));
    if (known) {
        report->findings.items[known - 1].repeats += accesses;
        return;
    }
    fd_finding finding = fd_new_finding(report, race->type, race->later);
    finding.locations[0] = fd_location_of(report, race->later);
    finding.repeats = accesses - 1;
    fd_add_race_details(report, race, &finding);
    FD_PUSH(&report->arena, report->findings, finding);
    fd_map_put(&search->analysis->arena, &search->findings, fd_race_key(race),
               report->findings.count);
}

static void *start(fd_analysis *analysis) {
    return fd_copy(&analysis->arena, &(race_search){.analysis = analysis}, sizeof(race_search));
}

static fd_step_outcome search_step(void *context, int64_t step) {
    race_search *search = context;
    fd_run_view *run_view = &search->analysis->run_views[0];
    fd_verify_all_ranks(run_view, step);
    for (size_t i = 0; i < run_view->traces.count; i++) {
        fd_find_races(&search->analysis->scratch, run_view->traces.items[i], step, add_race,
                      search);
        fd_run_view_shrink(run_view, NULL);
    }
    return FD_STEP_DONE;
}

const fd_comparer fd_race_comparer = {.pairing = FD_ONE_RUN, .start = start, .step = search_step};
