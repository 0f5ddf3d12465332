/* The report as one JSON document. Scripts rely on these names: docs/reference/json.md lists them,
 * and fields may be added but never renamed or dropped. */
#include <math.h>

#include "base/json_writer.h"
#include "model/names.h"
#include "report/printer.h"
#include "report/sections.h"
#include "report/wording/wording.h"
#include "trace/describe.h"

enum { REPORT_FORMAT = 1 };

static const char *null_if_empty(const char *text) { return *text ? text : NULL; }

static void write_step(fd_json *json, int64_t step) {
    if (step == FD_UNKNOWN_STEP) {
        fd_json_null(json, "step");
    } else {
        fd_json_integer(json, "step", step);
    }
}

static void write_line(fd_json *json, const char *key, const fd_line *line) {
    if (!line) {
        fd_json_null(json, key);
        return;
    }
    fd_json_object(json, key, FD_JSON_ONE_LINE);
    fd_json_string(json, "file", line->file);
    fd_json_count(json, "line", line->line);
    fd_json_string(json, "function", line->function);
    fd_json_string(json, "source", line->text);
    fd_json_close(json);
}

static void write_stack(fd_json *json, const char *key, const fd_lines *stack) {
    fd_json_array(json, key, FD_JSON_LINES);
    for (size_t i = 0; i < stack->count; i++) {
        write_line(json, NULL, &stack->items[i]);
    }
    fd_json_close(json);
}

static void write_location(fd_json *json, const char *key, const fd_location *location) {
    if (!location) {
        fd_json_null(json, key);
        return;
    }
    fd_json_object(json, key, FD_JSON_LINES);
    fd_json_string(json, "run", location->side == 0 ? "a" : "b");
    fd_json_integer(json, "rank", location->rank);
    fd_json_string(json, "host", location->host);
    write_step(json, location->step);
    fd_json_count(json, "serial", location->serial);
    fd_json_string(json, "phase", fd_phase_name(location->phase));
    fd_json_string(json, "op", location->op);
    fd_json_string(json, "backward_function", null_if_empty(location->node));
    fd_json_string(json, "module", location->module);
    fd_json_string(json, "module_class", location->module_class);
    fd_json_strings(json, "inputs", &location->inputs, FD_JSON_ONE_LINE);
    fd_json_strings(json, "outputs", &location->outputs, FD_JSON_ONE_LINE);
    write_line(json, "user_line", location->user);
    write_line(json, "library_line", location->caller);
    write_stack(json, "stack", &location->stack);
    write_stack(json, "forward_stack", &location->forward_stack);
    fd_json_close(json);
}

static void write_related(fd_json *json, const fd_finding *finding) {
    fd_json_array(json, "related", FD_JSON_LINES);
    for (size_t i = 0; i < finding->related.count; i++) {
        fd_json_object(json, NULL, FD_JSON_LINES);
        fd_json_string(json, "label", finding->related.items[i].label.text);
        write_location(json, "place", finding->related.items[i].location);
        fd_json_close(json);
    }
    fd_json_close(json);
}

static void write_chain(fd_json *json, const fd_finding *finding) {
    fd_json_array(json, "chain", FD_JSON_LINES);
    for (size_t i = 0; i < finding->chain.count; i++) {
        const fd_chain_link *hop = &finding->chain.items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "name", hop->name);
        fd_json_string(json, "module", hop->module);
        fd_json_integer(json, "rank", hop->rank);
        write_step(json, hop->step);
        fd_json_real(json, "relative_error", hop->relative_error);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_count(json, "chain_length", finding->chain_length);
}

static void write_finding(fd_json *json, const fd_finding *finding) {
    static const char *const sizes[] = {[FD_SIZE_UNKNOWN] = NULL,
                                        [FD_ROUNDING] = "rounding",
                                        [FD_BEYOND_ROUNDING] = "beyond_rounding"};
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_string(json, "cause", fd_cause_name(finding->cause));
    fd_json_string(json, "kind", fd_finding_kind_name(finding->kind));
    fd_json_string(json, "confidence", fd_confidence_name(finding->confidence));
    write_step(json, finding->step);
    fd_json_integer(json, "rank", finding->rank);
    fd_json_string(json, "phase", fd_phase_name(finding->phase));
    fd_json_string(json, "module", finding->module);
    fd_json_real(json, "relative_error", finding->relative_error);
    fd_json_flag(json, "error_is_exact", finding->error_is_exact);
    fd_json_string(json, "size", sizes[finding->size]);
    fd_json_string(json, "summary", finding->text.summary);
    fd_json_string(json, "next", finding->text.next);
    fd_json_array(json, "notes", FD_JSON_LINES);
    for (size_t i = 0; i < finding->notes.count; i++) {
        fd_json_string(json, NULL, finding->notes.items[i].text);
    }
    fd_json_close(json);
    fd_json_count(json, "repeats", finding->repeats);
    if (!finding->locations[0] != !finding->locations[1]) {
        fd_json_flag(json, "both_run_the_line", finding->both_run_the_line);
    }
    write_location(json, "a", finding->locations[0]);
    write_location(json, "b", finding->locations[1]);
    fd_json_spike(json, finding);
    write_related(json, finding);
    write_chain(json, finding);
    fd_json_close(json);
}

