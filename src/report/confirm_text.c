/* What `confirm` found, as text: the finding, each tensor that differs, and what the reruns did. */
#include <inttypes.h>
#include <math.h>

#include "confirm/confirmation.h"
#include "model/names.h"
#include "report/sections.h"
#include "trace/describe.h"

enum { MOST_IN_DETAIL = 6, MOST_NAMED = 8, REMARK_INDENT = 7 };

typedef struct text_output {
    fd_printer printer;
    fd_arena *arena;
} text_output;

static void begin_remark(fd_printer *printer, const char *label) {
    fd_write(printer, FD_BLUE, "   = ");
    printer->indent = REMARK_INDENT;
    fd_write(printer, FD_BOLD, "%s: ", label);
}

static void write_remark(fd_printer *printer, const char *label, const char *text) {
    begin_remark(printer, label);
    fd_write(printer, FD_PLAIN, "%s", text);
    fd_end_line(printer);
}

static const char *type_text(fd_arena *arena, const fd_tensor *tensor) {
    return fd_layout_text(
        arena, &(fd_layout){.dtype = tensor->dtype, .ndim = tensor->ndim, .shape = tensor->shape});
}

/* What one index along a dimension is called. */
static const char *slice_noun(const fd_tensor *tensor, int dim) {
    if (tensor->ndim == 1) {
        return "element";
    }
    if (dim + 2 < tensor->ndim) {
        return "slice";
    }
    return dim + 1 == tensor->ndim ? "column" : "row";
}

static void write_axis(fd_printer *printer, const fd_tensor *tensor, int dim,
                       const fd_differing_axis *axis) {
    const char *noun = slice_noun(tensor, dim);
    if (axis->count == (uint64_t)tensor->shape[dim]) {
        fd_write(printer, FD_PLAIN, "every %s", noun);
    } else if (axis->count > 2 && axis->count == (uint64_t)(axis->last - axis->first[0] + 1)) {
        fd_write(printer, FD_PLAIN, "%ss %" PRId64 " to %" PRId64, noun, axis->first[0],
                 axis->last);
    } else if (axis->count > FD_MOST_INDICES) {
        fd_write_count(printer, FD_PLAIN, axis->count, noun);
        fd_write(printer, FD_PLAIN, " from %" PRId64 " to %" PRId64, axis->first[0], axis->last);
    } else {
        fd_write(printer, FD_PLAIN, "%s%s", noun, axis->count > 1 ? "s" : "");
        for (uint64_t i = 0; i < axis->count; i++) {
            fd_write(printer, FD_PLAIN, "%s %" PRId64, i ? "," : "", axis->first[i]);
        }
    }
    if (dim + 2 < tensor->ndim) {
        fd_write(printer, FD_PLAIN, " of dimension %d", dim);
    }
}

static void write_where(fd_printer *printer, const fd_comparison *pair) {
    const fd_tensor *tensor = pair->tensors[0];
    if (pair->found.differing == pair->found.elements) {
        return;
    }
    begin_remark(printer, "where");
    for (int dim = 0; dim < tensor->ndim; dim++) {
        fd_write(printer, FD_PLAIN, "%s", dim ? "; " : "");
        write_axis(printer, tensor, dim, &pair->found.axes[dim]);
    }
    fd_end_line(printer);
}

static void write_element(text_output *output, const fd_comparison *pair, const char *label,
                          uint64_t position) {
    fd_printer *printer = &output->printer;
    const fd_tensor *tensor = pair->tensors[0];
    int64_t index[FD_MAX_DIMS];
    fd_element_index(tensor, position, index);
    begin_remark(printer, label);
    for (int dim = 0; dim < tensor->ndim; dim++) {
        fd_write(printer, FD_PLAIN, "%s%" PRId64 "%s", dim ? ", " : "[", index[dim],
                 dim + 1 == tensor->ndim ? "] is " : "");
    }
    fd_write(printer, FD_PLAIN, pair->only_side < 0 ? "%s in A, %s in B" : "%s before, %s after",
             fd_element_text(output->arena, tensor, position),
             fd_element_text(output->arena, pair->tensors[1], position));
    fd_end_line(printer);
}

