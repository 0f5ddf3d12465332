/* Tells a timeline from a packet by its content, and has the right reader fill the report. */
#include "import/explain.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "catalogue/catalogue.h"
#include "import/own_packet.h"
#include "import/sightings.h"
#include "import/timeline.h"
#include "model/location.h"
#include "model/options.h"
#include "model/packet_layout.h"

typedef struct request {
    const char *path; /* NULL if `input` is open already */
    fd_input_stream *input;
    const fd_options *options;
    fd_report *report;
    fd_arena scratch;
} request;

/* Where some text first stands in the window; its end if nowhere. */
static const char *find(const fd_input_stream *input, const char *key) {
    const char *found = memmem(input->at, fd_input_stream_size(input), key, strlen(key));
    return found ? found : input->end;
}

/* The length of the white space, quote marks and Markdown fence that the input opens with. */
static size_t opening_length(const fd_input_stream *input) {
    size_t length = 0;
    while (length < fd_input_stream_size(input) && input->at[length] &&
           strchr(" \t\r\n\"'`~json", input->at[length])) {
        length++;
    }
    return length;
}

/* Where a timeline's JSON opens, or NULL for a packet. JSON that is too long to see the end of can
 * only be a timeline, unless it shows itself as a packet. */
static const char *find_timeline(const fd_input_stream *input) {
    const char *start = input->at + opening_length(input);
    const bool is_json = start < input->end && (*start == '{' || *start == '[');
    const char *observations = find(input, "\"observations\"");
    const char *events = find(input, "\"traceEvents\"");
    if (events < observations && find(input, FD_OBSERVATIONS_HEADING) == input->end) {
        return is_json ? start : memrchr(input->at, '{', (size_t)(events - input->at));
    }
    const bool lists_events = is_json && *start == '[' && find(input, "\"ph\"") < observations;
    return lists_events || (is_json && observations == input->end && !input->has_ended) ? start
                                                                                        : NULL;
}

static fd_status check_packet_text(fd_input_stream *input, fd_error *error) {
    if (fd_input_stream_size(input) > FD_LONGEST_PACKET) {
        return FD_FAIL(error, FD_INVALID,
                       "%s is no timeline, and is over the limit of %d MB for a packet; check that "
                       "it is the right file, or leave some ranks out",
                       input->name, FD_LONGEST_PACKET >> 20);
    }
    if (opening_length(input) == fd_input_stream_size(input)) {
        return FD_FAIL(error, FD_FOREIGN,
                       "%s is empty; give an evidence packet or an OpGuard timeline", input->name);
    }
    const char *zero = memchr(input->at, '\0', fd_input_stream_size(input));
    if (zero) {
        fd_input_stream_advance(input, (size_t)(zero - input->at));
        return FD_FAIL(error, FD_FOREIGN,
                       "%s: line %" PRIu64 ", column %" PRIu64
                       ": a zero byte, so this is not text; "
                       "give a packet or a timeline, plain or gzipped, as UTF-8 or UTF-16",
                       input->name, input->line, fd_input_stream_column(input));
    }
    return FD_OK;
}

static bool has_hypothesis(const fd_report *report, size_t count, const fd_hypothesis *other) {
    for (size_t i = 0; i < count; i++) {
        if (fd_equal(report->hypotheses.items[i].test, other->test) &&
            fd_equal(report->hypotheses.items[i].source, other->source)) {
            return true;
        }
    }
    return false;
}

/* A packet of ours comes with hypotheses, to which the reader's catalogue may add. */
static fd_status consult_catalogue(request *asked, fd_error *error) {
    fd_report *report = asked->report;
    fd_clues clues = {0};
    for (int side = 0; side < 2; side++) {
        const fd_settings *settings = &report->excerpts->environments[side];
        for (size_t i = 0; i < settings->count; i++) {
            fd_add_environment_clue(&asked->scratch, &clues, settings->items[i].key,
                                    settings->items[i].value);
        }
    }
    const size_t carried = report->hypotheses.count;
    FD_TRY(fd_consult_catalogue(report, asked->options, &clues, error));
    size_t kept = carried;
    for (size_t i = carried; i < report->hypotheses.count; i++) {
        if (!has_hypothesis(report, carried, &report->hypotheses.items[i])) {
            report->hypotheses.items[kept++] = report->hypotheses.items[i];
        }
    }
    report->hypotheses.count = kept;
    return FD_OK;
}

