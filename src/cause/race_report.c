/* `firstdiff races`: one finding for each launch site that is raced with, and each missing wait. */
#include "cause/races.h"
#include "cause/study.h"

typedef struct tally {
    fd_study *study;
    fd_map findings; /* by fd_race_key; indices, from 1 */
} tally;

static void add_race(void *context, const fd_race *race, uint64_t accesses) {
    tally *found = context;
    fd_report *report = found->study->report;
    if (fd_ignores_op(found->study->options, race->launch->op->site) ||
        fd_ignores_op(found->study->options, race->access->op->site)) {
        return;
    }
    const uint64_t known = fd_map_get(&found->findings, fd_race_key(race));
    if (known) {
        report->findings.items[known - 1].repeats += accesses;
        return;
    }
    fd_finding finding = fd_finding_at(report, FD_CAUSE_RACE, race->access);
    finding.spots[0] = fd_spot_of(report, race->access);
    finding.repeats = accesses - 1;
    fd_describe_race(report, race, &finding);
    FD_PUSH(&report->arena, report->findings, finding);
    fd_map_put(&found->study->arena, &found->findings, fd_race_key(race), report->findings.count);
}

static bool search_step(fd_study *study, int64_t step, void *context) {
    const fd_cohort *cohort = &study->cohorts[0];
    for (size_t i = 0; i < cohort->tracks.count; i++) {
        fd_find_races(&study->walk.scratch, cohort->tracks.items[i], step, add_race, context);
    }
    return true;
}

static void search_run(fd_study *study) {
    fd_each_step(study, search_step, &(tally){.study = study});
}

fd_status fd_races(const char *run, const fd_options *options, fd_report **out, fd_error *error) {
    return fd_run_study((const char *const[]){run, NULL}, FD_ASKED_RACES, options, search_run, out,
                        error);
}
