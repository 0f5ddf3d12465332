/* The parts of a report that only `explain` has. Each does nothing for another report. */
#ifndef FD_REPORT_TESTIMONY_H
#define FD_REPORT_TESTIMONY_H

#include "base/json_writer.h"
#include "cause/testimony.h"
#include "report/pen.h"

/* The verdict, and what it was drawn from. Returns whether it wrote them. */
bool fd_write_testimony_heading(fd_pen *pen, const fd_report *report);
/* What is observed, inferred and unknown, and the evidence's own limits. */
void fd_write_testimony(fd_pen *pen, const fd_report *report);
void fd_json_testimony(fd_json *json, const fd_report *report);

#endif
