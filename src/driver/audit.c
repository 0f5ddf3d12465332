/* `audit` has no traces and so no loop over steps: it reads the job's measurements, says what they
 * lack, and settles the verdict. */
#include "driver/audit.h"

#include "analysis/audit/audit.h"
#include "catalogue/catalogue.h"

typedef struct audit_request {
    const char *folder;
    const char *title;
    const char *failure;
    const fd_options *options;
    fd_report *report;
} audit_request;

static fd_status audit(void *context, fd_error *error) {
    const audit_request *request = context;
    fd_report *report = request->report;
    report->runs[0] = fd_report_format(report, "%s", request->title);
    report->runs[1] = "";
    FD_TRY(fd_read_audit(report, request->folder, error));
    if (request->failure) {
        fd_add_message(report, &report->lacking, "The job %s, so it was checked only that far.",
                       request->failure);
    }
    if (!report->ops && !report->audit->sampled && !report->lacking.count) {
        fd_add_message(report, &report->lacking,
                       "No op was checked. The job may run none in the steps of --steps, replace "
                       "PYTHONPATH, give Python -I, -E or -S, or train in a container or on "
                       "another host.");
    }
    fd_settle_verdict(report);
    return fd_consult_catalogue_on_evidence(report, request->options, error);
}

fd_status fd_report_audit(const char *folder, const char *title, const char *failure,
                          const fd_options *options, fd_report **out, fd_error *error) {
    audit_request request = {folder, title, failure, options, fd_new_report(FD_ASKED_AUDIT)};
    const fd_status status =
        request.report ? fd_catch_oom(audit, &request, error) : FD_OUT_OF_MEMORY(error);
    if (status != FD_OK) {
        fd_report_free(request.report);
    }
    *out = status == FD_OK ? request.report : NULL;
    return status;
}
