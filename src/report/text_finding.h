/* One finding, as text. */
#ifndef FD_REPORT_TEXT_FINDING_H
#define FD_REPORT_TEXT_FINDING_H

#include "model/report.h"
#include "report/printer.h"

void fd_write_finding(fd_printer *printer, const fd_report *report, const fd_finding *finding);
/* Its cause and place, on one line. */
void fd_write_finding_briefly(fd_printer *printer, const fd_finding *finding);
/* "0.25" if it is exact, else "about 0.25" or "under 1e-6". */
void fd_write_relative_error(fd_printer *printer, double error, bool exact);

#endif
