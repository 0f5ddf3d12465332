/* Our packets hold the JSON report itself, under "report". */
#include "import/own_packet.h"

#include <math.h>

#include "model/location.h"
#include "model/names.h"
#include "model/packet_layout.h"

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
    fd_observation seen = {.rank = fd_json_integer_at(node, "rank", 0),
                           .op = fd_kept_text(report, node, "op"),
                           .tensor = fd_kept_text(report, node, "tensor"),
                           .contrast = fd_kept_text(report, node, "contrast"),
                           .values = {read_elements(report, fd_json_member(node, "a")),
                                      read_elements(report, fd_json_member(node, "b"))},
                           .relative_error = fd_json_number_at(node, "relative_error", NAN),
                           .size = fd_size_at(node)};
    for (int role = FD_LOCAL; role <= FD_RECEIVED; role++) {
        if (fd_equal(fd_json_text_at(node, "role", ""), fd_provenance_name((fd_provenance)role))) {
            seen.role = (fd_provenance)role;
        }
    }
    FD_JSON_EACH(range, fd_json_member(node, "regions")) {
        const fd_json_node *start = fd_json_first(range);
        if (start && start->is_integer && start->next && start->next->is_integer) {
            FD_PUSH(&report->arena, seen.regions,
                    (fd_byte_range){(uint64_t)start->integer, (uint64_t)start->next->integer});
        }
    }
    fd_keep_strings(report, node, "cites", &seen.cites);
    return seen;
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
                (fd_hypothesis){.summary = fd_kept_text(report, node, "summary"),
                                .test = fd_kept_text(report, node, "test"),
                                .source = fd_kept_text(report, node, "source"),
                                .workaround = fd_kept_text(report, node, "workaround")});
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
    report->runs[0] = fd_kept_text(report, runs, "a");
    report->runs[1] = fd_kept_text(report, runs, "b");
    const fd_json_node *compared = fd_json_member(document, "compared");
    report->ranks = (uint64_t)fd_json_integer_at(compared, "ranks", 0);
    report->steps = (uint64_t)fd_json_integer_at(compared, "steps", 0);
    report->ops = (uint64_t)fd_json_integer_at(compared, "ops", 0);
    report->unfingerprinted = (uint64_t)fd_json_integer_at(compared, "unfingerprinted", 0);
    report->coverage = read_coverage(fd_json_member(document, "coverage"));
    report->offset = fd_json_integer_at(document, "offset", 0);
    report->tolerance = fd_json_number_at(document, "tolerance", 0);
    report->largest_error = fd_json_number_at(document, "largest_error", NAN);
    const fd_json_node *loss = fd_json_member(document, "loss");
    report->loss_differs = fd_json_first(loss) != NULL;
    report->loss_step = fd_json_integer_at(loss, "step", 0);
    report->losses[0] = fd_json_number_at(loss, "a", NAN);
    report->losses[1] = fd_json_number_at(loss, "b", NAN);
}

static void read_surroundings(fd_report *report, const fd_json_node *document) {
    FD_JSON_EACH(node, fd_json_member(document, "other_differences")) {
        FD_PUSH(&report->arena, report->env_diffs,
                (fd_env_diff){fd_kept_text(report, node, "key"),
                              {fd_kept_text(report, node, "a"), fd_kept_text(report, node, "b")}});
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
        FD_TRY(fd_read_finding(packet, node, &finding, error));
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
    read_surroundings(report, document);
    return read_verdict(packet, document, error);
}
