/* A finding is laid out as a compiler's error is: a headline, the source line with the op marked
 * under it, the other lines that take part, and then labelled remarks that end in what to try. */
#include "report/sections.h"

#include <inttypes.h>
#include <math.h>

#include "base/text.h"
#include "model/imported_evidence.h"
#include "model/names.h"
#include "trace/describe.h"

enum { MOST_TENSORS = 4, MOST_REMARKS = 6, SOURCE_BYTES = 160 };

typedef struct finding_printer {
    fd_printer *printer;
    const fd_report *report;
    const fd_finding *finding;
    int gutter; /* the width of the line numbers */
} finding_printer;

static const fd_location *main_location(const fd_finding *finding) {
    return finding->locations[0] ? finding->locations[0] : finding->locations[1];
}

static const fd_line *line_of(const fd_location *location) {
    if (location->user && !location->library_trains) {
        return location->user;
    }
    return location->caller ? location->caller
                            : (location->stack.count ? location->stack.items : NULL);
}

static int wider_gutter(int gutter, const fd_location *location) {
    const fd_line *line = location ? line_of(location) : NULL;
    const int digits = line ? snprintf(NULL, 0, "%" PRIu32, line->line) : 0;
    return digits > gutter ? digits : gutter;
}

static int gutter_of(const fd_finding *finding) {
    int gutter = wider_gutter(wider_gutter(2, finding->locations[0]), finding->locations[1]);
    for (size_t i = 0; i < finding->related.count; i++) {
        gutter = wider_gutter(gutter, finding->related.items[i].location);
    }
    return gutter;
}

/* Folders are left out, since the two runs are often two checkouts. */
static bool same_line(const fd_line *a, const fd_line *b) {
    if (!a || !b) {
        return a == b;
    }
    return a->line == b->line && fd_equal(fd_base_name(a->file), fd_base_name(b->file)) &&
           fd_equal(a->text, b->text);
}

static bool same_strings(const fd_strings *a, const fd_strings *b) {
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++) {
        same = fd_equal(a->items[i], b->items[i]);
    }
    return same;
}

static bool same_op(const fd_location *a, const fd_location *b) {
    return fd_equal(a->op, b->op) && same_strings(&a->inputs, &b->inputs) &&
           same_strings(&a->outputs, &b->outputs);
}

typedef struct caption {
    char text[64];
} caption;

/* "run A", or for two ranks of one run "rank 3", with some words around it. */
static caption side_label(const finding_printer *out, int side, const char *before,
                          const char *after) {
    caption made;
    if (fd_original_question(out->report) == FD_ASKED_REPLICAS) {
        snprintf(made.text, sizeof made.text, "%srank %" PRId64 "%s", before,
                 out->finding->ranks[side], after);
    } else if (fd_original_question(out->report) == FD_ASKED_ROLLOUTS) {
        snprintf(made.text, sizeof made.text, "%s%s%s", before, side ? "trainer" : "sampler",
                 after);
    } else {
        snprintf(made.text, sizeof made.text, "%srun %s%s", before, side ? "B" : "A", after);
    }
    return made;
}

static void begin_row(const finding_printer *out, const char *sign) {
    fd_write(out->printer, FD_BLUE, "%*s %s ", out->gutter, "", sign);
    out->printer->indent = (size_t)out->gutter + 5;
}

static void begin_remark(const finding_printer *out, const char *label) {
    begin_row(out, "=");
    fd_write(out->printer, FD_BOLD, "%s: ", label);
}

static void write_remark(const finding_printer *out, const char *label, const char *text) {
    begin_remark(out, label);
    fd_write(out->printer, FD_PLAIN, "%s", text);
    fd_end_line(out->printer);
}

static void write_address(fd_printer *printer, const fd_line *line) {
    if (line) {
        fd_write(printer, FD_PLAIN, "%s:%" PRIu32 " in %s", fd_short_path(line->file), line->line,
                 line->function);
    } else {
        fd_write(printer, FD_PLAIN, "no Python stack");
    }
}