static void conclude(fd_report *report) {
    const fd_verdict quiet = report->lacking.count ? FD_INCONCLUSIVE : FD_IDENTICAL;
    report->verdict = report->findings.count ? FD_DIVERGED : quiet;
}

static fd_status explain_observations(request *asked, fd_packet *packet, fd_error *error) {
    fd_report *report = asked->report;
    fd_rank_reports sightings = {0};
    FD_TRY(fd_read_sightings(packet, &sightings, error));
    for (size_t i = 0; i < packet->caveats.count; i++) {
        fd_add_message(report, &report->imported->limits, "%s", packet->caveats.items[i]);
    }
    fd_diagnose_sightings(packet, &sightings);
    const bool circumstances_differ = fd_compare_circumstances(report, &sightings);
    conclude(report);
    FD_TRY(consult_catalogue(asked, error));
    fd_add_general_hypotheses(report, circumstances_differ);
    return FD_OK;
}

static fd_status explain_packet(request *asked, fd_error *error) {
    fd_report *report = asked->report;
    fd_input_stream *input = asked->input;
    FD_TRY(check_packet_text(input, error));
    report->imported->kind = "packet";
    report->excerpts = FD_NEW(&report->arena, fd_excerpts, 1);
    fd_packet packet = {.name = input->name, .scratch = &asked->scratch, .report = report};
    char *text = fd_copy_string(packet.scratch, input->at, fd_input_stream_size(input));
    FD_TRY(fd_split_packet(&packet, fd_unwrap_packet(packet.scratch, text), error));
    fd_keep_strings(report, packet.observations, "limits", &report->imported->limits);
    if (!fd_json_member(packet.observations, FD_PACKET_FORMAT_KEY)) {
        return explain_observations(asked, &packet, error);
    }
    FD_TRY(fd_read_own_packet(&packet, error));
    return consult_catalogue(asked, error);
}

static fd_status explain(void *context, fd_error *error) {
    request *asked = context;
    fd_report *report = asked->report;
    fd_input_stream *input = asked->input;
    if (asked->path) {
        FD_TRY(fd_input_stream_open(input, &asked->scratch, asked->path, error));
    }
    input->arena = &asked->scratch;
    report->imported = FD_NEW(&report->arena, fd_imported_evidence, 1);
    report->imported->question = FD_ASKED_DIFF;
    FD_TRY(fd_input_stream_fill(input, FD_LONGEST_PACKET + 1, error));
    const char *timeline = find_timeline(input);
    if (!timeline) {
        return explain_packet(asked, error);
    }
    report->imported->kind = "timeline";
    fd_input_stream_advance(input, (size_t)(timeline - input->at));
    FD_TRY(fd_explain_timeline(input, asked->options, report, error));
    conclude(report);
    return FD_OK;
}

static fd_status run(request *asked, fd_report **out, fd_error *error) {
    *out = NULL;
    asked->options = fd_options_or_defaults(asked->options);
    asked->report = calloc(1, sizeof *asked->report);
    if (!asked->report) {
        return FD_OUT_OF_MEMORY(error);
    }
    *asked->report = (fd_report){.question = FD_ASKED_EXPLAIN,
                                 .runs = {"run1", "run2"},
                                 .largest_error = NAN,
                                 .losses = {NAN, NAN}};
    const fd_status status = fd_catch_oom(explain, asked, error);
    fd_input_stream_close(asked->input);
    fd_arena_free(&asked->scratch);
    if (status == FD_OK) {
        *out = asked->report;
    } else {
        fd_report_free(asked->report);
    }
    return status;
}

fd_status fd_explain_input_stream(fd_input_stream *input, const fd_options *options,
                                  fd_report **out, fd_error *error) {
    return run(&(request){.input = input, .options = options}, out, error);
}

fd_status fd_explain(const char *path, const fd_options *options, fd_report **out,
                     fd_error *error) {
    if (!path || !out) {
        return FD_FAIL(error, FD_INVALID, "fd_explain needs a path and a place for the report");
    }
    fd_input_stream input = {0};
    return run(&(request){.path = path, .input = &input, .options = options}, out, error);
}
