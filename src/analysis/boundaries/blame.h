/* Says why the first boundary that differs does. */
#ifndef FD_ANALYSIS_BOUNDARIES_BLAME_H
#define FD_ANALYSIS_BOUNDARIES_BLAME_H

#include "analysis/boundaries/lineage.h"

/* What the rules know, and the finding that the first one to apply writes. */
typedef struct fd_diagnosis {
    fd_match *match;
    fd_report *report;
    const fd_boundaries *all;
    const fd_boundary *boundary;
    double bar;
    int odd;         /* the run that is held to have gone wrong */
    fd_map agreeing; /* by the address of a mark; indices into `all`, from 1 */
    fd_lineage lineages[2];
    bool knows_rank;
    bool may_be_rounding; /* nothing explains it, and an op in between can turn rounding into it */
    const fd_node *at;
    fd_finding finding;
} fd_diagnosis;

/* blame.c: a boundary differs if its error is above `bar`. */
fd_diagnosis fd_blame_boundary(fd_match *match, const fd_boundaries *all,
                               const fd_boundary *boundary, double bar);
/* For the rules. Starts the finding at an op of either run, beside the other run's mark. */
void fd_accuse(fd_diagnosis *the, fd_cause cause, fd_confidence confidence, const fd_node *node);
/* "the gradient of up.weight" */
const char *fd_boundary_title(fd_report *report, const fd_boundary *boundary);
/* "with norm 1.5 against 3" */
const char *fd_sizes_text(fd_report *report, const fd_boundary *boundary);
/* The op that made the value in the odd run, or else its mark. */
const fd_node *fd_last_writer(const fd_diagnosis *the);

static inline const char *fd_diagnosis_title(const fd_diagnosis *the) {
    return fd_boundary_title(the->report, the->boundary);
}

static inline const char *fd_diagnosis_sizes(const fd_diagnosis *the) {
    return fd_sizes_text(the->report, the->boundary);
}

/* rules_at_start.c: returns whether one of them applies. */
bool fd_blame_start(fd_diagnosis *the);

/* rules.c: one of them always applies. */
void fd_apply_rules(fd_diagnosis *the);

/* settings.c: fills the finding, and returns true, if the optimizers' settings differ. */
bool fd_blame_settings(fd_match *match, int64_t step, fd_finding *finding);
/* The largest of the step, or 0. */
double fd_learning_rate(fd_match *match, int64_t step);

#endif
