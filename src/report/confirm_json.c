/* What `confirm` found, as one JSON document. docs/reference/json.md lists the fields, which may be
 * added to but never renamed or dropped. */
#include <math.h>

#include "base/json_writer.h"
#include "confirm/confirmation.h"
#include "model/names.h"
#include "trace/describe.h"

enum { CONFIRMATION_FORMAT = 1 };

static const char *const sides[] = {"a", "b"};

static void write_numbers(fd_json *json, const char *key, const int64_t *numbers, size_t count) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < count; i++) {
        fd_json_integer(json, NULL, numbers[i]);
    }
    fd_json_close(json);
}

static void write_if(fd_json *json, const char *key, bool is_known, uint64_t value) {
    if (is_known) {
        fd_json_count(json, key, value);
    } else {
        fd_json_null(json, key);
    }
}

static void write_element(fd_json *json, fd_arena *arena, const char *key,
                          const fd_comparison *pair, uint64_t position) {
    int64_t index[FD_MAX_DIMS];
    fd_element_index(pair->tensors[0], position, index);
    fd_json_object(json, key, FD_JSON_ONE_LINE);
    write_numbers(json, "index", index, (size_t)pair->tensors[0]->ndim);
    for (int side = 0; side < 2; side++) {
        fd_json_string(json, sides[side], fd_element_text(arena, pair->tensors[side], position));
    }
    fd_json_close(json);
}

