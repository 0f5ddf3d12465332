#include "cli/analysis.h"

#include "catalogue/catalogue.h"
#include "cli/folders.h"
#include "cli/signals.h"
#include "cli/terminal.h"
#include "firstdiff/catalogue.h"
#include "model/report.h"

static void on_progress(void *context, uint64_t done, uint64_t total) {
    fd_cli *cli = context;
    /* Signals are held while there are temporary runs, and Ctrl-C should not have to wait. */
    const int number = cli->scratch ? fd_take_signal(cli) : 0;
    if (number) {
        fd_clear_progress(cli);
        fd_remove_scratch(cli);
        fd_die_by(number);
    }
    fd_draw_progress(cli, done, total);
}

fd_status fd_prepare_analysis(fd_cli *cli, const fd_request *request, const char *activity,
                              fd_error *error) {
    cli->options = fd_options_new();
    if (!cli->options) {
        return FD_OUT_OF_MEMORY(error);
    }
    if (request->has_tolerance) {
        FD_TRY(fd_options_tolerance(cli->options, request->tolerance, error));
    }
    if (request->has_offset) {
        fd_options_offset(cli->options, request->offset);
    }
    for (size_t i = 0; i < request->ignore.count; i++) {
        FD_TRY(fd_options_ignore(cli->options, request->ignore.items[i], error));
    }
    const fd_strings catalogues = fd_own_values(cli, request, "catalogue");
    for (size_t i = 0; i < catalogues.count; i++) {
        FD_TRY(fd_options_catalogue(cli->options, catalogues.items[i], error));
    }
    FD_TRY(fd_check_catalogue_variable(error));
    FD_TRY(fd_prepare_outputs(cli, request, error));
    fd_options_progress(cli->options, on_progress, cli);
    fd_begin_progress(cli, activity);
    return FD_OK;
}

fd_status fd_diff_own_runs(fd_cli *cli, const char *const folders[2],
                           const char *const descriptions[2], fd_error *error) {
    FD_TRY(fd_diff(folders[0], folders[1], cli->options, &cli->report, error));
    if (cli->scratch) {
        cli->report->runs[0] = descriptions[0];
        cli->report->runs[1] = descriptions[1];
        fd_remove_scratch(cli);
    }
    return FD_OK;
}

fd_status fd_print_report(fd_cli *cli, bool json, fd_error *error) {
    fd_clear_progress(cli);
    cli->exit_status = (int)fd_report_verdict(cli->report);
    return fd_check_stdout(json
                               ? fd_report_write_json(cli->report, stdout, error)
                               : fd_report_write_text(cli->report, stdout, cli->out.colour, error));
}

fd_status fd_deliver_report(fd_cli *cli, const fd_request *request, fd_error *error) {
    const fd_status printed = fd_print_report(cli, request->json, error);
    FD_TRY(fd_write_outputs(cli, request, error));
    return printed;
}