static void write_errors(fd_printer *printer, const fd_discrepancy *found) {
    if (isnan(found->absolute)) {
        return;
    }
    begin_remark(printer, "largest error");
    fd_write(printer, FD_PLAIN, "absolute %.6g", found->absolute);
    if (!isnan(found->relative)) {
        fd_write(printer, FD_PLAIN, ", relative %.6g", found->relative);
    }
    if (found->has_ulps) {
        fd_write(printer, FD_PLAIN, ", ");
        fd_write_count(printer, FD_PLAIN, found->ulps, "ULP");
    }
    if (found->elements > 1 && isfinite(found->relative_l2)) {
        fd_write(printer, FD_PLAIN, "; relative L2 %.3g", found->relative_l2);
    }
    fd_end_line(printer);
}

static void write_count_remark(fd_printer *printer, const char *label, uint64_t count,
                               const char *what) {
    if (count) {
        begin_remark(printer, label);
        fd_write_count(printer, FD_PLAIN, count, "element");
        fd_write(printer, FD_PLAIN, "%s", what);
        fd_end_line(printer);
    }
}

static void write_pattern(fd_printer *printer, const fd_comparison *pair) {
    const fd_discrepancy *found = &pair->found;
    const fd_tensor *tensor = pair->tensors[0];
    if (found->only_bit >= 0) {
        const char *field = fd_bit_field(tensor->dtype, found->only_bit);
        begin_remark(printer, "one bit");
        fd_write(printer, FD_PLAIN, "only bit %d differs%s%s", found->only_bit,
                 *field ? ", in the " : "", field);
        fd_end_line(printer);
    }
    write_count_remark(printer, "NaN or Inf", found->not_finite, ", left out of the errors");
    write_count_remark(printer, "0 against -0", found->signed_zeros, "");
    if (found->differing < 2 || !found->same_dtype) {
        return;
    }
    begin_remark(printer, "order");
    if (found->permuted_axis >= 0) {
        fd_write(printer, FD_PLAIN, "a permutation of whole %ss, along dimension %d",
                 slice_noun(tensor, found->permuted_axis), found->permuted_axis);
    } else {
        fd_write(printer, FD_PLAIN, "%s",
                 found->is_permutation ? "a permutation: the same values in other places"
                                       : "not a permutation");
    }
    fd_end_line(printer);
}

static void write_comparison(text_output *output, const fd_comparison *pair) {
    fd_printer *printer = &output->printer;
    const fd_discrepancy *found = &pair->found;
    printer->indent = REMARK_INDENT;
    fd_write(printer, FD_BOLD, "%s", pair->title);
    fd_write(printer, FD_PLAIN, ", %s", type_text(output->arena, pair->tensors[0]));
    if (!found->same_shape || !found->same_dtype) {
        fd_write(printer, FD_PLAIN, " against %s", type_text(output->arena, pair->tensors[1]));
    }
    if (found->same_shape) {
        fd_write(printer, FD_PLAIN, ": ");
        fd_write_count(printer, FD_RED, found->differing, "element");
        fd_write(printer, FD_PLAIN, " of %" PRIu64 " differ%s", found->elements,
                 found->differing == 1 ? "s" : "");
    } else {
        fd_write(printer, FD_PLAIN, ": the shapes differ");
    }
    fd_end_line(printer);
    if (found->differing) {
        write_where(printer, pair);
        write_element(output, pair, found->differing > 1 ? "first" : "value", found->samples[0]);
        if (!isnan(found->absolute) && found->worst != found->samples[0]) {
            write_element(output, pair, "worst", found->worst);
        }
        write_errors(printer, found);
        write_pattern(printer, pair);
    }
    fd_end_line(printer);
}

/* Those that differ, or those that do not, without the first `skipped` of them. */
static void write_names(fd_printer *printer, const fd_confirmation *confirmation, const char *label,
                        bool differing, size_t skipped) {
    size_t count = 0;
    for (size_t i = 0; i < confirmation->comparisons.count; i++) {
        const fd_comparison *pair = &confirmation->comparisons.items[i];
        if (fd_is_discrepant(&pair->found) != differing || ++count <= skipped) {
            continue;
        }
        if (count == skipped + 1) {
            begin_remark(printer, label);
        }
        if (count <= skipped + MOST_NAMED) {
            fd_write(printer, FD_PLAIN, "%s%s", count > skipped + 1 ? ", " : "", pair->title);
        }
    }
    if (count > skipped + MOST_NAMED) {
        fd_write(printer, FD_PLAIN, " and %zu more", count - skipped - MOST_NAMED);
    }
    if (count > skipped) {
        fd_end_line(printer);
    }
}