static void write_moment(fd_printer *printer, int64_t step, int64_t rank, fd_phase phase) {
    if (step != FD_UNKNOWN_STEP) {
        fd_write(printer, FD_PLAIN, "step %" PRId64 ", ", step);
    }
    fd_write(printer, FD_PLAIN, "rank %" PRId64, rank);
    if (step != FD_UNKNOWN_STEP || phase != FD_OTHER) {
        fd_write(printer, FD_PLAIN, ", %s", fd_phase_name(phase));
    }
}

static void write_tensors(fd_printer *printer, const fd_strings *tensors) {
    for (size_t i = 0; i < tensors->count && i < MOST_TENSORS; i++) {
        fd_write(printer, FD_PLAIN, "%s%s", i ? ", " : "", tensors->items[i]);
    }
    if (tensors->count > MOST_TENSORS) {
        fd_write(printer, FD_PLAIN, " and %zu more", tensors->count - MOST_TENSORS);
    }
}

/* Returns the width of what it showed, for the mark under it. */
static size_t write_source(const finding_printer *out, const fd_line *line) {
    if (!line || !*line->text) {
        return 0;
    }
    size_t length = strnlen(line->text, SOURCE_BYTES);
    while (length > 0 && (line->text[length] & 0xc0) == 0x80) {
        length--;
    }
    fd_write(out->printer, FD_BLUE, "%*" PRIu32 " | ", out->gutter, line->line);
    const size_t start = (size_t)out->gutter + 3;
    fd_write(out->printer, FD_PLAIN, "%.*s%s", (int)length, line->text,
             line->text[length] ? "..." : "");
    const size_t width = out->printer->column > start ? out->printer->column - start : 0;
    fd_end_line(out->printer);
    return width;
}

static void write_mark(const finding_printer *out, size_t width, fd_style style, char sign) {
    char mark[FD_PAGE_WIDTH + 1] = "";
    memset(mark, sign, width < FD_PAGE_WIDTH ? width : FD_PAGE_WIDTH);
    fd_write(out->printer, style, "%s%s", mark, width ? " " : "");
}

static void write_op(const finding_printer *out, const fd_location *location, const char *whose) {
    begin_row(out, "|");
    fd_write(out->printer, FD_BOLD, "%s%s", whose, location->op);
    fd_write(out->printer, FD_PLAIN, "(");
    write_tensors(out->printer, &location->inputs);
    fd_write(out->printer, FD_PLAIN, ")%s", location->outputs.count ? " -> " : "");
    write_tensors(out->printer, &location->outputs);
    if (*location->node) {
        fd_write(out->printer, FD_PLAIN, ", in %s", location->node);
    }
    fd_end_line(out->printer);
}

static void write_marked_line(const finding_printer *out, const fd_location *location,
                              const char *which) {
    fd_write(out->printer, FD_BLUE, "%*s--> ", out->gutter, "");
    write_address(out->printer, line_of(location));
    fd_write(out->printer, FD_BOLD, "%s", which);
    fd_end_line(out->printer);
    const size_t width = write_source(out, line_of(location));
    if (width > 0) {
        begin_row(out, "|");
        write_mark(out, width, FD_RED, '^');
        fd_end_line(out->printer);
    }
}

static void write_origin(const finding_printer *out) {
    const fd_location *a = out->finding->locations[0];
    const fd_location *b = out->finding->locations[1];
    const bool is_one_run = fd_original_question(out->report) == FD_ASKED_REPLICAS ||
                            fd_original_question(out->report) == FD_ASKED_ROLLOUTS;
    if (a && b && !same_line(line_of(a), line_of(b))) {
        write_marked_line(out, a, side_label(out, 0, " (", ")").text);
        write_op(out, a, "");
        write_marked_line(out, b, side_label(out, 1, " (", ")").text);
        write_op(out, b, "");
    } else if (a && b) {
        write_marked_line(out, a, "");
        const caption sides[] = {is_one_run ? side_label(out, 0, "", ": ") : (caption){"A: "},
                                 is_one_run ? side_label(out, 1, "", ": ") : (caption){"B: "}};
        write_op(out, a, same_op(a, b) ? "" : sides[0].text);
        if (!same_op(a, b)) {
            write_op(out, b, sides[1].text);
        }
    } else if (a || b) {
        const char *alone = is_one_run ? " (only on " : " (only in ";
        const caption only =
            side_label(out, !a, out->finding->both_run_the_line ? " (" : alone, ")");
        write_marked_line(
            out, a ? a : b,
            is_one_run || fd_original_question(out->report) == FD_ASKED_DIFF ? only.text : "");
        write_op(out, a ? a : b, "");
    }
}

