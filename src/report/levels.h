/* What runs that do not hold every op leave out. These write nothing for other runs. */
#ifndef FD_REPORT_LEVELS_H
#define FD_REPORT_LEVELS_H

#include "base/json_writer.h"
#include "cause/diagnosis.h"
#include "report/pen.h"

void fd_write_levels(fd_pen *pen, const fd_report *report);
void fd_json_levels(fd_json *json, const fd_report *report);

#endif
