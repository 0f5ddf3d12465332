/* The inverse of report/json.c, for one finding. */
#include <math.h>

#include "import/own_packet.h"
#include "model/location.h"
#include "model/names.h"
#include "trace/describe.h"

const char *fd_kept_text(fd_report *report, const fd_json_node *object, const char *key) {
    return fd_report_format(report, "%s", fd_json_text_at(object, key, ""));
}

void fd_keep_strings(fd_report *report, const fd_json_node *object, const char *key,
                     fd_strings *out) {
    FD_JSON_EACH(item, fd_json_member(object, key)) {
        if (item->type == FD_JSON_STRING) {
            FD_PUSH(&report->arena, *out, fd_report_format(report, "%s", item->text));
        }
    }
}

fd_size fd_size_at(const fd_json_node *object) {
    const char *size = fd_json_text_at(object, "size", "");
    if (fd_equal(size, "rounding")) {
        return FD_ROUNDING;
    }
    return fd_equal(size, "beyond_rounding") ? FD_BEYOND_ROUNDING : FD_SIZE_UNKNOWN;
}

static fd_phase phase_at(const fd_json_node *object) {
    int phase = FD_SETUP;
    while (phase < FD_OTHER &&
           !fd_equal(fd_json_text_at(object, "phase", ""), fd_phase_name((fd_phase)phase))) {
        phase++;
    }
    return (fd_phase)phase;
}

static fd_confidence confidence_at(const fd_json_node *object) {
    int level = FD_HIGH;
    while (level < FD_LOW && !fd_equal(fd_json_text_at(object, "confidence", ""),
                                       fd_confidence_name((fd_confidence)level))) {
        level++;
    }
    return (fd_confidence)level;
}

static const fd_line *read_line(fd_report *report, const fd_json_node *node) {
    if (!fd_json_first(node)) {
        return NULL;
    }
    const fd_line line = {
        fd_kept_text(report, node, "file"), fd_kept_text(report, node, "function"),
        fd_kept_text(report, node, "source"), (uint32_t)fd_json_integer_at(node, "line", 0)};
    return fd_copy(&report->arena, &line, sizeof line);
}

static fd_lines read_stack(fd_report *report, const fd_json_node *list) {
    fd_lines stack = {0};
    FD_JSON_EACH(frame, list) {
        const fd_line *line = read_line(report, frame);
        if (line) {
            FD_PUSH(&report->arena, stack, *line);
        }
    }
    return stack;
}

static const fd_location *read_location(fd_report *report, const fd_json_node *node) {
    if (!fd_json_first(node)) {
        return NULL;
    }
    fd_location location = {.side = fd_equal(fd_json_text_at(node, "run", ""), "b"),
                            .rank = fd_json_integer_at(node, "rank", 0),
                            .step = fd_json_integer_at(node, "step", FD_UNKNOWN_STEP),
                            .serial = (uint64_t)fd_json_integer_at(node, "serial", 0),
                            .phase = phase_at(node),
                            .host = fd_kept_text(report, node, "host"),
                            .op = fd_kept_text(report, node, "op"),
                            .node = fd_kept_text(report, node, "backward_function"),
                            .module = fd_kept_text(report, node, "module"),
                            .module_class = fd_kept_text(report, node, "module_class"),
                            .stack = read_stack(report, fd_json_member(node, "stack")),
                            .forward_stack =
                                read_stack(report, fd_json_member(node, "forward_stack")),
                            .user = read_line(report, fd_json_member(node, "user_line")),
                            .caller = read_line(report, fd_json_member(node, "library_line"))};
    fd_keep_strings(report, node, "inputs", &location.inputs);
    fd_keep_strings(report, node, "outputs", &location.outputs);
    return fd_copy(&report->arena, &location, sizeof location);
}

static void read_surroundings(fd_report *report, const fd_json_node *node, fd_finding *finding) {
    fd_strings notes = {0};
    fd_keep_strings(report, node, "notes", &notes);
    for (size_t i = 0; i < notes.count; i++) {
        fd_add_note(report, finding, fd_quoted_remark(notes.items[i]));
    }
    FD_JSON_EACH(related, fd_json_member(node, "related")) {
        FD_PUSH(&report->arena, finding->related,
                (fd_related){fd_quoted_remark(fd_kept_text(report, related, "label")),
                             read_location(report, fd_json_member(related, "place"))});
    }
    FD_JSON_EACH(hop, fd_json_member(node, "chain")) {
        FD_PUSH(&report->arena, finding->chain,
                (fd_chain_link){.name = fd_kept_text(report, hop, "name"),
                                .module = fd_kept_text(report, hop, "module"),
                                .rank = fd_json_integer_at(hop, "rank", 0),
                                .step = fd_json_integer_at(hop, "step", FD_UNKNOWN_STEP),
                                .relative_error = fd_json_number_at(hop, "relative_error", NAN)});
    }
}

fd_status fd_read_finding(const fd_packet *packet, const fd_json_node *node, fd_finding *out,
                          fd_error *error) {
    fd_report *report = packet->report;
    int cause = 0;
    while (cause <= FD_CAUSE_MISSING_SYNC &&
           !fd_equal(fd_json_text_at(node, "cause", ""), fd_cause_name((fd_cause)cause))) {
        cause++;
    }
    if (cause > FD_CAUSE_MISSING_SYNC) {
        return fd_json_reject(packet->name, node, error,
                              "a finding needs a \"cause\" that this firstdiff knows; upgrade it, "
                              "or copy the packet again");
    }
    *out = (fd_finding){
        .cause = (fd_cause)cause,
        .confidence = confidence_at(node),
        .step = fd_json_integer_at(node, "step", FD_UNKNOWN_STEP),
        .rank = fd_json_integer_at(node, "rank", 0),
        .phase = phase_at(node),
        .module = fd_kept_text(report, node, "module"),
        .relative_error = fd_json_number_at(node, "relative_error", NAN),
        .error_is_exact = fd_json_flag_at(node, "error_is_exact"),
        .size = fd_size_at(node),
        .text = {fd_kept_text(report, node, "summary"), fd_kept_text(report, node, "next")},
        .locations = {read_location(report, fd_json_member(node, "a")),
                      read_location(report, fd_json_member(node, "b"))},
        .chain_length = (size_t)fd_json_integer_at(node, "chain_length", 0),
        .repeats = (uint64_t)fd_json_integer_at(node, "repeats", 0)};
    for (int side = 0; side < 2; side++) {
        out->ranks[side] = out->locations[side] ? out->locations[side]->rank : out->rank;
    }
    read_surroundings(report, node, out);
    return FD_OK;
}
