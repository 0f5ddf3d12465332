/* Finds a packet's parts by their headings, wherever in a line these stand. */
#include <inttypes.h>

#include "import/packet.h"
#include "model/location.h"
#include "model/packet_layout.h"
#include "trace/describe.h"

#define SPACES " \t\r\n"

enum { MOST_SETTINGS = 1000, MOST_CAVEATS = 16, LONGEST_KEY = 200 };

/* A text, and how far its lines have been counted. */
typedef struct cursor {
    fd_packet *packet;
    fd_input_stream input;
} cursor;

static fd_status read_json_at(cursor *at, const char *start, const fd_json_node **out,
                              fd_error *error) {
    fd_input_stream_advance(&at->input, (size_t)(start - at->input.at));
    fd_json_reader reader = {
        .input = &at->input, .scratch.arena = at->packet->scratch, .joins_lines = true};
    FD_TRY(fd_json_read(&reader, at->packet->scratch, out, error));
    /* Prose may follow. More JSON means that a bracket has closed too early. */
    const char next = at->input.at[strspn(at->input.at, SPACES)];
    return next && strchr(",]}", next) ? fd_json_end(&reader, error) : FD_OK;
}

/* Passes the rest of a heading, and a Markdown fence. */
static const char *skip_to_json(const char *text) {
    text += strspn(text, SPACES "-`");
    text += fd_starts_with(text, "json") ? strlen("json") : 0;
    return text + strspn(text, SPACES);
}

static bool opens_object(const char *text) {
    return *text == '{' && text[1 + strspn(text + 1, SPACES)] == '"';
}

/* Quoted source can hold the heading's words too, but not at the start of a line, and inside JSON
 * not with a bare quote mark after them. */
static const char *find_observations(const char *text, size_t *count) {
    const char *best = NULL;
    int best_score = 0;
    for (const char *at = text; (at = strstr(at, FD_OBSERVATIONS_HEADING)); at++) {
        const int score = 1 + (at == text || at[-1] == '\n') +
                          2 * opens_object(skip_to_json(at + strlen(FD_OBSERVATIONS_HEADING)));
        *count = score > best_score ? 1 : *count + (score == best_score && score > 2);
        if (score >= best_score) {
            best = at;
            best_score = score;
        }
    }
    return best;
}

static const char *scalar_text(fd_report *report, const fd_json_node *value) {
    if (value->type == FD_JSON_STRING) {
        return fd_report_format(report, "%s", value->text);
    }
    if (value->type == FD_JSON_FLAG) {
        return value->integer ? "true" : "false";
    }
    return value->type == FD_JSON_NUMBER ? fd_number_text(&report->arena, value->number, false)
                                         : "";
}

/* `sides` has a bit for each run that the settings hold for. */
static void add_settings(fd_report *report, const fd_json_node *parent, const char *prefix,
                         unsigned sides) {
    fd_settings *environments = report->excerpts->environments;
    size_t index = 0;
    FD_JSON_EACH(value, parent) {
        if (environments[0].count + environments[1].count >= 2 * MOST_SETTINGS) {
            return;
        }
        if (!*prefix && fd_is_one_of(value->key, "run1 run2")) {
            add_settings(report, value, "", fd_equal(value->key, "run1") ? 1 : 2);
            continue;
        }
        const char *key = parent->type == FD_JSON_ARRAY
                              ? fd_report_format(report, "%.*s%zu", LONGEST_KEY, prefix, index++)
                              : fd_report_format(report, "%.*s%s", LONGEST_KEY, prefix, value->key);
        if (value->type >= FD_JSON_ARRAY) {
            add_settings(report, value, fd_report_format(report, "%s.", key), sides);
            continue;
        }
        const fd_setting setting = {key, scalar_text(report, value)};
        for (unsigned side = 0; side < 2; side++) {
            if (sides >> side & 1) {
                FD_PUSH(&report->arena, environments[side], setting);
            }
        }
    }
}

static unsigned sides_named(const char *title, size_t length) {
    const unsigned sides = (memmem(title, length, "run1", strlen("run1")) ? 1 : 0) |
                           (memmem(title, length, "run2", strlen("run2")) ? 2 : 0);
    return sides ? sides : 3;
}

