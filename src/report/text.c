/* The report for a person: the verdict, the findings, and then what surrounds them. Every list has
 * a cap, so that the first finding stays on the screen; the JSON report has them whole. */
#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "model/names.h"
#include "model/scope.h"
#include "report/sections.h"
#include "report/wording/wording.h"

enum {
    MOST_FULL_FINDINGS = 4,
    MOST_FINDINGS = 12,
    MOST_ROUNDING_PLACES = 3,
    MOST_ENV_DIFFS = 8,
    MOST_SENTENCES = 8,
    VALUE_BYTES = 120
};

static bool are_all_certain(const fd_report *report) {
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        if (finding->confidence != FD_HIGH && finding->kind != FD_KIND_ROUNDING) {
            return false;
        }
    }
    return true;
}

static size_t count_kind(const fd_report *report, fd_finding_kind kind) {
    size_t count = 0;
    for (size_t i = 0; i < report->findings.count; i++) {
        count += report->findings.items[i].kind == kind;
    }
    return count;
}

/* The report must have a finding. */
static const fd_finding *first_of_gravest_kind(const fd_report *report) {
    const fd_finding *first = report->findings.items;
    for (size_t i = 1; i < report->findings.count; i++) {
        first = report->findings.items[i].kind > first->kind ? &report->findings.items[i] : first;
    }
    return first;
}

/* Rounding is only a line, unless it is all that there is and makes the runs diverge. */
static bool folds_rounding(const fd_report *report) {
    return report->has_auto_tolerance ||
           count_kind(report, FD_KIND_ROUNDING) < report->findings.count;
}

static void write_first_difference(fd_printer *printer, const fd_report *report) {
    const size_t folded = folds_rounding(report) ? count_kind(report, FD_KIND_ROUNDING) : 0;
    const fd_finding *first = folded ? first_of_gravest_kind(report) : report->findings.items;
    fd_write(printer, FD_BOLD, "the runs first differ%s at step %" PRId64,
             folded ? " by more than rounding" : "", first->step);
    if (report->findings.count - folded > 1) {
        fd_write(printer, FD_BOLD, ", and %s %zu independent origins",
                 are_all_certain(report) ? "have" : "may have", report->findings.count - folded);
    }
    if (fd_difference_of(report) == FD_KIND_ROUNDING) {
        fd_write(printer, FD_BOLD, ", by rounding alone");
    }
}

static void write_diff_verdict(fd_printer *printer, const fd_report *report) {
    if (report->steps_are_unaligned) {
        fd_write(printer, FD_BOLD, "the runs' steps cannot be lined up");
    } else if (report->verdict == FD_INCONCLUSIVE && count_kind(report, FD_KIND_UNDECIDED)) {
        fd_write(printer, FD_BOLD, "a difference at step %" PRId64 " may be rounding or a fault",
                 first_of_gravest_kind(report)->step);
    } else if (report->verdict == FD_INCONCLUSIVE) {
        fd_write(printer, FD_BOLD, "%s",
                 report->ops || report->steps
                     ? "no difference was seen, but the evidence is incomplete"
                     : "nothing could be compared");
    } else if (report->verdict == FD_IDENTICAL && report->has_auto_tolerance) {
        fd_write(printer, FD_BOLD, "the results differ by no more than rounding");
    } else if (report->verdict == FD_IDENTICAL && report->tolerance > 0) {
        fd_write(printer, FD_BOLD, "training state agrees within a relative error of %g",
                 report->tolerance);
    } else if (report->verdict == FD_IDENTICAL) {
        fd_write(printer, FD_BOLD,
                 "every value that reaches training state has the same fingerprint");
    } else if (report->findings.count == 0) {
        fd_write(printer, FD_BOLD, "training state differs");
    } else {
        if (report->differing_result) {
            fd_write(printer, FD_BOLD, "training state agrees%s, but %s does not; ",
                     report->has_auto_tolerance ? " up to rounding"
                     : report->tolerance > 0    ? " within the tolerance"
                                                : "",
                     report->differing_result);
        }

        write_first_difference(printer, report);
    }
}

