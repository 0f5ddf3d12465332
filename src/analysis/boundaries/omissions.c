#include "analysis/boundaries/omissions.h"

#include "analysis/boundaries/blame.h"
#include "analysis/boundaries/course.h"

#include "model/boundary_scope.h"

void fd_count_boundary(fd_match *match, const fd_boundary *boundary, fd_omissions *left) {
    fd_analysis *analysis = match->analysis;
    fd_boundary_scope *scope = analysis->report->boundaries;
    scope->by_sketch += boundary->method == FD_BY_SKETCH;
    scope->by_magnitude += boundary->method == FD_BY_MAGNITUDE;
    scope->uncompared += boundary->method == FD_UNCOMPARED;
    left->has_parameters |= boundary->role == FD_PARAMETER && boundary->method != FD_UNCOMPARED;
    if (boundary->is_noise && !analysis->report->findings.count &&
        !fd_map_put(&analysis->arena, &analysis->warned, boundary->key, 1)) {
        FD_PUSH(&analysis->report->arena, scope->noisy,
                fd_report_format(analysis->report, "%s", boundary->name));
    }
    const bool is_lone = !boundary->pieces[0].count || !boundary->pieces[1].count;
    if (boundary->method == FD_BY_SKETCH || !fd_is_state(match, boundary) ||
        (boundary->role == FD_LOSS && !is_lone)) {
        return;
    }
    fd_strings *list = boundary->method == FD_BY_MAGNITUDE ? &left->by_magnitude
                       : is_lone                           ? &left->lone
                                                           : &left->misfit;
    const uint64_t key =
        fd_mix(fd_mix(fd_hash_string(boundary->name), boundary->role), (uintptr_t)list);
    if (!fd_map_put(&analysis->arena, &analysis->warned, key, 1)) {
        FD_PUSH(&analysis->arena, *list, fd_boundary_title(analysis->report, boundary));
    }
}

void fd_tell_omissions(const fd_match *match, const fd_omissions *left) {
    fd_analysis *analysis = match->analysis;
    fd_report *report = analysis->report;
    if (left->misfit.count) {
        fd_add_message(
            report, &report->lacking,
            "Some state could not be compared, since it has no fingerprint or its pieces do "
            "not add up to the same size in both runs: %s.",
            fd_names_text(&analysis->arena, &left->misfit));
    }
    if (left->lone.count) {
        fd_add_message(report, &report->warnings, "State that one run lacks is not compared: %s.",
                       fd_names_text(&analysis->arena, &left->lone));
    }
    if (left->by_magnitude.count) {
        fd_add_message(
            report, &report->warnings,
            "Some state is cut into plain tensors, which do not say where they lie, and was "
            "compared by magnitude alone: %s.",
            fd_names_text(&analysis->arena, &left->by_magnitude));
    }
    if (match->has_loss && !left->has_parameters) {
        fd_add_message(
            report, &report->lacking,
            "No parameter could be compared. Give the modules the same names in both runs, and "
            "call firstdiff.step() where no torch.optim optimizer steps.");
    }
}
