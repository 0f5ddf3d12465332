/* The part of a report that only `replicas` has: each parameter, its ranks and its drift. */
#ifndef FD_REPORT_REPLICAS_H
#define FD_REPORT_REPLICAS_H

#include "base/json_writer.h"
#include "model/report.h"
#include "report/printer.h"

/* What follows the verdict's word. */
void fd_write_replicas_verdict(fd_printer *printer, const fd_report *report);
void fd_write_replicas(fd_printer *printer, const fd_report *report);
/* `drifted` is written for every question. */
void fd_json_replicas(fd_json *json, const fd_report *report);

#endif