static fd_status read_environments(cursor *at, const char *end, fd_error *error) {
    const size_t length = strlen(FD_ENVIRONMENT_HEADING);
    for (const char *from = at->input.at; from < end;) {
        const char *title = memmem(from, (size_t)(end - from), FD_ENVIRONMENT_HEADING, length);
        const char *close = title ? strstr(title + length, "---") : NULL;
        if (!close || close >= end) {
            break;
        }
        from = skip_to_json(close);
        if (*from == '{') {
            const fd_json_node *environment = NULL;
            FD_TRY(read_json_at(at, from, &environment, error));
            add_settings(at->packet->report, environment, "",
                         sides_named(title, (size_t)(close - title)));
            from = at->input.at;
        }
    }
    return FD_OK;
}

static void read_caveats(fd_packet *packet, const char *start, const char *end) {
    const char *prose = fd_single_spaced(packet->scratch, start, (size_t)(end - start));
    for (const char *at = prose; *at && packet->caveats.count < MOST_CAVEATS; at++) {
        if (fd_starts_with(at, "--- ") || fd_starts_with(at, "``` ")) {
            prose = at + strlen("--- ");
        } else if (*at == '.' && (at[1] == ' ' || !at[1])) {
            const size_t length = (size_t)(at + 1 - prose);
            if (memmem(prose, length, " not ", strlen(" not "))) {
                FD_PUSH(packet->scratch, packet->caveats,
                        fd_single_spaced(packet->scratch, prose, length));
            }
            prose = at + 1;
        }
    }
}

/* Reads all that stands before the observations. */
static fd_status read_context(cursor *at, const char *end, fd_error *error) {
    const char *text = at->input.at;
    const char *first_window = end;
    FD_TRY(fd_read_windows(at->packet, text, end, &first_window, error));
    FD_TRY(read_environments(at, first_window, error));
    if (at->input.at > text && at->input.at < first_window) {
        read_caveats(at->packet, at->input.at, first_window);
    }
    return FD_OK;
}

static fd_status lacks_observations(cursor *at, fd_error *error) {
    const fd_excerpts *excerpts = at->packet->report->excerpts;
    if (!excerpts->windows.count && !excerpts->environments[0].count) {
        return FD_FAIL(error, FD_FOREIGN,
                       "%s is neither an evidence packet nor an OpGuard timeline, or is cut short: "
                       "it has no `" FD_OBSERVATIONS_HEADING "`, and no JSON with \"ranks\" or "
                       "\"traceEvents\"",
                       at->packet->name);
    }
    fd_input_stream_advance(&at->input, fd_input_stream_size(&at->input));
    return FD_FAIL(error, FD_DAMAGED,
                   "%s: line %" PRIu64 ", column %" PRIu64 ": the packet is cut short before its "
                   "`" FD_OBSERVATIONS_HEADING "`; copy all of it again",
                   at->packet->name, at->input.line, fd_input_stream_column(&at->input));
}

/* With no heading, the observations are the object that holds the first "ranks". */
static fd_status split_without_heading(cursor *at, const char *text, fd_error *error) {
    const char *key = strstr(text, "\"ranks\"");
    const char *start = skip_to_json(text);
    if (!key && (*start == '{' || *start == '[')) {
        const fd_json_node *other = NULL;
        FD_TRY(read_json_at(at, start, &other, error));
        return lacks_observations(at, error);
    }
    start = key ? memrchr(text, '{', (size_t)(key - text)) : NULL;
    if (!start) {
        FD_TRY(read_context(at, at->input.end, error));
        return lacks_observations(at, error);
    }
    start = opens_object(skip_to_json(text)) ? skip_to_json(text) : start;
    FD_TRY(read_context(at, start, error));
    start = start < at->input.at ? at->input.at : start;
    return read_json_at(at, start, &at->packet->observations, error);
}

fd_status fd_split_packet(fd_packet *packet, const char *text, fd_error *error) {
    cursor at = {packet, fd_input_stream_of_text(packet->name, text, strlen(text))};
    size_t count = 0;
    const char *heading = find_observations(text, &count);
    if (count > 1) {
        return FD_FAIL(error, FD_INVALID, "%s holds %zu packets; put each in a file of its own",
                       packet->name, count);
    }
    if (!heading) {
        return split_without_heading(&at, text, error);
    }
    FD_TRY(read_context(&at, heading, error));
    const char *start = skip_to_json(heading + strlen(FD_OBSERVATIONS_HEADING));
    return read_json_at(&at, start < at.input.at ? at.input.at : start, &packet->observations,
                        error);
}