/* A race lists its access among its three places, and that has been shown already. */
static bool is_origin(const fd_finding *finding, const fd_location *location) {
    const fd_location *origin = finding->locations[location->side != 0];
    return origin && origin->rank == location->rank && origin->serial == location->serial;
}

/* Whether the label already says which run it is about, or is about both. */
static bool speaks_of_runs(const fd_related *related) {
    return fd_starts_with(related->label.text, "run ") || strstr(related->label.text, " against ");
}

static void write_related(const finding_printer *out, const fd_related *related) {
    const fd_location *location = related->location;
    if (!location || is_origin(out->finding, location)) {
        return;
    }
    fd_write(out->printer, FD_BLUE, "%*s::: ", out->gutter, "");
    write_address(out->printer, line_of(location));
    fd_end_line(out->printer);
    const size_t width = write_source(out, line_of(location));
    begin_row(out, "|");
    write_mark(out, width < 3 ? width : 3, FD_BLUE, '-');
    fd_write(out->printer, FD_BLUE, "%s", related->label.text);
    if (fd_original_question(out->report) == FD_ASKED_DIFF && !speaks_of_runs(related)) {
        fd_write(out->printer, FD_BLUE, "%s", side_label(out, location->side, " in ", "").text);
    }
    fd_write(out->printer, FD_PLAIN, ": %s, ", location->op);
    write_moment(out->printer, location->step, location->rank, location->phase);
    fd_end_line(out->printer);
}

static void write_where(const finding_printer *out) {
    const fd_finding *finding = out->finding;
    const fd_location *location = main_location(finding);
    begin_remark(out, "where");
    write_moment(out->printer, finding->step, finding->rank, finding->phase);
    if (*finding->module) {
        fd_write(out->printer, FD_PLAIN, ", module %s", finding->module);
    }
    if (location && *location->module_class && fd_equal(location->module, finding->module)) {
        fd_write(out->printer, FD_PLAIN, *finding->module ? " (%s)" : ", in %s",
                 location->module_class);
    }
    if (location && *location->host && out->report->ranks > 1) {
        fd_write(out->printer, FD_PLAIN, ", on host %s", location->host);
    }
    if (finding->repeats > 0) {
        fd_write(out->printer, FD_PLAIN, "; and ");
        fd_write_count(out->printer, FD_PLAIN, finding->repeats, "more place");
    }
    fd_end_line(out->printer);
}

static void write_library_line(const finding_printer *out, const fd_location *location,
                               bool name_run) {
    if (!location || !location->user || !location->caller) {
        return;
    }
    const fd_line *line = location->library_trains ? location->user : location->caller;
    begin_remark(out, location->library_trains ? "from" : "via");
    write_address(out->printer, line);
    if (name_run) {
        fd_write(out->printer, FD_PLAIN, "%s", side_label(out, location->side, " (", ")").text);
    }
    if (*line->text) {
        fd_write(out->printer, FD_PLAIN, ": %.*s", SOURCE_BYTES, line->text);
    }
    fd_end_line(out->printer);
}

static void write_library_lines(const finding_printer *out) {
    const fd_location *a = out->finding->locations[0];
    const fd_location *b = out->finding->locations[1];
    if (a && b && !a->library_trains && !same_line(a->caller, b->caller)) {
        write_library_line(out, a, true);
        write_library_line(out, b, true);
    } else {
        write_library_line(out, main_location(out->finding), false);
    }
}

void fd_write_relative_error(fd_printer *printer, double error, bool exact) {
    if (isinf(error)) {
        fd_write(printer, FD_PLAIN, "unbounded");
    } else if (!exact && error < FD_ERROR_FLOOR) {
        fd_write(printer, FD_PLAIN, "under 1e-6");
    } else {
        fd_write(printer, FD_PLAIN, exact ? "%.3g" : "about %.2g", error);
    }
}