static void write_comparisons(text_output *output, const fd_confirmation *confirmation) {
    size_t written = 0;
    for (size_t i = 0; i < confirmation->comparisons.count && written < MOST_IN_DETAIL; i++) {
        if (fd_is_discrepant(&confirmation->comparisons.items[i].found)) {
            write_comparison(output, &confirmation->comparisons.items[i]);
            written++;
        }
    }
    write_names(&output->printer, confirmation, "also different, as --json tells", true, written);
    write_names(&output->printer, confirmation, "equal", false, 0);
}

static void write_reruns(fd_printer *printer, const fd_confirmation *confirmation) {
    static const char *const replay_verdicts[] = {[FD_NOT_REPLAYED] = "not replayed",
                                                  [FD_NONDETERMINISTIC_KERNEL] =
                                                      "nondeterministic kernel",
                                                  [FD_ANOTHER_KERNEL] = "another kernel",
                                                  [FD_ONE_OFF_FAULT] = "one-off fault",
                                                  [FD_UNSETTLED] = "unsettled"};
    const fd_rerun *reruns = confirmation->reruns;
    if (reruns[0].result == FD_REPRODUCED && reruns[1].result == FD_REPRODUCED) {
        write_remark(printer, "reruns",
                     "Both saved the very tensors that their traces fingerprinted.");
    } else {
        for (int side = 0; side < 2; side++) {
            if (reruns[side].explanation) {
                write_remark(printer, "rerun", reruns[side].explanation);
            }
        }
    }
    if (confirmation->replay_explanation) {
        write_remark(printer, replay_verdicts[confirmation->replay_verdict],
                     confirmation->replay_explanation);
    }
}

static void write_finding(fd_printer *printer, const fd_confirmation *confirmation) {
    fd_write(printer, FD_DIM, "; finding %zu of %zu", fd_finding_number(confirmation),
             confirmation->report->findings.count);
    fd_end_line(printer);
    fd_end_line(printer);
    fd_write_finding_briefly(printer, confirmation->finding);
    printer->indent = 2;
    fd_write(printer, FD_PLAIN, "  %s", confirmation->finding->text.summary);
    fd_end_line(printer);
}

void fd_write_confirmation_text(const fd_confirmation *confirmation, fd_arena *arena, FILE *out,
                                bool colour) {
    static const fd_style styles[] = {
        [FD_IDENTICAL] = FD_GREEN, [FD_DIVERGED] = FD_RED, [FD_INCONCLUSIVE] = FD_YELLOW};
    text_output output = {{.out = out, .colour = colour}, arena};
    fd_printer *printer = &output.printer;
    fd_write(printer, styles[confirmation->verdict], "%s", fd_verdict_name(confirmation->verdict));
    fd_write(printer, FD_BOLD, ": %s", confirmation->summary);
    fd_end_line(printer);
    fd_write(printer, FD_DIM, "  A is %s, B is %s", confirmation->report->runs[0],
             confirmation->report->runs[1]);
    if (confirmation->finding) {
        write_finding(printer, confirmation);
    }
    fd_end_line(printer);
    write_comparisons(&output, confirmation);
    write_reruns(printer, confirmation);
    for (size_t i = 0; i < confirmation->notes.count; i++) {
        write_remark(printer, "note", confirmation->notes.items[i]);
    }
    for (int side = 0; side < 2; side++) {
        for (int part = 0; part < FD_PART_COUNT; part++) {
            const char *path = confirmation->reruns[side].saved_ops[part].path;
            if (path) {
                write_remark(printer, "saved", fd_short_path(path));
            }
        }
    }
    if (confirmation->script) {
        write_remark(printer, "script", fd_short_path(confirmation->script));
    }
}
