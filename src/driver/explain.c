/* `explain` has no traces and so no loop over steps: it imports the evidence, settles the verdict,
 * and adds hypotheses, the catalogue's before the general ones. */
#include "driver/explain.h"

#include "catalogue/catalogue.h"
#include "import/import.h"

typedef struct explain_request {
    const char *path; /* NULL if `input` is open already */
    fd_input_stream *input;
    const fd_options *options;
    fd_report *report;
    fd_arena scratch;
} explain_request;

static fd_status explain(void *context, fd_error *error) {
    explain_request *request = context;
    fd_report *report = request->report;
    if (request->path) {
        FD_TRY(fd_input_stream_open(request->input, &request->scratch, request->path, error));
    }
    fd_import_result result = {0};
    FD_TRY(fd_import_evidence(request->input, &request->scratch, report, &result, error));
    FD_TRY(fd_consult_catalogue_on_evidence(report, request->options, error));
    /* A packet of ours brings its own verdict and general hypotheses. */
    if (!result.is_own_packet) {
        fd_settle_verdict(report);
        fd_add_general_hypotheses(report, &result);
    }
    return FD_OK;
}

static fd_status run_request(explain_request *request, fd_report **out, fd_error *error) {
    *out = NULL;
    request->report = fd_new_report(FD_ASKED_EXPLAIN);
    if (!request->report) {
        return FD_OUT_OF_MEMORY(error);
    }
    const fd_status status = fd_catch_oom(explain, request, error);
    fd_input_stream_close(request->input);
    fd_arena_free(&request->scratch);
    if (status == FD_OK) {
        *out = request->report;
    } else {
        fd_report_free(request->report);
    }
    return status;
}

fd_status fd_explain_input_stream(fd_input_stream *input, const fd_options *options,
                                  fd_report **out, fd_error *error) {
    return run_request(&(explain_request){.input = input, .options = options}, out, error);
}

fd_status fd_explain(const char *path, const fd_options *options, fd_report **out,
                     fd_error *error) {
    if (!path || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_explain needs a path and a place for the report");
    }
    fd_input_stream input = {0};
    return run_request(&(explain_request){.path = path, .input = &input, .options = options}, out,
                       error);
}
