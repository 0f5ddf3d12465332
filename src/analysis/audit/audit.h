/* `audit` has no traces. Each process does its ops again, and logs what it measures as lines of
 * JSON, which docs/internals/audit.md lists. This judges those measurements. */
#ifndef FD_ANALYSIS_AUDIT_AUDIT_H
#define FD_ANALYSIS_AUDIT_AUDIT_H

#include "base/json_reader.h"
#include "model/audit.h"
#include "model/report.h"

/* For the job, which calls these two through python/firstdiff/_audit/bridge.py. */

typedef enum fd_audit_trait {
    FD_AUDIT_HAS_NO_TWIN = 1,
    FD_AUDIT_COMMUNICATES = 2,
    FD_AUDIT_QUANTIZES = 4,
    FD_AUDIT_MULTIPLIES_MATRICES = 8,
    FD_AUDIT_CONVERTS = 16,
    FD_AUDIT_ALLOCATES = 32,
    FD_AUDIT_UNSCALES = 64,
    FD_AUDIT_IS_GENERATED = 128
} fd_audit_trait;

FD_API unsigned fd_audit_traits(const char *op);
/* What a measurement makes: 0 for nothing, FD_AUDIT_WARNING, or a higher number for each type of
 * finding. The job then measures more, logs it, and saves the call of a finding. */
enum { FD_AUDIT_WARNING = 1 };
FD_API int fd_audit_suspicion(const char *line);

/* What one measurement shows. */
typedef struct fd_audit_result {
    fd_finding_type type;   /* FD_QUOTED if nothing */
    fd_remark_type excuse;  /* if it is set, this is only a warning, for that reason */
    bool needs_loss_scaler; /* a job that has one is excused */
    fd_confidence confidence;
    fd_size size;
    double relative_error;
    fd_audit_details details;
} fd_audit_result;

/* Its strings are the measurement's, or in `arena`. */
fd_audit_result fd_judge_measurement(fd_arena *arena, const fd_json_node *measurement);

/* Fills the report from the logs in a folder, all but its verdict. Call it under fd_catch_oom. */
fd_status fd_read_audit(fd_report *report, const char *folder, fd_error *error);

#endif
