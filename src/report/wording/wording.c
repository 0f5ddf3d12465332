#include "report/wording/wording.h"

#include <inttypes.h>

#include "base/assert.h"
#include "base/text.h"
#include "trace/describe.h"

static void (*const finding_wordings[FD_FINDING_TYPE_COUNT])(fd_wording *) = {
    [FD_QUOTED] = NULL,
#define FD_FINDING(type, cause, wording) [type] = (wording),
#define FD_REMARK(type, wording)
#include "model/finding_types.def"
};

static const char *(*const remark_wordings[FD_REMARK_TYPE_COUNT])(const fd_wording *,
                                                                  const fd_remark *) = {
#define FD_FINDING(type, cause, wording)
#define FD_REMARK(type, wording) [type] = (wording),
#include "model/finding_types.def"
};

const char *fd_phrase(const fd_wording *to, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = fd_vformat(to->arena, format, arguments);
    va_end(arguments);
    return text;
}

void fd_word_note(fd_wording *to, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *text = fd_vformat(to->arena, format, arguments);
    va_end(arguments);
    FD_PUSH(to->arena, to->notes, fd_quoted_remark(text));
}

const char *fd_tensor_text(const fd_wording *to, const fd_tensor_summary *tensor) {
    return tensor->state ? fd_phrase(to, "the %s", tensor->state)
                         : fd_phrase(to, "a tensor of %s", tensor->layout);
}

const char *fd_both_values_text(const fd_wording *to, const fd_tensor_summary tensors[2]) {
    const fd_tensor_summary *a = &tensors[0];
    const fd_tensor_summary *b = &tensors[1];
    if (!fd_equal(a->layout, b->layout)) {
        return fd_phrase(to, "%s against %s", a->layout, b->layout);
    }
    if (a->elements && b->elements) {
        return fd_phrase(to, "%s against %s", a->elements, b->elements);
    }
    if (a->not_finite != b->not_finite) {
        const unsigned only_a = a->not_finite & ~b->not_finite;
        const unsigned odd = only_a ? only_a : b->not_finite & ~a->not_finite;
        return fd_phrase(to, "%s, with %s %s %s alone", a->layout, odd & FD_HAS_NAN ? "NaN" : "Inf",
                         to->sides.in, to->sides.name[!only_a]);
    }
    if (isnan(a->norm) || isnan(b->norm) || a->norm == b->norm) {
        return fd_phrase(to, "%s with digest %016" PRIx64 " against %016" PRIx64 "%s", a->layout,
                         a->digest, b->digest, a->norm == b->norm ? ", and equal norms" : "");
    }
    return fd_phrase(to, "%s with norm %s against %s", a->layout,
                     fd_number_text(to->arena, a->norm, true),
                     fd_number_text(to->arena, b->norm, true));
}

const char *fd_line_text(const fd_wording *to, const fd_location *location) {
    const fd_line *line = location->user;
    return line ? fd_phrase(to, "%s:%u", fd_base_name(line->file), line->line) : "";
}

const char *fd_summary_text(const fd_wording *to) {
    return fd_worded_finding(to->arena, to->report, to->finding).text.summary;
}

const char *fd_word_verdict_remark(const fd_wording *to, const fd_remark *remark) {
    if (remark->type == FD_NOTE_GROWS_BEYOND_TOLERANCE) {
        return fd_phrase(
            to, "It starts within the tolerance, and has grown beyond it by step %" PRId64 ".",
            remark->numbers[0]);
    }
    return fd_phrase(to, "Within the tolerance, at step %" PRId64 ": %s", to->finding->step,
                     fd_summary_text(to));
}

static fd_wording start_wording(fd_arena *arena, const fd_report *report,
                                const fd_finding *finding) {
    fd_wording to = {
        .arena = arena,
        .report = report,
        .finding = finding,
        .sides = {false, "run", "in", {"run A", "run B"}, {"Run A", "Run B"}, "both runs"},
        .summary = "",
        .next = ""};
    if (report->question == FD_ASKED_ROLLOUTS) {
        to.sides = (fd_side_names){
            false,    "model", "in", {"the sampler", "the trainer"}, {"The sampler", "The trainer"},
            "the job"};
    } else if (report->question == FD_ASKED_REPLICAS) {
        to.sides =
            (fd_side_names){.are_ranks = true, .noun = "rank", .in = "on", .whole = "the job"};
        for (int side = 0; side < 2; side++) {
            to.sides.name[side] = fd_phrase(&to, "rank %" PRId64, finding->ranks[side]);
            to.sides.capital[side] = fd_phrase(&to, "Rank %" PRId64, finding->ranks[side]);
        }
    }
    return to;
}

