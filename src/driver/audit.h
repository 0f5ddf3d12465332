#ifndef FD_DRIVER_AUDIT_H
#define FD_DRIVER_AUDIT_H

#include "model/report.h"

/* The report on the logs that an audited job has left in `folder`. `title` is what it calls the
 * job. `failure` is NULL, or how the job ended if it failed: "exited with status 3". */
fd_status fd_report_audit(const char *folder, const char *title, const char *failure,
                          const fd_options *options, fd_report **out, fd_error *error);

#endif
