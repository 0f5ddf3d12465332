/* How two runs were compared at boundaries. These write nothing if they were not. */
#ifndef FD_REPORT_BOUNDARIES_H
#define FD_REPORT_BOUNDARIES_H

#include "base/json_writer.h"
#include "cause/diagnosis.h"
#include "report/pen.h"

void fd_write_boundaries(fd_pen *pen, const fd_report *report);
void fd_json_boundaries(fd_json *json, const fd_report *report);

#endif