static void write_places(fd_json *json, fd_arena *arena, const fd_comparison *pair) {
    const fd_discrepancy *found = &pair->found;
    fd_json_array(json, "dimensions", FD_JSON_LINES);
    for (int dim = 0; found->differing && dim < pair->tensors[0]->ndim; dim++) {
        const fd_differing_axis *axis = &found->axes[dim];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_count(json, "count", axis->count);
        write_numbers(json, "first", axis->first,
                      axis->count < FD_MOST_INDICES ? axis->count : FD_MOST_INDICES);
        fd_json_integer(json, "last", axis->last);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_array(json, "first", FD_JSON_LINES);
    for (size_t i = 0; i < found->differing && i < FD_MOST_SAMPLES; i++) {
        write_element(json, arena, NULL, pair, found->samples[i]);
    }
    fd_json_close(json);
    if (isnan(found->absolute)) {
        fd_json_null(json, "worst");
    } else {
        write_element(json, arena, "worst", pair, found->worst);
    }
}

static void write_comparison(fd_json *json, fd_arena *arena, const fd_confirmation *confirmation,
                             const fd_comparison *pair) {
    const fd_discrepancy *found = &pair->found;
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_string(json, "title", pair->title);
    fd_json_string(json, "within_run", pair->only_side < 0 ? NULL : sides[pair->only_side]);
    for (int side = 0; side < 2; side++) {
        const fd_rerun *rerun = &confirmation->reruns[pair->only_side < 0 ? side : pair->only_side];
        const fd_tensor *tensor = pair->tensors[side];
        fd_json_object(json, sides[side], FD_JSON_ONE_LINE);
        fd_json_string(json, "file", rerun->saved_ops[pair->part].path);
        fd_json_string(json, "name", pair->names[side]);
        fd_json_string(json, "dtype", fd_dtype_name(tensor->dtype));
        write_numbers(json, "shape", tensor->shape, (size_t)tensor->ndim);
        fd_json_close(json);
    }
    fd_json_flag(json, "equal", !fd_is_discrepant(found));
    write_if(json, "elements", found->same_shape, found->elements);
    write_if(json, "differing", found->same_shape, found->differing);
    fd_json_count(json, "not_finite", found->not_finite);
    fd_json_count(json, "signed_zeros", found->signed_zeros);
    fd_json_real(json, "max_absolute_error", found->absolute);
    fd_json_real(json, "max_relative_error", found->relative);
    write_if(json, "max_ulp_error", found->has_ulps, found->ulps);
    fd_json_real(json, "relative_error", found->relative_l2);
    write_if(json, "only_bit", found->only_bit >= 0, (uint64_t)found->only_bit);
    fd_json_flag(json, "permutation", found->is_permutation);
    write_if(json, "permuted_dimension", found->permuted_axis >= 0, (uint64_t)found->permuted_axis);
    write_places(json, arena, pair);
    fd_json_close(json);
}

static void write_rerun(fd_json *json, const char *key, const fd_rerun *rerun) {
    static const char *const outcomes[] = {
        [FD_NOT_RERUN] = "not_run",         [FD_REPRODUCED] = "followed",
        [FD_SAME_INPUTS] = "other_results", [FD_DEVIATED] = "other_inputs",
        [FD_NOT_REACHED] = "not_reached",   [FD_NOT_SAVED] = "not_saved"};
    fd_json_object(json, key, FD_JSON_LINES);
    fd_json_string(json, "command", rerun->launch.masked_text);
    fd_json_string(json, "directory", rerun->launch.directory);
    fd_json_strings(json, "changed_files", &rerun->launch.changed_files, FD_JSON_LINES);
    fd_json_string(json, "outcome", outcomes[rerun->result]);
    fd_json_string(json, "summary", rerun->explanation);
    fd_json_object(json, "files", FD_JSON_LINES);
    for (fd_part part = FD_PART_OP; part < FD_PART_COUNT; part++) {
        fd_json_string(json, fd_part_name(part), rerun->saved_ops[part].path);
    }
    fd_json_close(json);
    fd_json_count(json, "replays", rerun->replays);
    fd_json_count(json, "distinct_results", rerun->distinct_replays);
    fd_json_close(json);
}

static void write_finding(fd_json *json, const fd_confirmation *confirmation) {
    const fd_finding *finding = confirmation->finding;
    if (!finding) {
        fd_json_null(json, "finding");
        return;
    }
    fd_json_object(json, "finding", FD_JSON_LINES);
    fd_json_count(json, "number", fd_finding_number(confirmation));
    fd_json_count(json, "of", confirmation->report->findings.count);
    fd_json_string(json, "cause", fd_cause_name(finding->cause));
    fd_json_integer(json, "step", finding->step);
    fd_json_integer(json, "rank", finding->rank);
    fd_json_string(json, "phase", fd_phase_name(finding->phase));
    fd_json_string(json, "module", finding->module);
    fd_json_string(json, "summary", finding->text.summary);
    fd_json_object(json, "op", FD_JSON_ONE_LINE);
    for (int side = 0; side < 2; side++) {
        fd_json_string(json, sides[side],
                       finding->locations[side] ? finding->locations[side]->op : NULL);
    }
    fd_json_close(json);
    fd_json_close(json);
}

static void write_replay(fd_json *json, const fd_confirmation *confirmation) {
    static const char *const replay_verdicts[] = {[FD_NOT_REPLAYED] = "not_replayed",
                                                  [FD_NONDETERMINISTIC_KERNEL] =
                                                      "nondeterministic_kernel",
                                                  [FD_ANOTHER_KERNEL] = "another_kernel",
                                                  [FD_ONE_OFF_FAULT] = "one_off_fault",
                                                  [FD_UNSETTLED] = "unsettled"};
    if (!confirmation->replay_explanation) {
        fd_json_null(json, "replay");
        return;
    }
    fd_json_object(json, "replay", FD_JSON_LINES);
    fd_json_string(json, "conclusion", replay_verdicts[confirmation->replay_verdict]);
    fd_json_string(json, "summary", confirmation->replay_explanation);
    fd_json_string(json, "script", confirmation->script);
    fd_json_close(json);
}

void fd_write_confirmation_json(const fd_confirmation *confirmation, fd_arena *arena, FILE *out) {
    fd_json json = {.out = out};
    fd_json_object(&json, NULL, FD_JSON_LINES);
    fd_json_integer(&json, "format", CONFIRMATION_FORMAT);
    fd_json_string(&json, "verdict", fd_verdict_name(confirmation->verdict));
    fd_json_string(&json, "summary", confirmation->summary);
    fd_json_object(&json, "runs", FD_JSON_ONE_LINE);
    for (int side = 0; side < 2; side++) {
        fd_json_string(&json, sides[side], confirmation->report->runs[side]);
    }
    fd_json_close(&json);
    write_finding(&json, confirmation);
    fd_json_string(&json, "folder", confirmation->folder);
    fd_json_object(&json, "reruns", FD_JSON_LINES);
    for (int side = 0; side < 2; side++) {
        write_rerun(&json, sides[side], &confirmation->reruns[side]);
    }
    fd_json_close(&json);
    fd_json_array(&json, "tensors", FD_JSON_LINES);
    for (size_t i = 0; i < confirmation->comparisons.count; i++) {
        write_comparison(&json, arena, confirmation, &confirmation->comparisons.items[i]);
    }
    fd_json_close(&json);
    write_replay(&json, confirmation);
    fd_json_strings(&json, "notes", &confirmation->notes, FD_JSON_LINES);
    fd_json_finish(&json);
}
