/* Matches a report's findings against known issues. Call these under fd_catch_oom. */
#ifndef FD_CATALOGUE_CATALOGUE_H
#define FD_CATALOGUE_CATALOGUE_H

#include "catalogue/known_issue.h"
#include "trace/model.h"

/* Appends to the report's hypotheses each entry that fits one of its findings, the best fit first.
 * `environment` has the attributes that hold for all findings: versions and settings. */
fd_status fd_consult_catalogue(fd_report *report, const fd_options *options,
                               const fd_attributes *environment, fd_error *error);

/* The same, with the versions and settings that the runs recorded. The second may be empty. */
fd_status fd_consult_catalogue_on_runs(fd_report *report, const fd_options *options,
                                       const fd_run runs[2], fd_error *error);

/* The same, with the environments that imported evidence gave. An entry that the report has
 * already, as a packet of ours may, is not added again. */
fd_status fd_consult_catalogue_on_evidence(fd_report *report, const fd_options *options,
                                           fd_error *error);

/* Fails as consulting would for the files that the environment names, before any long work. */
fd_status fd_check_catalogue_variable(fd_error *error);

#endif
