/* What may be behind imported findings in any job, the likeliest first. The evidence seldom shows
 * where a difference was born, so each hypothesis comes with one experiment that would settle it.
 * A difference of the size of rounding puts another order of summation before the other
 * explanations of an upstream finding; one of unknown size puts it last. */
#include "import/import.h"

enum { MOST_FINDINGS = 4 }; /* that get a hypothesis each; a longer list goes unread */

static void propose(fd_report *report, const char *summary, const char *test) {
    FD_PUSH(&report->arena, report->hypotheses,
            (fd_hypothesis){.summary = fd_report_format(report, "Unproven: %s.", summary),
                            .test = test,
                            .source = "",
                            .workaround = ""});
}

static void propose_other_order(fd_report *report) {
    propose(
        report,
        "a kernel or a collective adds in another order in each run, which changes the rounding",
        "Rerun both with torch.use_deterministic_algorithms(True) on the same hardware: the "
        "difference goes if this is it.");
}

static void propose_other_schedule(fd_report *report) {
    propose(report,
            "the runs schedule their work differently, and the result depends on the order, "
            "as it does in a race or a regrouped sum",
            "Rerun both with the same bucket and overlap settings, and with "
            "CUDA_LAUNCH_BLOCKING=1: the difference goes if this is it.");
}

/* A finding that has a cause of its own is tested by following its advice. */
static void propose_own_cause(fd_report *report, const fd_finding *finding) {
    static const char *const claims[] = {
        [FD_CAUSE_UNINITIALIZED] = "leaves memory unwritten that is later read",
        [FD_CAUSE_RANDOM] = "draws from a generator that is in another state in each run",
        [FD_CAUSE_INPUT] = "is handed other data in each run",
        [FD_CAUSE_ARGUMENT] = "gets another argument, dtype or shape from a setting that differs",
        [FD_CAUSE_CODE_PATH] = "is on a branch that only one run takes",
        [FD_CAUSE_OPERATOR] = "is not deterministic, or runs another kernel or on faulty hardware"};
    if (finding->cause < FD_COUNT(claims) && claims[finding->cause]) {
        const fd_location *location = finding->locations[finding->locations[0] ? 0 : 1];
        propose(report, fd_report_format(report, "%s %s", location->op, claims[finding->cause]),
                "");
        report->hypotheses.items[report->hypotheses.count - 1].test_of = finding;
    }
}

void fd_add_general_hypotheses(fd_report *report, const fd_import_result *result) {
    if (result->is_reordered && report->findings.count &&
        report->findings.items[0].cause == FD_CAUSE_UPSTREAM) {
        propose_other_schedule(report);
    }
    const fd_finding *upstream = NULL;
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        upstream = finding->cause == FD_CAUSE_UPSTREAM ? finding : upstream;
        if (i < MOST_FINDINGS) {
            propose_own_cause(report, finding);
        }
    }
    if (upstream && upstream->size == FD_ROUNDING) {
        propose_other_order(report);
    }
    if (report->findings.count && result->setups_differ) {
        propose(report, "the runs differ in configuration or code, and so compute different things",
                "Launch both with run 1's command, configuration and source: the difference goes "
                "if this is it.");
    }
    if (upstream && upstream->size != FD_ROUNDING) {
        propose(report,
                "the job does not repeat itself, because of a race, an unseeded draw or faulty "
                "hardware before the observed call",
                "Run `firstdiff check -- COMMAND` on each run's command: it names the op if the "
                "job differs from itself.");
        propose(report, "the runs start from other weights, seeds or data",
                "Record the first step of each with `firstdiff record --steps 0:1`, and compare "
                "them with `firstdiff diff`.");
    }
    if (upstream && upstream->size == FD_SIZE_UNKNOWN) {
        propose_other_order(report);
    }
}
