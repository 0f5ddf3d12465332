/* Reads back a packet that firstdiff wrote. It holds the JSON report itself, under "report", so
 * this file is the inverse of report/json.c. Nothing is diagnosed again: the findings arrive in
 * words, and stay FD_QUOTED. */
#include <math.h>

#include "import/call.h"
#include "import/packet.h"
#include "model/location.h"
#include "model/names.h"
#include "model/packet_layout.h"
#include "trace/describe.h"

/* The string under a key, or "", copied into the report. */
static const char *kept_text(fd_report *report, const fd_json_node *object, const char *key) {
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

static fd_size size_at(const fd_json_node *object) {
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

/* A packet of an earlier release has none. */
static fd_finding_kind kind_at(const fd_json_node *object) {
    int kind = FD_KIND_FAULT;
    while (kind > FD_KIND_UNSET && !fd_equal(fd_json_text_at(object, "kind", ""),
                                             fd_finding_kind_name((fd_finding_kind)kind))) {
        kind--;
    }
    return (fd_finding_kind)kind;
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
    const fd_line line = {kept_text(report, node, "file"), kept_text(report, node, "function"),
                          kept_text(report, node, "source"),
                          (uint32_t)fd_json_integer_at(node, "line", 0)};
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
                            .host = kept_text(report, node, "host"),
                            .op = kept_text(report, node, "op"),
                            .node = kept_text(report, node, "backward_function"),
                            .module = kept_text(report, node, "module"),
                            .module_class = kept_text(report, node, "module_class"),
                            .stack = read_stack(report, fd_json_member(node, "stack")),
                            .forward_stack =
                                read_stack(report, fd_json_member(node, "forward_stack")),
                            .user = read_line(report, fd_json_member(node, "user_line")),
                            .caller = read_line(report, fd_json_member(node, "library_line"))};
    fd_keep_strings(report, node, "inputs", &location.inputs);
    fd_keep_strings(report, node, "outputs", &location.outputs);
    return fd_copy(&report->arena, &location, sizeof location);
}

static fd_remark quoted(const char *text) {
    return (fd_remark){.type = FD_QUOTED_REMARK, .text = text};
}

static void read_remarks_and_chain(fd_report *report, const fd_json_node *node,
                                   fd_finding *finding) {
    fd_strings notes = {0};
    fd_keep_strings(report, node, "notes", &notes);
    for (size_t i = 0; i < notes.count; i++) {
        fd_add_note(report, finding, quoted(notes.items[i]));
    }
    FD_JSON_EACH(related, fd_json_member(node, "related")) {
        FD_PUSH(&report->arena, finding->related,
                (fd_related){quoted(kept_text(report, related, "label")),
                             read_location(report, fd_json_member(related, "place"))});
    }
    FD_JSON_EACH(link, fd_json_member(node, "chain")) {
        FD_PUSH(&report->arena, finding->chain,
                (fd_chain_link){.name = kept_text(report, link, "name"),
                                .module = kept_text(report, link, "module"),
                                .rank = fd_json_integer_at(link, "rank", 0),
                                .step = fd_json_integer_at(link, "step", FD_UNKNOWN_STEP),
                                .relative_error = fd_json_number_at(link, "relative_error", NAN)});
    }
}

static fd_status read_finding(const fd_packet *packet, const fd_json_node *node, fd_finding *out,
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
    *out =
        (fd_finding){.type = FD_QUOTED,
                     .cause = (fd_cause)cause,
                     .kind = kind_at(node),
                     .confidence = confidence_at(node),
                     .step = fd_json_integer_at(node, "step", FD_UNKNOWN_STEP),
                     .rank = fd_json_integer_at(node, "rank", 0),
                     .phase = phase_at(node),
                     .module = kept_text(report, node, "module"),
                     .relative_error = fd_json_number_at(node, "relative_error", NAN),
                     .error_is_exact = fd_json_flag_at(node, "error_is_exact"),
                     .size = size_at(node),
                     .text = {kept_text(report, node, "summary"), kept_text(report, node, "next")},
                     .locations = {read_location(report, fd_json_member(node, "a")),
                                   read_location(report, fd_json_member(node, "b"))},
                     .chain_length = (size_t)fd_json_integer_at(node, "chain_length", 0),
                     .repeats = (uint64_t)fd_json_integer_at(node, "repeats", 0)};
    out->both_run_the_line = fd_json_flag_at(node, "both_run_the_line");
    out->shows_not_finite = fd_mentions_not_finite(fd_json_text_at(node, "summary", ""));
    for (int side = 0; side < 2; side++) {
        out->ranks[side] = out->locations[side] ? out->locations[side]->rank : out->rank;
    }
    read_remarks_and_chain(report, node, out);
    return FD_OK;
}

static fd_elements read_elements(fd_report *report, const fd_json_node *value) {
    fd_elements elements = {0};
    const bool is_list = value && value->type == FD_JSON_ARRAY;
    if (!is_list && (!value || value->type != FD_JSON_NUMBER)) {
        return elements;
    }
    for (const fd_json_node *item = is_list ? value->first : value; item;
         item = is_list ? item->next : NULL) {
        FD_PUSH(&report->arena, elements,
                item->type == FD_JSON_NUMBER
                    ? (fd_element){item->number, item->integer, item->is_integer}
                    : (fd_element){.real = NAN});
    }
    return elements;
}

static fd_observation read_observation(fd_report *report, const fd_json_node *node) {
    fd_observation observation = {.rank = fd_json_integer_at(node, "rank", 0),
                                  .op = kept_text(report, node, "op"),
                                  .tensor = kept_text(report, node, "tensor"),
                                  .contrast = kept_text(report, node, "contrast"),
                                  .values = {read_elements(report, fd_json_member(node, "a")),
                                             read_elements(report, fd_json_member(node, "b"))},
                                  .relative_error = fd_json_number_at(node, "relative_error", NAN),
                                  .size = size_at(node)};
    for (int role = FD_LOCAL; role <= FD_RECEIVED; role++) {
        if (fd_equal(fd_json_text_at(node, "role", ""), fd_provenance_name((fd_provenance)role))) {
            observation.role = (fd_provenance)role;
        }
    }
    FD_JSON_EACH(range, fd_json_member(node, "regions")) {
        const fd_json_node *start = fd_json_first(range);
        if (start && start->is_integer && start->next && start->next->is_integer) {
            FD_PUSH(&report->arena, observation.regions,
                    (fd_byte_range){(uint64_t)start->integer, (uint64_t)start->next->integer});
        }
    }
    fd_keep_strings(report, node, "cites", &observation.cites);
    return observation;
}

static void read_imported(fd_report *report, const fd_json_node *document) {
    fd_imported_evidence *imported = report->imported;
    FD_JSON_EACH(node, fd_json_member(document, "observations")) {
        FD_PUSH(&report->arena, imported->observations, read_observation(report, node));
    }
    fd_keep_strings(report, document, "observed", &imported->observed);
    fd_keep_strings(report, document, "inferred", &imported->inferred);
    fd_keep_strings(report, document, "unknown", &imported->unknown);
    FD_JSON_EACH(node, fd_json_member(document, "hypotheses")) {
        FD_PUSH(&report->arena, report->hypotheses,
                (fd_hypothesis){.summary = kept_text(report, node, "summary"),
                                .test = kept_text(report, node, "test"),
                                .source = kept_text(report, node, "source"),
                                .workaround = kept_text(report, node, "workaround")});
    }
}

static fd_coverage read_coverage(const fd_json_node *node) {
    const int64_t ops = fd_json_integer_at(node, "ops", 0);
    const int64_t seen = fd_json_integer_at(node, "seen", 0);
    const int64_t regions = fd_json_integer_at(node, "unseen_regions", 0);
    return seen < 0 || seen > ops || regions < 0
               ? (fd_coverage){0}
               : (fd_coverage){(uint64_t)ops, (uint64_t)seen, (uint64_t)regions,
                               fd_json_flag_at(node, "has_kernels")};
}

static void read_scope(fd_report *report, const fd_json_node *document) {
    const fd_json_node *runs = fd_json_member(document, "runs");
    report->runs[0] = kept_text(report, runs, "a");
    report->runs[1] = kept_text(report, runs, "b");
    const fd_json_node *compared = fd_json_member(document, "compared");
    report->ranks = (uint64_t)fd_json_integer_at(compared, "ranks", 0);
    report->steps = (uint64_t)fd_json_integer_at(compared, "steps", 0);
    report->ops = (uint64_t)fd_json_integer_at(compared, "ops", 0);
    report->unfingerprinted = (uint64_t)fd_json_integer_at(compared, "unfingerprinted", 0);
    report->coverage = read_coverage(fd_json_member(document, "coverage"));
    report->offset = fd_json_integer_at(document, "offset", 0);
    report->tolerance = fd_json_number_at(document, "tolerance", 0);
    report->has_auto_tolerance = fd_json_flag_at(document, "passes_rounding");
    report->largest_error = fd_json_number_at(document, "largest_error", NAN);
    const fd_json_node *loss = fd_json_member(document, "loss");
    report->loss_differs = fd_json_first(loss) != NULL;
    report->loss_step = fd_json_integer_at(loss, "step", 0);
    report->losses[0] = fd_json_number_at(loss, "a", NAN);
    report->losses[1] = fd_json_number_at(loss, "b", NAN);
}

static void read_differences_and_warnings(fd_report *report, const fd_json_node *document) {
    FD_JSON_EACH(node, fd_json_member(document, "other_differences")) {
        FD_PUSH(&report->arena, report->env_diffs,
                (fd_env_diff){kept_text(report, node, "key"),
                              {kept_text(report, node, "a"), kept_text(report, node, "b")}});
    }
    fd_keep_strings(report, document, "drifted", &report->imported->drifted);
    fd_keep_strings(report, document, "lacking", &report->lacking);
    /* The JSON's warnings begin with what is lacking. */
    fd_strings warnings = {0};
    fd_keep_strings(report, document, "warnings", &warnings);
    for (size_t i = report->lacking.count; i < warnings.count; i++) {
        FD_PUSH(&report->arena, report->warnings, warnings.items[i]);
    }
}

static fd_status read_verdict(const fd_packet *packet, const fd_json_node *document,
                              fd_error *error) {
    fd_report *report = packet->report;
    for (int verdict = FD_IDENTICAL; verdict <= FD_INCONCLUSIVE; verdict++) {
        if (fd_equal(fd_json_text_at(document, "verdict", ""),
                     fd_verdict_name((fd_verdict)verdict))) {
            report->verdict = report->findings.count ? FD_DIVERGED : (fd_verdict)verdict;
            return FD_OK;
        }
    }
    return fd_json_reject(packet->name, document ? document : packet->observations, error,
                          "a packet of firstdiff's needs a \"report\" with a \"verdict\"; copy it "
                          "again");
}

fd_status fd_read_own_packet(fd_packet *packet, fd_error *error) {
    fd_report *report = packet->report;
    if (fd_json_integer_at(packet->observations, FD_PACKET_FORMAT_KEY, 0) != FD_PACKET_FORMAT) {
        return FD_FAIL(error, FD_INCOMPATIBLE,
                       "%s is in a packet format that this firstdiff does not know; upgrade it",
                       packet->name);
    }
    const fd_json_node *document = fd_json_member(packet->observations, "report");
    FD_JSON_EACH(node, fd_json_member(document, "findings")) {
        fd_finding finding;
        FD_TRY(read_finding(packet, node, &finding, error));
        FD_PUSH(&report->arena, report->findings, finding);
    }
    report->imported->kind = "firstdiff packet";
    for (int question = FD_ASKED_DIFF; question < FD_ASKED_EXPLAIN; question++) {
        if (fd_equal(fd_json_text_at(packet->observations, "question", ""),
                     fd_question_name((fd_question)question))) {
            report->imported->question = (fd_question)question;
        }
    }
    read_scope(report, document);
    read_imported(report, document);
    read_differences_and_warnings(report, document);
    return read_verdict(packet, document, error);
}
