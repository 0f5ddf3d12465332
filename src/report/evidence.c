/* A report as an evidence packet, laid out as OpGuard's are: prose, the environment, numbered
 * source windows, and JSON observations. Those hold the JSON report, which `explain` reads back. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/json_writer.h"
#include "base/secrets.h"
#include "base/source_secrets.h"
#include "base/text.h"
#include "base/unicode.h"
#include "firstdiff/explain.h"
#include "model/excerpts.h"
#include "model/names.h"
#include "model/packet_layout.h"
#include "report/printer.h"
#include "report/sections.h"
#include "report/wording/wording.h"

static const fd_line *masked_line(fd_arena *arena, const fd_line *line) {
    if (!line) {
        return NULL;
    }
    fd_line *copy = fd_copy(arena, line, sizeof *line);
    copy->text = fd_mask_source(arena, line->text);
    return copy;
}

static void mask_stack(fd_arena *arena, fd_lines *stack) {
    FD_DETACH(arena, *stack);
    for (size_t i = 0; i < stack->count; i++) {
        stack->items[i].text = fd_mask_source(arena, stack->items[i].text);
    }
}

static const fd_location *masked_location(fd_arena *arena, const fd_location *location) {
    if (!location) {
        return NULL;
    }
    fd_location *copy = fd_copy(arena, location, sizeof *location);
    mask_stack(arena, &copy->stack);
    mask_stack(arena, &copy->forward_stack);
    copy->user = masked_line(arena, location->user);
    copy->caller = masked_line(arena, location->caller);
    return copy;
}

static void mask_finding(fd_arena *arena, fd_finding *finding) {
    finding->locations[0] = masked_location(arena, finding->locations[0]);
    finding->locations[1] = masked_location(arena, finding->locations[1]);
    FD_DETACH(arena, finding->related);
    for (size_t i = 0; i < finding->related.count; i++) {
        finding->related.items[i].location =
            masked_location(arena, finding->related.items[i].location);
    }
}

static const char *masked_value(fd_arena *arena, const char *key, const char *value) {
    if (fd_starts_with(key, "source.")) {
        return fd_mask_source(arena, value);
    }
    return *value && fd_is_secret_name(key, strlen(key)) ? "***" : fd_mask_secrets(arena, value);
}

static void mask_excerpts(fd_arena *arena, fd_excerpts *excerpts) {
    for (int side = 0; side < 2; side++) {
        fd_settings *settings = &excerpts->environments[side];
        FD_DETACH(arena, *settings);
        for (size_t i = 0; i < settings->count; i++) {
            fd_setting *setting = &settings->items[i];
            setting->value = masked_value(arena, setting->key, setting->value);
        }
    }
    FD_DETACH(arena, excerpts->windows);
    for (size_t i = 0; i < excerpts->windows.count; i++) {
        fd_strings *lines = &excerpts->windows.items[i].lines;
        FD_DETACH(arena, *lines);
        for (size_t k = 0; k < lines->count; k++) {
            lines->items[k] = fd_mask_source(arena, lines->items[k]);
        }
    }
}

static void mask_env_diffs(fd_arena *arena, fd_report *report) {
    FD_DETACH(arena, report->env_diffs);
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        fd_env_diff *difference = &report->env_diffs.items[i];
        for (int side = 0; side < 2; side++) {
            difference->values[side] =
                masked_value(arena, difference->key, difference->values[side]);
        }
    }
}

static fd_imported_evidence *imported_of(fd_arena *arena, const fd_report *report) {
    static const char *const limits[] = {
        "Tensors were compared by their fingerprints. Relative errors are estimates, unless they "
        "are marked as exact.",
        "Only the source near the first findings is quoted, and source does not show which branch "
        "ran.",
        "Hypotheses are unproven.", "What looks like a credential is masked as ***."};
    fd_imported_evidence *imported = FD_NEW(arena, fd_imported_evidence, 1);
    imported->kind = "firstdiff packet";
    imported->question = report->question;
    imported->observations = report->excerpts->observations;
    /* An audit compares the tensors themselves. */
    for (size_t i = report->audit != NULL; i < FD_COUNT(limits); i++) {
        FD_PUSH(arena, imported->limits, limits[i]);
    }
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            FD_PUSH(arena, imported->drifted, report->replicated.items[i].name);
        }
    }
    return imported;
}

