#include "analysis/ops/resume.h"

#include "align/offset.h"

enum { MOST_NAMES_LISTED = 3 };

static const char *lost_state(fd_analysis *analysis, fd_rank_trace *resumed, int64_t step,
                              fd_role role) {
    fd_arena *scratch = &analysis->walk.scratch;
    const fd_strings names = fd_unrestored_state(scratch, resumed, step, role);
    if (!names.count) {
        return NULL;
    }
    fd_text list = {.arena = scratch};
    for (size_t i = 0; i < names.count && i < MOST_NAMES_LISTED; i++) {
        fd_append(&list, "%s%s", i ? ", " : "", names.items[i]);
    }
    if (names.count > MOST_NAMES_LISTED) {
        fd_append(&list, " and %zu more", names.count - MOST_NAMES_LISTED);
    }
    return fd_report_format(
        analysis->report, "Run %s resumed without %s: %s.", fd_run_name(resumed->run_view->side),
        role == FD_BUFFER ? "these buffers" : "this optimizer state", fd_text_string(&list));
}

void fd_line_up_steps(fd_analysis *analysis, fd_rank_trace *trace_a, bool may_use_option,
                      fd_resume *resume) {
    fd_rank_trace *trace_b = trace_a->partner;
    int64_t offset = analysis->options->offset;
    if (!analysis->options->has_offset || !may_use_option) {
        offset = fd_find_offset(&analysis->walk.scratch, trace_a, trace_b);
        offset = offset ? offset : -fd_find_offset(&analysis->walk.scratch, trace_b, trace_a);
    }
    /* Pages know their numbers, so those loaded before the shift must go. */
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

static void attach(fd_report *report, int64_t step, const char *sentence, bool is_optimizers) {
    for (size_t i = 0; sentence && i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        const bool is_made_anew =
            finding->cause == FD_CAUSE_CODE_PATH || finding->cause == FD_CAUSE_INPUT;
        if (finding->step == step && is_made_anew &&
            (finding->phase == FD_OPTIMIZER) == is_optimizers) {
            fd_add_quoted_note(report, finding, "%s", sentence);
            finding->text.next =
                is_optimizers
                    ? "Save the optimizer's state_dict() with the checkpoint, and load it on "
                      "resuming."
                    : "Save the model's whole state_dict(), and make those buffers persistent.";
            return;
        }
    }
    if (sentence) {
        fd_add_message(report, &report->warnings, "%s", sentence);
    }
}

void fd_report_resume(fd_report *report, const fd_resume *resume) {
    attach(report, resume->step, resume->lost_optimizer_state, true);
    attach(report, resume->step, resume->lost_buffers, false);
}
