/* How two runs were compared at boundaries. These write nothing if they were not. */
#ifndef FD_REPORT_BOUNDARIES_H
#define FD_REPORT_BOUNDARIES_H

#include "base/json_writer.h"
#include "model/report.h"
#include "report/printer.h"

void fd_write_boundaries(fd_printer *printer, const fd_report *report);
void fd_json_boundaries(fd_json *json, const fd_report *report);

#endif