/* A copy with secrets masked, which always has imported evidence and excerpts. It borrows from the
 * original and from `arena`, and is not freed. */
static fd_report shareable_report(fd_arena *arena, const fd_report *report) {
    fd_report copy = *report;
    copy.arena = (fd_arena){0};
    copy.excerpts = report->excerpts ? fd_copy(arena, report->excerpts, sizeof(fd_excerpts))
                                     : FD_NEW(arena, fd_excerpts, 1);
    copy.imported = report->imported ? report->imported : imported_of(arena, &copy);
    copy.replicated.count = 0;
    mask_excerpts(arena, copy.excerpts);
    mask_env_diffs(arena, &copy);
    FD_DETACH(arena, copy.findings);
    for (size_t i = 0; i < copy.findings.count; i++) {
        mask_finding(arena, &copy.findings.items[i]);
    }
    return copy;
}

/* Members of the report that are indented by more share a line with their parent. */
enum { DEEPEST_INDENT = 4, LONGEST_LINE = 400, MOST_SUMMARIES = 12 };

typedef struct writing {
    FILE *out;
    fd_arena arena;
    FILE *buffer;
    char *document;
    size_t document_size;
} writing;

/* A packet is pasted into terminals and tickets, so what they would obey or hide becomes U+FFFD. So
 * does the first dash of what would pass for a heading. */
static void write_plain(FILE *out, const char *text, bool is_source) {
    size_t count = 0;
    for (; *text && (count < LONGEST_LINE || !is_source); count++) {
        uint32_t character = 0;
        const size_t length = fd_decode_utf8(text, &character);
        if (!length || (fd_is_unprintable(character) && character != '\t') ||
            fd_starts_with(text, is_source ? FD_OBSERVATIONS_HEADING : "---")) {
            fputs("\xef\xbf\xbd", out);
        } else {
            fwrite(text, 1, length, out);
        }
        text += length ? length : 1;
    }
    fputs(*text ? "..." : "", out);
}

static void write_preface(FILE *out, const fd_report *report) {
    fprintf(out,
            FD_PACKET_OPENING " `firstdiff explain FILE` reads it back.\nThe verdict is: %s.\n",
            fd_verdict_name(report->verdict));
    for (size_t i = 0; i < report->findings.count && i < MOST_SUMMARIES; i++) {
        const fd_finding *finding = &report->findings.items[i];
        fprintf(out, "Finding %zu (%s, rank %" PRId64, i + 1, fd_cause_name(finding->cause),
                finding->rank);
        if (finding->step != FD_UNKNOWN_STEP) {
            fprintf(out, ", step %" PRId64, finding->step);
        }
        fputs("): ", out);
        write_plain(out, finding->text.summary, false);
        fputc('\n', out);
    }
}

static bool holds(const fd_settings *settings, const fd_setting *setting) {
    for (size_t i = 0; i < settings->count; i++) {
        if (fd_equal(settings->items[i].key, setting->key)) {
            return fd_equal(settings->items[i].value, setting->value);
        }
    }
    return false;
}

/* Writes those of `settings` that `other` shares, or those that it does not. */
static void write_settings(FILE *out, const char *whose, const fd_settings *settings,
                           const fd_settings *other, bool shared) {
    fd_json json = {.out = out};
    for (size_t i = 0; i < settings->count; i++) {
        if (holds(other, &settings->items[i]) != shared) {
            continue;
        }
        if (json.depth == 0) {
            fprintf(out, "\n" FD_ENVIRONMENT_HEADING " (%s) ---\n", whose);
            fd_json_object(&json, NULL, FD_JSON_LINES);
        }
        fd_json_string(&json, settings->items[i].key, settings->items[i].value);
    }
    fd_json_finish(&json);
}

static void write_windows(FILE *out, const fd_excerpts *excerpts) {
    if (excerpts->windows.count) {
        fprintf(out,
                "\n--- Source context ---\nThe %d lines before and after each place; overlapping "
                "windows are merged.\n",
                FD_WINDOW_REACH);
    }
    for (size_t i = 0; i < excerpts->windows.count; i++) {
        const fd_window *window = &excerpts->windows.items[i];
        fputs("\n--- ", out);
        write_plain(out, window->label, false);
        fprintf(out, ":%" PRIu32 "-%zu (surrounding context) ---\n", window->first,
                window->first + window->lines.count - 1);
        for (size_t k = 0; k < window->lines.count; k++) {
            fprintf(out, "%zu:%s", window->first + k, *window->lines.items[k] ? " " : "");
            write_plain(out, window->lines.items[k], true);
            fputc('\n', out);
        }
    }
}

