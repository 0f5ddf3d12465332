#include "layouts/omissions.h"

#include "layouts/blame.h"
#include "layouts/course.h"
#include "layouts/scope.h"
#include "replicas/words.h"

void fd_count_boundary(fd_match *match, const fd_boundary *boundary, fd_omissions *left) {
    fd_study *study = match->study;
    fd_boundary_scope *scope = study->report->boundaries;
    scope->by_sketch += boundary->method == FD_BY_SKETCH;
    scope->by_magnitude += boundary->method == FD_BY_MAGNITUDE;
    scope->uncompared += boundary->method == FD_UNCOMPARED;
    left->has_parameters |= boundary->role == FD_PARAMETER && boundary->method != FD_UNCOMPARED;
    if (boundary->is_noise && !study->report->findings.count &&
        !fd_map_put(&study->arena, &study->warned, boundary->key, 1)) {
        FD_PUSH(&study->report->arena, scope->noisy, fd_say(study->report, "%s", boundary->name));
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
    if (!fd_map_put(&study->arena, &study->warned, key, 1)) {
        FD_PUSH(&study->arena, *list, fd_boundary_title(study->report, boundary));
    }
}

void fd_tell_omissions(const fd_match *match, const fd_omissions *left) {
    fd_study *study = match->study;
    fd_report *report = study->report;
    if (left->misfit.count) {
        fd_tell(report, &report->lacking,
                "Some state could not be compared, since it has no fingerprint or its pieces do "
                "not add up to the same size in both runs: %s.",
                fd_names_text(&study->arena, &left->misfit));
    }
    if (left->lone.count) {
        fd_tell(report, &report->warnings, "State that one run lacks is not compared: %s.",
                fd_names_text(&study->arena, &left->lone));
    }
    if (left->by_magnitude.count) {
        fd_tell(report, &report->warnings,
                "Some state is cut into plain tensors, which do not say where they lie, and was "
                "compared by magnitude alone: %s.",
                fd_names_text(&study->arena, &left->by_magnitude));
    }
    if (match->has_loss && !left->has_parameters) {
        fd_tell(report, &report->lacking,
                "No parameter could be compared. Give the modules the same names in both runs, and "
                "call firstdiff.step() where no torch.optim optimizer steps.");
    }
}
