/* The parts of a report that only `explain` has. Each does nothing for another report. */
#ifndef FD_REPORT_IMPORTED_H
#define FD_REPORT_IMPORTED_H

#include "base/json_writer.h"
#include "model/imported_evidence.h"
#include "report/printer.h"

/* The verdict, and what it was drawn from. Returns whether it wrote them. */
bool fd_write_imported_heading(fd_printer *printer, const fd_report *report);
/* What is observed, inferred and unknown, and the evidence's own limits. */
void fd_write_imported(fd_printer *printer, const fd_report *report);
void fd_json_imported(fd_json *json, const fd_report *report);

#endif