static void write_lengths(fd_printer *printer, const fd_lengths *lengths) {
    for (int side = 0; side < 2 && lengths->unit != FD_EQUAL_LENGTHS; side++) {
        const int64_t first = lengths->first[side] < 0 ? 0 : lengths->first[side];
        const int64_t last = lengths->end[side] - 1;
        fd_write(printer, FD_BOLD, "%s", side ? " and run B " : "; run A has ");
        if (lengths->unit != FD_IN_STEPS) {
            fd_write(printer, FD_BOLD, "%" PRId64 "%s%s", last + 1, side ? " " : "",
                     side ? fd_length_unit(lengths) : "");
        } else if (last > first) {
            fd_write(printer, FD_BOLD, "steps %" PRId64 " to %" PRId64, first, last);
        } else if (last == first) {
            fd_write(printer, FD_BOLD, "only step %" PRId64, first);
        } else {
            fd_write(printer, FD_BOLD, "no whole step");
        }
        if (lengths->first[side] < 0) {
            fd_write(printer, FD_BOLD, ", after %" PRId64 " more", -lengths->first[side]);
        }
    }
}

static void write_races_verdict(fd_printer *printer, const fd_report *report) {
    if (report->verdict == FD_DIVERGED) {
        fd_write_count(printer, FD_BOLD, report->findings.count, "race");
        fd_write(printer, FD_BOLD, " with a collective in flight or another stream");
    } else {
        fd_write(
            printer, FD_BOLD, "%s",
            report->verdict == FD_IDENTICAL
                ? "no tensor was used while a collective or another stream could still be using it"
                : "no race was seen, but the evidence is incomplete");
    }
}

static void write_nan_verdict(fd_printer *printer, const fd_report *report) {
    if (report->verdict == FD_DIVERGED) {
        fd_write(printer, FD_BOLD, "a NaN or Inf reaches training state");
    } else {
        fd_write(printer, FD_BOLD, "%s",
                 report->verdict == FD_IDENTICAL
                     ? "no NaN or Inf reaches training state"
                     : "no NaN or Inf was seen, but the evidence is incomplete");
    }
}

static void write_verdict(fd_printer *printer, const fd_report *report) {
    static const fd_style styles[] = {
        [FD_IDENTICAL] = FD_GREEN, [FD_DIVERGED] = FD_RED, [FD_INCONCLUSIVE] = FD_YELLOW};
    const char *word = fd_verdict_name(report->verdict);
    if ((report->question == FD_ASKED_RACES || report->question == FD_ASKED_NAN ||
         report->question == FD_ASKED_SPIKES || report->audit) &&
        report->verdict != FD_INCONCLUSIVE) {
        word = report->verdict == FD_IDENTICAL ? "clean" : "found";
    }
    fd_write(printer, styles[report->verdict], "%s", word);
    fd_write(printer, FD_BOLD, ": ");
    switch (report->question) {
    case FD_ASKED_DIFF:
        printer->indent = 2;
        write_diff_verdict(printer, report);
        write_lengths(printer, &report->lengths);
        break;
    case FD_ASKED_RACES:
        write_races_verdict(printer, report);
        break;
    case FD_ASKED_NAN:
        write_nan_verdict(printer, report);
        break;
    case FD_ASKED_AUDIT:
        fd_write_audit_verdict(printer, report);
        break;
    case FD_ASKED_ROLLOUTS:
        printer->indent = 2;
        fd_write_rollouts_verdict(printer, report);
        break;
    case FD_ASKED_SPIKES:
        fd_write_spikes_verdict(printer, report);
        break;
    case FD_ASKED_REPLICAS:
        fd_write_replicas_verdict(printer, report);
        break;
    default:
        break;
    }
    fd_end_line(printer);
}

static void write_scope(fd_printer *printer, const fd_report *report) {
    printer->indent = 2;
    if (report->question == FD_ASKED_DIFF) {
        fd_write(printer, FD_PLAIN, "  A is %s, B is %s; compared ", report->runs[0],
                 report->runs[1]);
    } else {
        fd_write(printer, FD_PLAIN, "  in %s; checked ", report->runs[0]);
    }
    if (!fd_is_light(report)) {
        fd_write_count(printer, FD_PLAIN, report->ops, "op");
        fd_write(printer, FD_PLAIN, " in ");
    }
    fd_write_count(printer, FD_PLAIN, report->steps, "step");
    fd_write(printer, FD_PLAIN, " on ");
    fd_write_count(printer, FD_PLAIN, report->ranks, "rank");
    fd_write_coverage(printer, report);
    fd_write_audit_counts(printer, report);
    if (report->unfingerprinted > 0) {
        fd_write(printer, FD_PLAIN, "; ");
        fd_write_count(printer, FD_YELLOW, report->unfingerprinted, "tensor");
        fd_write(printer, FD_YELLOW, " could not be fingerprinted");
    }
    fd_end_line(printer);
    fd_write_levels(printer, report);
    fd_write_boundaries(printer, report);
    fd_write_tokens(printer, report);
    if (report->offset != 0) {
        const uint64_t distance =
            report->offset > 0 ? (uint64_t)report->offset : 0 - (uint64_t)report->offset;
        fd_write(printer, FD_PLAIN, "  step 0 of %s is step %" PRIu64 " of %s; steps are A's",
                 report->offset > 0 ? "B" : "A", distance, report->offset > 0 ? "A" : "B");
        fd_end_line(printer);
    }
    if (report->tolerance > 0 && report->largest_error > 0) {
        fd_write(printer, FD_PLAIN, "  the largest relative error in training state is ");
        fd_write_relative_error(printer, report->largest_error, false);
        fd_write(printer, FD_PLAIN, " (tolerance %g)", report->tolerance);
        fd_end_line(printer);
    }
}