static void write_lengths(fd_json *json, const fd_lengths *lengths) {
    if (lengths->unit == FD_EQUAL_LENGTHS) {
        fd_json_null(json, "lengths");
        return;
    }
    fd_json_object(json, "lengths", FD_JSON_ONE_LINE);
    fd_json_string(json, "unit", fd_length_unit(lengths));
    for (int side = 0; side < 2; side++) {
        fd_json_array(json, side ? "b" : "a", FD_JSON_ONE_LINE);
        fd_json_integer(json, NULL, lengths->first[side]);
        fd_json_integer(json, NULL, lengths->end[side]);
        fd_json_close(json);
    }
    fd_json_close(json);
}

static void write_scope(fd_json *json, const fd_report *report) {
    fd_json_object(json, "runs", FD_JSON_ONE_LINE);
    fd_json_string(json, "a", report->runs[0]);
    fd_json_string(json, "b", null_if_empty(report->runs[1]));
    fd_json_close(json);
    fd_json_object(json, "compared", FD_JSON_ONE_LINE);
    fd_json_count(json, "ranks", report->ranks);
    fd_json_count(json, "steps", report->steps);
    fd_json_count(json, "ops", report->ops);
    fd_json_count(json, "unfingerprinted", report->unfingerprinted);
    fd_json_close(json);
    write_lengths(json, &report->lengths);
    fd_json_coverage(json, report);
    fd_json_boundaries(json, report);
    fd_json_levels(json, report);
    fd_json_tokens(json, report);
    fd_json_integer(json, "offset", report->offset);
    fd_json_real(json, "tolerance", report->tolerance > 0 ? report->tolerance : NAN);
    fd_json_flag(json, "passes_rounding", report->has_auto_tolerance);
}

static void write_loss(fd_json *json, const fd_report *report) {
    fd_json_flag(json, "loss_agrees", fd_loss_agrees(report));
    if (!report->loss_differs) {
        fd_json_null(json, "loss");
        return;
    }
    fd_json_object(json, "loss", FD_JSON_ONE_LINE);
    fd_json_integer(json, "step", report->loss_step);
    fd_json_real(json, "a", report->losses[0]);
    fd_json_real(json, "b", report->losses[1]);
    fd_json_close(json);
}

static void write_env_diffs(fd_json *json, const fd_report *report) {
    fd_json_array(json, "other_differences", FD_JSON_LINES);
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        const fd_env_diff *difference = &report->env_diffs.items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "key", difference->key);
        fd_json_string(json, "a", null_if_empty(difference->values[0]));
        fd_json_string(json, "b", null_if_empty(difference->values[1]));
        fd_json_close(json);
    }
    fd_json_close(json);
}

static void write_warnings(fd_json *json, const fd_report *report) {
    fd_json_strings(json, "lacking", &report->lacking, FD_JSON_LINES);
    fd_json_array(json, "warnings", FD_JSON_LINES);
    for (size_t i = 0; i < report->lacking.count; i++) {
        fd_json_string(json, NULL, report->lacking.items[i]);
    }
    for (size_t i = 0; i < report->warnings.count; i++) {
        fd_json_string(json, NULL, report->warnings.items[i]);
    }
    fd_json_close(json);
}

static fd_status write_json(const fd_report *report, void *out, fd_error *error) {
    fd_json json = {.out = out};
    fd_json_object(&json, NULL, FD_JSON_LINES);
    fd_json_integer(&json, "format", REPORT_FORMAT);
    fd_json_string(&json, "question", fd_question_name(report->question));
    fd_json_string(&json, "verdict", fd_verdict_name(report->verdict));
    fd_json_string(&json, "difference", fd_finding_kind_name(fd_difference_of(report)));
    write_scope(&json, report);
    fd_json_real(&json, "largest_error", report->largest_error);
    write_loss(&json, report);
    if (report->differing_result) {
        fd_json_string(&json, "differing_result", report->differing_result);
    }
    fd_json_array(&json, "findings", FD_JSON_LINES);
    for (size_t i = 0; i < report->findings.count; i++) {
        write_finding(&json, &report->findings.items[i]);
    }
    fd_json_close(&json);
    fd_json_imported(&json, report);
    fd_json_audit(&json, report);
    fd_json_hypotheses(&json, report);
    write_env_diffs(&json, report);
    if (report->imported) {
        fd_json_strings(&json, "drifted", &report->imported->drifted, FD_JSON_LINES);
    } else {
        fd_json_replicas(&json, report);
    }
    write_warnings(&json, report);
    fd_json_finish(&json);
    return fd_finish_output(out, error);
}

fd_status fd_report_write_json(const fd_report *report, FILE *out, fd_error *error) {
    if (!report || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_report_write_json needs a report and a stream");
    }
    return fd_write_worded(report, write_json, out, error);
}
