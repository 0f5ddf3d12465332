/* The sections that the outputs are made of. All of them take a worded report. */
#ifndef FD_REPORT_SECTIONS_H
#define FD_REPORT_SECTIONS_H

#include "base/json_writer.h"
#include "model/imported_evidence.h"
#include "model/report.h"
#include "report/printer.h"

/* One finding, as text. */

void fd_write_finding(fd_printer *printer, const fd_report *report, const fd_finding *finding);
/* Its op and line, within a line. */
void fd_write_finding_place(fd_printer *printer, const fd_finding *finding);
/* Its cause and place, on one line. */
void fd_write_finding_briefly(fd_printer *printer, const fd_finding *finding);
/* "0.25" if it is exact, else "about 0.25" or "under 1e-6". */
void fd_write_relative_error(fd_printer *printer, double error, bool exact);

/* The share of the work that a report rests on. */

/* A clause that goes on from the line about what was compared; nothing if no op was recorded. */
void fd_write_coverage(fd_printer *printer, const fd_report *report);
void fd_json_coverage(fd_json *json, const fd_report *report);

/* What runs that do not hold every op leave out. These write nothing for other runs. */

void fd_write_levels(fd_printer *printer, const fd_report *report);
void fd_json_levels(fd_json *json, const fd_report *report);

/* How two runs were compared at boundaries. These write nothing if they were not. */

void fd_write_boundaries(fd_printer *printer, const fd_report *report);
void fd_json_boundaries(fd_json *json, const fd_report *report);

/* What was compared by token. The first is for `rollouts`; the last two write nothing if none was.
 */

void fd_write_rollouts_verdict(fd_printer *printer, const fd_report *report);
void fd_write_rounding_sources(fd_printer *printer, const fd_report *report);
void fd_write_tokens(fd_printer *printer, const fd_report *report);
void fd_json_tokens(fd_json *json, const fd_report *report);

/* A report's hypotheses, for a person and for a script. */

/* Writes nothing if there are none. */
void fd_write_hypotheses(fd_printer *printer, const fd_report *report);
void fd_json_hypotheses(fd_json *json, const fd_report *report);

/* The part of a report that only `replicas` has: each parameter, its ranks and its drift. */

/* What follows the verdict's word. */
void fd_write_replicas_verdict(fd_printer *printer, const fd_report *report);
void fd_write_replicas(fd_printer *printer, const fd_report *report);
/* `drifted` is written for every question. */
void fd_json_replicas(fd_json *json, const fd_report *report);

/* The parts of a report that only `audit` has. All but the first do nothing for another report. */

void fd_write_audit_verdict(fd_printer *printer, const fd_report *report);
/* A clause that goes on from the line about what was checked. */
void fd_write_audit_counts(fd_printer *printer, const fd_report *report);
void fd_write_unchecked(fd_printer *printer, const fd_report *report);
void fd_json_audit(fd_json *json, const fd_report *report);

/* The parts of a report that only `show --spikes` has. */

/* What follows the verdict's word. */
void fd_write_spikes_verdict(fd_printer *printer, const fd_report *report);
/* Writes nothing for another finding. */
void fd_json_spike(fd_json *json, const fd_finding *finding);

/* The parts of a report that only `explain` has. Each does nothing for another report. */

/* The verdict, and what it was drawn from. Returns whether it wrote them. */
bool fd_write_imported_heading(fd_printer *printer, const fd_report *report);
/* What is observed, inferred and unknown, and the evidence's own limits. */
void fd_write_imported(fd_printer *printer, const fd_report *report);
void fd_json_imported(fd_json *json, const fd_report *report);

/* What the page draws beyond the JSON report, as a second document. Only page/ reads it. */

/* How many of a list's items to show, after its limit has been halved a number of times. */
static inline size_t fd_share_of(size_t count, size_t limit, int halvings) {
    const size_t most = limit >> halvings ? limit >> halvings : 1;
    return count < most ? count : most;
}

fd_status fd_write_view(const fd_report *report, int halvings, FILE *out, fd_error *error);

/* How each kind of output begins. That is how an earlier one is told from a file of the user's, so
 * these never change. */

#define FD_PAGE_OPENING "<!DOCTYPE html>\n<!-- A firstdiff report. -->\n"
#define FD_TIMELINE_OPENING "{\"otherData\": {\"generator\": \"firstdiff\""
#define FD_PACKET_OPENING "This evidence packet was written by firstdiff."

#endif