static void write_rounding(fd_printer *printer, const fd_report *report) {
    size_t count = 0;
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        if (finding->kind != FD_KIND_ROUNDING || count++ >= MOST_ROUNDING_PLACES) {
            continue;
        }
        if (count == 1) {
            fd_end_line(printer);
            printer->indent = 2;
            fd_write(printer, FD_BOLD, "Rounding enters at");
        }
        fd_write(printer, FD_PLAIN, "%s ", count > 1 ? ";" : "");
        fd_write_finding_place(printer, finding);
    }
    if (count > MOST_ROUNDING_PLACES) {
        fd_write(printer, FD_PLAIN, "; and %zu more", count - MOST_ROUNDING_PLACES);
    }
    if (count) {
        fd_write(printer, FD_PLAIN, ".");
        fd_end_line(printer);
    }
}

/* Faults come first, and each kind in the order of its steps. */
static void write_findings(fd_printer *printer, const fd_report *report) {
    size_t count = 0;
    for (int kind = FD_KIND_FAULT; kind >= FD_KIND_UNSET; kind--) {
        for (size_t i = 0;
             i < report->findings.count && !(kind == FD_KIND_ROUNDING && folds_rounding(report));
             i++) {
            const fd_finding *finding = &report->findings.items[i];
            if ((int)finding->kind != kind || count++ >= MOST_FINDINGS) {
                continue;
            }
            if (count <= MOST_FULL_FINDINGS + 1) {
                fd_end_line(printer);
            }
            if (count <= MOST_FULL_FINDINGS) {
                fd_write_finding(printer, report, finding);
            } else {
                fd_write_finding_briefly(printer, finding);
            }
        }
    }
    fd_write_remainder(printer, count, MOST_FINDINGS);
    if (report->tokens && folds_rounding(report)) {
        fd_write_rounding_sources(printer, report);
    } else if (folds_rounding(report)) {
        write_rounding(printer, report);
    }
}

/* Enough digits that two losses which differ do not look alike. */
static int distinguishing_digits(const double losses[2]) {
    int digits = 5;
    for (; digits < 17; digits++) {
        char a[32];
        char b[32];
        snprintf(a, sizeof a, "%.*g", digits, losses[0]);
        snprintf(b, sizeof b, "%.*g", digits, losses[1]);
        if (!fd_equal(a, b)) {
            break;
        }
    }
    return digits;
}

static void write_differing_loss(fd_printer *printer, const fd_report *report) {
    const bool two_runs = fd_original_question(report) == FD_ASKED_DIFF;
    const double *losses = report->losses;
    fd_write(printer, FD_PLAIN, "The loss first %s at step %" PRId64,
             two_runs ? "differs" : "shows it", report->loss_step);
    if (two_runs && !(isnan(losses[0]) && isnan(losses[1])) && losses[0] != losses[1]) {
        const int digits = distinguishing_digits(losses);
        fd_write(printer, FD_PLAIN, ": %.*g in A, %.*g in B", digits, losses[0], digits, losses[1]);
        if (report->ranks > 1 && report->loss_rank != FD_ALL_RANKS &&
            report->question == FD_ASKED_DIFF) {
            fd_write(printer, FD_PLAIN, ", on rank %" PRId64, report->loss_rank);
        }
    }
    fd_write(printer, FD_PLAIN, ".");
    const bool is_beyond_rounding =
        fabs(losses[0] - losses[1]) > FD_LEAST_ROUNDING_LIMIT * fabs(losses[0]);
    if (report->lacking.count || report->levels) {
        return;
    }
    if (report->other_state == FD_STATE_AGREES) {
        fd_write(printer, FD_PLAIN, " Only the loss moved: the gradients and weights agree%s.",
                 report->tolerance > 0 ? " within the tolerance" : "");
    } else if (report->other_state == FD_STATE_AGREES_TO_ROUNDING && is_beyond_rounding) {
        fd_write(printer, FD_PLAIN,
                 " Only the loss moved: the gradients and weights agree to rounding.");
    }
}

