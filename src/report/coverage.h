/* The share of the work that a report rests on. */
#ifndef FD_REPORT_COVERAGE_H
#define FD_REPORT_COVERAGE_H

#include "base/json_writer.h"
#include "model/report.h"
#include "report/printer.h"

/* A clause that goes on from the line about what was compared; nothing if no op was recorded. */
void fd_write_coverage(fd_printer *printer, const fd_report *report);
void fd_json_coverage(fd_json *json, const fd_report *report);

#endif
