#include "analysis/ops/resume.h"

#include "align/offset.h"

enum { MOST_NAMES_LISTED = 3 };

/* FD_NO_REMARK if the resumed run has all state of this role. */
static fd_remark lost_state(fd_analysis *analysis, fd_rank_trace *resumed, int64_t step,
                            fd_role role) {
    fd_arena *scratch = &analysis->walk.scratch;
    const fd_strings names = fd_unrestored_state(scratch, resumed, step, role);
    if (!names.count) {
        return (fd_remark){.type = FD_NO_REMARK};
    }
    fd_text list = {.arena = scratch};
    for (size_t i = 0; i < names.count && i < MOST_NAMES_LISTED; i++) {
        fd_append(&list, "%s%s", i ? ", " : "", names.items[i]);
    }
    const size_t unlisted = names.count > MOST_NAMES_LISTED ? names.count - MOST_NAMES_LISTED : 0;
    return (fd_remark){.type =
                           role == FD_BUFFER ? FD_NOTE_LOST_BUFFERS : FD_NOTE_LOST_OPTIMIZER_STATE,
                       .side = resumed->run_view->side,
                       .numbers = {(int64_t)unlisted},
                       .names = {fd_report_format(analysis->report, "%s", fd_text_string(&list))}};
}

void fd_line_up_steps(fd_analysis *analysis, fd_rank_trace *trace_a, bool may_use_option,
                      fd_resume *resume) {
    fd_rank_trace *trace_b = trace_a->partner;
    int64_t offset = analysis->options->offset;
    if (!analysis->options->has_offset || !may_use_option) {
        offset = fd_find_offset(&analysis->walk.scratch, trace_a, trace_b);
        offset = offset ? offset : -fd_find_offset(&analysis->walk.scratch, trace_b, trace_a);
    }
    /* A graph holds its step number, so those loaded before the shift must be dropped. */
    fd_run_view_close(&analysis->run_views[0]);
    fd_run_view_close(&analysis->run_views[1]);
    analysis->run_views[1].shift = offset;
    if (offset) {
        fd_rank_trace *resumed = offset > 0 ? trace_b : trace_a;
        analysis->report->offset = offset;
        resume->step = resumed->process->steps.items[0].number + resumed->run_view->shift;
        resume->lost_optimizer_state =
            lost_state(analysis, resumed, resume->step, FD_OPTIMIZER_STATE);
        resume->lost_buffers = lost_state(analysis, resumed, resume->step, FD_BUFFER);
    }
}

/* State that was not restored is made anew, by other ops or from other data, in the first step. */
static void report_lost_state(fd_report *report, int64_t step, fd_remark lost) {
    if (lost.type == FD_NO_REMARK) {
        return;
    }
    const bool is_optimizers = lost.type == FD_NOTE_LOST_OPTIMIZER_STATE;
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        const bool is_made_anew =
            finding->cause == FD_CAUSE_CODE_PATH || finding->cause == FD_CAUSE_INPUT;
        if (finding->step == step && is_made_anew &&
            (finding->phase == FD_OPTIMIZER) == is_optimizers) {
            fd_add_note(report, finding, lost);
            finding->advice.type =
                is_optimizers ? FD_ADVICE_SAVE_OPTIMIZER_STATE : FD_ADVICE_SAVE_BUFFERS;
            return;
        }
    }
    fd_warn_of_finding(report, lost, &(fd_finding){.step = step});
}

void fd_report_resume(fd_report *report, const fd_resume *resume) {
    report_lost_state(report, resume->step, resume->lost_optimizer_state);
    report_lost_state(report, resume->step, resume->lost_buffers);
}