static void write_loss(fd_printer *printer, const fd_report *report) {
    if (!report->loss_differs && !(report->verdict == FD_DIVERGED && fd_loss_agrees(report))) {
        return;
    }
    fd_end_line(printer);
    printer->indent = 2;
    if (report->loss_differs) {
        write_differing_loss(printer, report);
    } else {
        fd_write(printer, FD_PLAIN, "No loss differs%s in the steps that were compared.",
                 report->tolerance > 0 ? " beyond the tolerance" : "");
    }
    fd_end_line(printer);
}

static void write_value(fd_printer *printer, const char *value, size_t skipped) {
    const char *rest = value + skipped;
    fd_write(printer, *value ? FD_PLAIN : FD_DIM, "%s%.*s%s", skipped ? "..." : "", VALUE_BYTES,
             *value ? rest : "(none)", strlen(rest) > VALUE_BYTES ? "..." : "");
}

/* Long values, such as commands, often share a long start: leave out most of it. */
static size_t shared_start(const char *const values[2]) {
    size_t shared = 0;
    while (values[0][shared] && values[0][shared] == values[1][shared]) {
        shared++;
    }
    size_t skipped = shared > 40 ? shared - 24 : 0;
    while (skipped > 0 && (values[0][skipped] & 0xc0) == 0x80) {
        skipped--;
    }
    return skipped;
}

static void write_env_diffs(fd_printer *printer, const fd_report *report) {
    if (report->env_diffs.count == 0) {
        return;
    }
    fd_end_line(printer);
    fd_write(printer, FD_BOLD, "%s (A against B):",
             report->verdict == FD_DIVERGED ? "What else differs" : "What differs around them");
    fd_end_line(printer);
    for (size_t i = 0; i < report->env_diffs.count && i < MOST_ENV_DIFFS; i++) {
        const fd_env_diff *difference = &report->env_diffs.items[i];
        const size_t skipped = shared_start(difference->values);
        printer->indent = 6;
        fd_write(printer, FD_PLAIN, "  %s: ", difference->key);
        write_value(printer, difference->values[0], skipped);
        fd_write(printer, FD_DIM, " against ");
        write_value(printer, difference->values[1], skipped);
        fd_end_line(printer);
    }
    fd_write_remainder(printer, report->env_diffs.count, MOST_ENV_DIFFS);
}

static void write_sentences(fd_printer *printer, const char *label, const fd_strings *sentences) {
    if (sentences->count > 0) {
        fd_end_line(printer);
    }
    for (size_t i = 0; i < sentences->count && i < MOST_SENTENCES; i++) {
        printer->indent = 2;
        fd_write(printer, FD_YELLOW, "%s", label);
        fd_write(printer, FD_PLAIN, ": %s", sentences->items[i]);
        fd_end_line(printer);
    }
    fd_write_remainder(printer, sentences->count, MOST_SENTENCES);
}

static fd_status write_text(const fd_report *report, void *context, fd_error *error) {
    fd_printer printer = *(fd_printer *)context;
    if (!fd_write_imported_heading(&printer, report)) {
        write_verdict(&printer, report);
        write_scope(&printer, report);
    }
    write_findings(&printer, report);
    write_loss(&printer, report);
    fd_write_replicas(&printer, report);
    fd_write_imported(&printer, report);
    fd_write_unchecked(&printer, report);
    fd_write_hypotheses(&printer, report);
    write_sentences(&printer, "lacking", &report->lacking);
    write_env_diffs(&printer, report);
    write_sentences(&printer, "warning", &report->warnings);
    return fd_finish_output(printer.out, error);
}

fd_status fd_report_write_text(const fd_report *report, FILE *out, bool colour, fd_error *error) {
    if (!report || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_report_write_text needs a report and a stream");
    }
    return fd_write_worded(report, write_text, &(fd_printer){.out = out, .colour = colour}, error);
}