static void write_call(writing *at, fd_json *json, const fd_location *location, int run) {
    fd_json_object(json, NULL, FD_JSON_ONE_LINE);
    fd_json_string(json, "run", run ? "run2" : "run1");
    fd_json_string(json, "operation", location->op);
    if (location->user) {
        fd_json_string(json, "source_file", fd_cited_path(&at->arena, run, location->user->file));
        fd_json_count(json, "captured_source_line", location->user->line);
        fd_json_string(json, "function", location->user->function);
    }
    fd_json_close(json);
}

static void write_ranks(writing *at, fd_json *json, const fd_report *report) {
    fd_json_array(json, "ranks", FD_JSON_LINES);
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        fd_json_object(json, NULL, FD_JSON_LINES);
        fd_json_integer(json, "rank", finding->rank);
        fd_json_array(json, "observations", FD_JSON_LINES);
        for (int side = 0; side < 2; side++) {
            if (finding->locations[side]) {
                write_call(at, json, finding->locations[side], side && *report->runs[1]);
            }
        }
        fd_json_close(json);
        fd_json_close(json);
    }
    fd_json_close(json);
}

static void write_compactly(FILE *out, const char *document) {
    for (const char *line = document; *line;) {
        const size_t indent = strspn(line, " ");
        const size_t length = strcspn(line, "\n");
        const bool is_joined =
            indent > DEEPEST_INDENT || (indent == DEEPEST_INDENT && strchr("}]", line[indent]));
        if (line > document && !is_joined) {
            fprintf(out, "\n  %*s", (int)indent, "");
        }
        fwrite(line + indent, 1, length - indent, out);
        line += length + (line[length] != '\0');
    }
}

static fd_status write_observations(writing *at, const fd_report *report, fd_error *error) {
    /* The limits stand after the report, where OpGuard's are, and need not stand in it too. */
    fd_imported_evidence imported = *report->imported;
    fd_report inner = *report;
    imported.limits.count = 0;
    inner.imported = &imported;
    at->buffer = open_memstream(&at->document, &at->document_size);
    if (!at->buffer || fd_report_write_json(&inner, at->buffer, NULL) != FD_OK) {
        return FD_OUT_OF_MEMORY(error);
    }
    fputs("\n" FD_OBSERVATIONS_HEADING "\n", at->out);
    fd_json json = {.out = at->out};
    fd_json_object(&json, NULL, FD_JSON_LINES);
    fd_json_string(&json, "kind", "origins found by firstdiff");
    fd_json_integer(&json, FD_PACKET_FORMAT_KEY, FD_PACKET_FORMAT);
    fd_json_string(&json, "question", fd_question_name(report->imported->question));
    write_ranks(at, &json, report);
    fputs(",\n  \"report\": ", at->out);
    write_compactly(at->out, at->document);
    fd_json_strings(&json, "limits", &report->imported->limits, FD_JSON_LINES);
    fd_json_finish(&json);
    return fd_finish_output(at->out, error);
}

static fd_status write_packet(const fd_report *worded, void *context, fd_error *error) {
    writing *at = context;
    const fd_report report = shareable_report(&at->arena, worded);
    const fd_settings *settings = report.excerpts->environments;
    write_preface(at->out, &report);
    write_settings(at->out, "both runs", &settings[0], &settings[1], true);
    write_settings(at->out, "run1", &settings[0], &settings[1], false);
    write_settings(at->out, "run2", &settings[1], &settings[0], false);
    write_windows(at->out, report.excerpts);
    return write_observations(at, &report, error);
}

fd_status fd_report_write_evidence(const fd_report *report, FILE *out, fd_error *error) {
    if (!report || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_report_write_evidence needs a report and a stream");
    }
    writing at = {.out = out};
    const fd_status status = fd_write_worded(report, write_packet, &at, error);
    if (at.buffer) {
        fclose(at.buffer);
    }
    free(at.document);
    fd_arena_free(&at.arena);
    return status;
}