static const char *remark_text(const fd_wording *to, const fd_remark *remark) {
    FD_ASSERT(remark->type != FD_NO_REMARK);
    return remark->type == FD_QUOTED_REMARK ? remark->text
                                            : remark_wordings[remark->type](to, remark);
}

fd_finding fd_worded_finding(fd_arena *arena, const fd_report *report, const fd_finding *finding) {
    fd_wording to = start_wording(arena, report, finding);
    fd_finding worded = *finding;
    if (finding->type != FD_QUOTED) {
        FD_ASSERT(finding->cause == fd_cause_of(finding->type));
        finding_wordings[finding->type](&to);
        worded.type = FD_QUOTED;
        worded.text.summary = to.summary;
        worded.text.next = to.next;
    }
    if (finding->advice.type != FD_NO_REMARK) {
        worded.text.next = remark_text(&to, &finding->advice);
        worded.advice = (fd_remark){.type = FD_NO_REMARK};
    }
    for (size_t i = 0; i < finding->notes.count; i++) {
        fd_word_note(&to, "%s", remark_text(&to, &finding->notes.items[i]));
    }
    worded.notes = to.notes;
    FD_DETACH(arena, worded.related);
    for (size_t i = 0; i < worded.related.count; i++) {
        fd_remark *label = &worded.related.items[i].label;
        *label = fd_quoted_remark(remark_text(&to, label));
    }
    return worded;
}

/* Findings that differ only in what their wording leaves out make one warning. */
static void add_finding_warning(fd_arena *arena, const fd_report *report, const fd_remark *remark,
                                fd_strings *warnings) {
    const fd_wording to = start_wording(arena, report, remark->finding);
    fd_add_once(arena, warnings, remark_text(&to, remark));
}

static fd_strings all_warnings(fd_arena *arena, const fd_report *report) {
    fd_strings all = {0};
    size_t plain = 0;
    for (size_t i = 0; i < report->finding_warnings.count; i++) {
        const fd_finding_warning *warning = &report->finding_warnings.items[i];
        for (; plain < warning->position; plain++) {
            FD_PUSH(arena, all, report->warnings.items[plain]);
        }
        add_finding_warning(arena, report, &warning->remark, &all);
    }
    for (; plain < report->warnings.count; plain++) {
        FD_PUSH(arena, all, report->warnings.items[plain]);
    }
    return all;
}

fd_report fd_worded_report(fd_arena *arena, const fd_report *report) {
    fd_report worded = *report;
    worded.arena = (fd_arena){0};
    FD_DETACH(arena, worded.findings);
    for (size_t i = 0; i < worded.findings.count; i++) {
        worded.findings.items[i] = fd_worded_finding(arena, report, &report->findings.items[i]);
    }
    FD_DETACH(arena, worded.hypotheses);
    for (size_t i = 0; i < worded.hypotheses.count; i++) {
        fd_hypothesis *hypothesis = &worded.hypotheses.items[i];
        if (hypothesis->test_of) {
            hypothesis->test = fd_worded_finding(arena, report, hypothesis->test_of).text.next;
            hypothesis->test_of = NULL;
        }
    }
    worded.warnings = all_warnings(arena, report);
    worded.finding_warnings.count = 0;
    return worded;
}

typedef struct worded_write {
    fd_arena arena;
    const fd_report *report;
    fd_worded_writer *write;
    void *context;
} worded_write;

static fd_status word_and_write(void *context, fd_error *error) {
    worded_write *call = context;
    const fd_report worded = fd_worded_report(&call->arena, call->report);
    return call->write(&worded, call->context, error);
}

fd_status fd_write_worded(const fd_report *report, fd_worded_writer *write, void *context,
                          fd_error *error) {
    worded_write call = {.report = report, .write = write, .context = context};
    const fd_status status = fd_catch_oom(word_and_write, &call, error);
    fd_arena_free(&call.arena);
    return status;
}