static void write_size(const finding_printer *out) {
    const fd_finding *finding = out->finding;
    const bool measured = !isnan(finding->relative_error);
    if (!measured && finding->size == FD_SIZE_UNKNOWN) {
        return;
    }
    begin_remark(out, "size");
    if (measured) {
        fd_write(out->printer, FD_PLAIN, "relative error ");
        fd_write_relative_error(out->printer, finding->relative_error, finding->error_is_exact);
    }
    if (finding->size != FD_SIZE_UNKNOWN) {
        fd_write(out->printer, FD_PLAIN, "%s%s than rounding", measured ? ", " : "",
                 finding->size == FD_ROUNDING ? "no more" : "more");
    }
    fd_end_line(out->printer);
}

static void write_chain(const finding_printer *out) {
    const fd_finding *finding = out->finding;
    if (finding->chain.count < 2) {
        return;
    }
    begin_remark(out, "chain");
    int64_t step = finding->step;
    int64_t rank = finding->rank;
    for (size_t i = 0; i < finding->chain.count; i++) {
        const fd_chain_link *hop = &finding->chain.items[i];
        fd_write(out->printer, FD_PLAIN, "%s%s", i ? " -> " : "", hop->name);
        if (hop->rank != rank) {
            fd_write(out->printer, FD_PLAIN, " on rank %" PRId64, hop->rank);
        }
        if (hop->step != step) {
            fd_write(out->printer, FD_PLAIN, " at step %" PRId64, hop->step);
        }
        step = hop->step;
        rank = hop->rank;
    }
    if (finding->chain_length > finding->chain.count) {
        fd_write(out->printer, FD_DIM, " (%zu of %zu links)", finding->chain.count,
                 finding->chain_length);
    }
    fd_end_line(out->printer);
}

void fd_write_finding(fd_printer *printer, const fd_report *report, const fd_finding *finding) {
    const finding_printer out = {printer, report, finding, gutter_of(finding)};
    fd_write(printer, FD_RED, "cause[%s]", fd_cause_name(finding->cause));
    printer->indent = (size_t)out.gutter + 5;
    fd_write(printer, FD_BOLD, ": %s", finding->text.summary);
    fd_end_line(printer);

    write_origin(&out);
    for (size_t i = 0; i < finding->related.count && i < MOST_REMARKS; i++) {
        write_related(&out, &finding->related.items[i]);
    }
    write_where(&out);
    write_library_lines(&out);
    write_size(&out);
    write_chain(&out);
    for (size_t i = 0; i < finding->notes.count && i < MOST_REMARKS; i++) {
        write_remark(&out, "note", finding->notes.items[i].text);
    }
    if (finding->related.count > MOST_REMARKS || finding->notes.count > MOST_REMARKS) {
        write_remark(&out, "note", "--json has more places and notes.");
    }
    if (finding->confidence != FD_HIGH) {
        write_remark(&out, "confidence", fd_confidence_name(finding->confidence));
    }
    if (finding->kind == FD_KIND_UNDECIDED && fd_original_question(report) == FD_ASKED_DIFF &&
        !report->imported) {
        write_remark(&out, "kind", "undecided: it may be rounding or a fault");
    }
    if (*finding->text.next) {
        write_remark(&out, "try", finding->text.next);
    }
}

void fd_write_finding_place(fd_printer *printer, const fd_finding *finding) {
    const fd_location *location = main_location(finding);
    if (location) {
        fd_write(printer, FD_PLAIN, "%s, ", location->op);
        write_address(printer, line_of(location));
    } else {
        write_moment(printer, finding->step, finding->rank, finding->phase);
    }
}

void fd_write_finding_briefly(fd_printer *printer, const fd_finding *finding) {
    const fd_location *location = main_location(finding);
    fd_write(printer, FD_RED, "cause[%s]", fd_cause_name(finding->cause));
    fd_write(printer, FD_PLAIN, ": ");
    write_moment(printer, finding->step, finding->rank, finding->phase);
    if (location) {
        fd_write(printer, FD_PLAIN, ", %s, ", location->op);
        write_address(printer, line_of(location));
    }
    fd_end_line(printer);
}
