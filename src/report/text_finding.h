/* One finding, as text. */
#ifndef FD_REPORT_TEXT_FINDING_H
#define FD_REPORT_TEXT_FINDING_H

#include "cause/diagnosis.h"
#include "report/pen.h"

void fd_write_finding(fd_pen *pen, const fd_report *report, const fd_finding *finding);
/* Its cause and place, on one line. */
void fd_write_finding_briefly(fd_pen *pen, const fd_finding *finding);
/* "0.25" if it is exact, else "about 0.25" or "under 1e-6". */
void fd_write_relative_error(fd_pen *pen, double error, bool exact);

#endif
