/* A report's hypotheses, for a person and for a script. */
#ifndef FD_REPORT_HYPOTHESES_H
#define FD_REPORT_HYPOTHESES_H

#include "base/json_writer.h"
#include "model/report.h"
#include "report/printer.h"

/* Writes nothing if there are none. */
void fd_write_hypotheses(fd_printer *printer, const fd_report *report);
void fd_json_hypotheses(fd_json *json, const fd_report *report);

#endif
