/* `firstdiff races`: one finding for each launch site that is raced with, and each missing wait. */
#include "analysis/analysis.h"
#include "analysis/races/races.h"

typedef struct tally {
    fd_analysis *analysis;
    fd_map findings; /* by fd_race_key; indices, from 1 */
} tally;

static void add_race(void *context, const fd_race *race, uint64_t accesses) {
    tally *found = context;
    fd_report *report = found->analysis->report;
    if (fd_ignores_op(found->analysis->options, race->launch->op->site) ||
        fd_ignores_op(found->analysis->options, race->access->op->site)) {
        return;
    }
    const uint64_t known = fd_map_get(&found->findings, fd_race_key(race));
    if (known) {
        report->findings.items[known - 1].repeats += accesses;
        return;
    }
    fd_finding finding = fd_finding_at(report, FD_CAUSE_RACE, race->access);
    finding.locations[0] = fd_location_of(report, race->access);
    finding.repeats = accesses - 1;
    fd_describe_race(report, race, &finding);
    FD_PUSH(&report->arena, report->findings, finding);
    fd_map_put(&found->analysis->arena, &found->findings, fd_race_key(race),
               report->findings.count);
}

static bool search_step(fd_analysis *analysis, int64_t step, void *context) {
    const fd_run_view *run_view = &analysis->run_views[0];
    for (size_t i = 0; i < run_view->traces.count; i++) {
        fd_find_races(&analysis->walk.scratch, run_view->traces.items[i], step, add_race, context);
    }
    return true;
}

static void search_run(fd_analysis *analysis) {
    fd_each_step(analysis, search_step, &(tally){.analysis = analysis});
}

fd_status fd_races(const char *run, const fd_options *options, fd_report **out, fd_error *error) {
    return fd_run_analysis((const char *const[]){run, NULL}, FD_ASKED_RACES, options, search_run,
                           out, error);
}
