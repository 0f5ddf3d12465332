/* What runs that do not hold every op leave out. These write nothing for other runs. */
#ifndef FD_REPORT_LEVELS_H
#define FD_REPORT_LEVELS_H

#include "base/json_writer.h"
#include "model/report.h"
#include "report/printer.h"

void fd_write_levels(fd_printer *printer, const fd_report *report);
void fd_json_levels(fd_json *json, const fd_report *report);

#endif
