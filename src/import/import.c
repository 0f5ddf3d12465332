/* Tells a timeline from a packet by its content, since a pasted packet has no file name, and has
 * the right reader fill the report. */
#include "import/import.h"

#include <inttypes.h>

#include "base/text.h"
#include "import/packet.h"
#include "import/timeline.h"
#include "model/packet_layout.h"

/* The first occurrence in the buffered input, or else its end. */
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

/* Where a timeline's JSON opens, or NULL for a packet. JSON that is longer than a packet may be is
 * taken for a timeline, unless the buffered part has a packet's key. */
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

static fd_status diagnose_packet(fd_packet *packet, fd_import_result *result, fd_error *error) {
    fd_report *report = packet->report;
    fd_packet_ranks packet_ranks = {0};
    FD_TRY(fd_read_packet_ranks(packet, &packet_ranks, error));
    for (size_t i = 0; i < packet->caveats.count; i++) {
        fd_add_message(report, &report->imported->limits, "%s", packet->caveats.items[i]);
    }
    fd_diagnose_packet_ranks(packet, &packet_ranks);
    result->setups_differ = fd_compare_setups(report, &packet_ranks);
    return FD_OK;
}

static fd_status import_packet(fd_input_stream *input, fd_arena *scratch, fd_report *report,
                               fd_import_result *result, fd_error *error) {
    FD_TRY(check_packet_text(input, error));
    report->runs[0] = "run1";
    report->runs[1] = "run2";
    report->imported->kind = "packet";
    report->excerpts = FD_NEW(&report->arena, fd_excerpts, 1);
    fd_packet packet = {.name = input->name, .scratch = scratch, .report = report};
    char *text = fd_copy_string(scratch, input->at, fd_input_stream_size(input));
    FD_TRY(fd_split_packet(&packet, fd_unwrap_packet(scratch, text), error));
    fd_keep_strings(report, packet.observations, "limits", &report->imported->limits);
    result->is_own_packet = fd_json_member(packet.observations, FD_PACKET_FORMAT_KEY) != NULL;
    return result->is_own_packet ? fd_read_own_packet(&packet, error)
                                 : diagnose_packet(&packet, result, error);
}

fd_status fd_import_evidence(fd_input_stream *input, fd_arena *scratch, fd_report *report,
                             fd_import_result *result, fd_error *error) {
    input->arena = scratch;
    report->imported = FD_NEW(&report->arena, fd_imported_evidence, 1);
    report->imported->question = FD_ASKED_DIFF;
    FD_TRY(fd_input_stream_fill(input, FD_LONGEST_PACKET + 1, error));
    const char *timeline = find_timeline(input);
    if (!timeline) {
        return import_packet(input, scratch, report, result, error);
    }
    report->imported->kind = "timeline";
    fd_input_stream_advance(input, (size_t)(timeline - input->at));
    return fd_import_timeline(input, report, result, error);
}
