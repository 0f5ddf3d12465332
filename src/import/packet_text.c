/* Takes a packet's text apart. It has usually been through a mail, a chat or a spreadsheet, so no
 * step relies on line breaks:
 *
 *     --- Recorded environment --- {"torch": "2.3.1"} --- run1/train.py:10-11 (context) ---
 *     10: x = f(y) 11: return x --- Runtime observations --- {"ranks": [...]}
 *
 * First the changes of pasting are undone. Then each part is found by its heading, wherever in a
 * line that stands, and a window's lines are parted by their numbers, which run in order. */
#include <ctype.h>
#include <inttypes.h>

#include "import/packet.h"
#include "model/packet_layout.h"
#include "trace/describe.h"

/* Undoing the changes of pasting. A fence or quote marks around the packet are mere prose; these
 * are the changes that reach inside it. The key "ranks", which every packet has, shows them. */

#define SPACES " \t\r\n"
#define LEFT_QUOTE "\xe2\x80\x9c"
#define RIGHT_QUOTE "\xe2\x80\x9d"
#define NO_BREAK_SPACE "\xc2\xa0"

static char *unescaped(fd_arena *arena, char *text) {
    fd_input_stream input = fd_input_stream_of_text("", text, strlen(text));
    fd_json_reader reader = {.input = &input, .scratch.arena = arena};
    const fd_json_node *string = NULL;
    if (text[strspn(text, SPACES)] != '"' || fd_json_read(&reader, arena, &string, NULL) != FD_OK ||
        fd_json_end(&reader, NULL) != FD_OK) {
        return text;
    }
    return fd_copy_string(arena, string->text, strlen(string->text));
}

/* The marks become spaces, so that a message's column is still the file's. */
static void blank_reply_marks(char *text) {
    const char *key = strstr(text, "\"ranks\"");
    const char *line = key ? memrchr(text, '\n', (size_t)(key - text)) : NULL;
    if (!line || line[1 + strspn(line + 1, " ")] != '>') {
        return;
    }
    for (char *start = text; start; start = strchr(start, '\n')) {
        start += *start == '\n';
        memset(start, ' ', strspn(start, "> "));
    }
}

const char *fd_unwrap_packet(fd_arena *arena, char *text) {
    text = unescaped(arena, text);
    const bool has_plain_quotes = strstr(text, "\"ranks\":") != NULL;
    if (!has_plain_quotes && strstr(text, "ranks" RIGHT_QUOTE)) {
        fd_replace_all(text, LEFT_QUOTE, '"');
        fd_replace_all(text, RIGHT_QUOTE, '"');
    }
    if (!has_plain_quotes && strstr(text, "\"\"ranks\"\"")) {
        fd_replace_all(text, "\"\"", '"');
    }
    fd_replace_all(text, NO_BREAK_SPACE, ' ');
    blank_reply_marks(text);
    return text;
}

/* Source windows. */

/* These bound the time and memory that a file can make us take. */
enum { LONGEST_HEADING = 1024, MOST_DIGITS = 9, MOST_LINES = 100000 };

typedef struct window_heading {
    const char *start;
    const char *end;
    const char *label;
    uint32_t first;
    uint32_t last;
} window_heading;

static bool is_space(char c) { return isspace((unsigned char)c); }

static size_t at_most(const char *start, const char *end, size_t most) {
    return (size_t)(end - start) < most ? (size_t)(end - start) : most;
}

const char *fd_single_spaced(fd_arena *arena, const char *text, size_t length) {
    char *spaced = fd_allocate(arena, length + 1, 1);
    size_t used = 0;
    for (size_t i = 0; i < length; i++) {
        if (is_space(text[i])) {
            continue;
        }
        if (used && is_space(text[i - 1])) {
            spaced[used++] = ' ';
        }
        spaced[used++] = text[i];
    }
    return spaced;
}

static const char *read_number(const char *text, uint32_t *number) {
    size_t digits = 0;
    for (*number = 0; digits < MOST_DIGITS && isdigit((unsigned char)text[digits]); digits++) {
        *number = *number * 10 + (uint32_t)(text[digits] - '0');
    }
    return digits ? text + digits : NULL;
}

static bool read_heading(fd_arena *arena, const char *start, const char *end, window_heading *out) {
    const char *title = start + strlen("---");
    const char *close = memmem(title, at_most(title, end, LONGEST_HEADING), "---", strlen("---"));
    for (const char *colon = title; close && colon < close; colon++) {
        const char *dash = *colon == ':' ? read_number(colon + 1, &out->first) : NULL;
        const char *after = dash && *dash == '-' ? read_number(dash + 1, &out->last) : NULL;
        if (after && is_space(*title) && is_space(*after) && out->first <= out->last) {
            out->start = start;
            out->end = close + strlen("---");
            out->label = fd_single_spaced(arena, title, (size_t)(colon - title));
            return true;
        }
    }
    return false;
}

static bool find_heading(fd_arena *arena, const char *from, const char *end, window_heading *out) {
    for (; (from = memmem(from, (size_t)(end - from), "---", strlen("---"))); from++) {
        if (read_heading(arena, from, end, out)) {
            return true;
        }
    }
    return false;
}

/* Where the line's text starts, if its number stands at `at`; else NULL. */
static const char *after_number(const char *at, const char *end, uint32_t number) {
    uint32_t found = 0;
    const char *colon = at < end && is_space(at[-1]) ? read_number(at, &found) : NULL;
    if (!colon || colon >= end || found != number || *colon != ':') {
        return NULL;
    }
    return colon + 1 == end || is_space(colon[1]) ? colon + 1 : NULL;
}

static const char *search_number(const char *from, const char *end, uint32_t number) {
    while (from < end && !after_number(from, end, number)) {
        from++;
    }
    return from < end ? from : NULL;
}

static const char *find_number(const char *from, const char *end, uint32_t number) {
    const char *line = memchr(from, '\n', at_most(from, end, FD_LONGEST_LINE));
    while (line && line < end && is_space(*line)) {
        line++;
    }
    if (line && after_number(line, end, number)) {
        return line;
    }
    const char *found = search_number(from, end, number);
    /* Line 14 may itself end in `if step > 15:`. */
    const char *other =
        found && strchr("<>=%", found[-2])
            ? search_number(found + 1, found + at_most(found, end, FD_LONGEST_LINE), number)
            : NULL;
    return other ? other : found;
}

static const char *line_text(fd_arena *arena, const char *start, const char *end) {
    start += start < end && *start == ' ';
    end = start + at_most(start, end, FD_LONGEST_LINE);
    while (end > start && is_space(end[-1])) {
        end--;
    }
    char *text = fd_copy_string(arena, start, (size_t)(end - start));
    for (char *wrap = text; (wrap = strpbrk(wrap, "\r\n"));) {
        *wrap = ' ';
    }
    return text;
}

static fd_window read_window(fd_arena *arena, const window_heading *head, const char *end) {
    const char *label = fd_format(arena, "%s", head->label);
    fd_window window = {.file = label, .label = label, .first = head->first};
    const char *at = find_number(head->end, end, head->first);
    for (uint32_t number = head->first; at && window.lines.count <= MOST_LINES; number++) {
        const char *start = after_number(at, end, number);
        at = number < head->last ? find_number(start, end, number + 1) : NULL;
        const char *stop = at ? at : memchr(start, '\n', (size_t)(end - start));
        FD_PUSH(arena, window.lines, line_text(arena, start, stop ? stop : end));
    }
    return window;
}

/* Adds the windows between two points of the text to the report's excerpts. `*first` is where the
 * first one's heading starts, or `end`. */
static fd_status read_windows(fd_packet *packet, const char *start, const char *end,
                              const char **first, fd_error *error) {
    fd_report *report = packet->report;
    window_heading next = {0};
    bool more = find_heading(packet->scratch, start, end, &next);
    *first = more ? next.start : end;
    for (size_t count = 0, lines = 0; more || lines > MOST_LINES; count++) {
        if (count == FD_MOST_WINDOWS || lines > MOST_LINES) {
            return FD_FAIL(error, FD_INVALID,
                           "%s is over the limit of %d source windows or %d quoted lines; leave "
                           "some of them out",
                           packet->name, FD_MOST_WINDOWS, MOST_LINES);
        }
        const window_heading head = next;
        more = find_heading(packet->scratch, head.end, end, &next);
        const fd_window window = read_window(&report->arena, &head, more ? next.start : end);
        lines += window.lines.count;
        if (window.lines.count) {
            FD_PUSH(&report->arena, report->excerpts->windows, window);
        }
    }
    return FD_OK;
}

const fd_window *fd_window_at(const fd_excerpts *excerpts, const char *label, uint32_t line) {
    for (size_t i = 0; i < excerpts->windows.count; i++) {
        const fd_window *window = &excerpts->windows.items[i];
        if (line >= window->first && line - window->first < window->lines.count &&
            fd_equal(window->label, label)) {
            return window;
        }
    }
    return NULL;
}

/* Environments, caveats and observations. */

/* These bound the time and memory that a file can make us take. */
enum { MOST_SETTINGS = 1000, MOST_CAVEATS = 16, LONGEST_KEY = 200 };

/* A text, and how far its lines have been counted. */
typedef struct packet_cursor {
    fd_packet *packet;
    fd_input_stream input;
} packet_cursor;

static fd_status read_json_at(packet_cursor *cursor, const char *start, const fd_json_node **out,
                              fd_error *error) {
    fd_input_stream_advance(&cursor->input, (size_t)(start - cursor->input.at));
    fd_json_reader reader = {
        .input = &cursor->input, .scratch.arena = cursor->packet->scratch, .joins_lines = true};
    FD_TRY(fd_json_read(&reader, cursor->packet->scratch, out, error));
    /* Prose may follow. More JSON means that a bracket has closed too early. */
    const char next = cursor->input.at[strspn(cursor->input.at, SPACES)];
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

/* Quoted source may hold the heading's words too. So prefer a heading that a JSON object follows,
 * and then one that starts a line. `*count` gets how many equally good ones an object follows. */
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

static fd_status read_environments(packet_cursor *cursor, const char *end, fd_error *error) {
    const size_t length = strlen(FD_ENVIRONMENT_HEADING);
    for (const char *from = cursor->input.at; from < end;) {
        const char *title = memmem(from, (size_t)(end - from), FD_ENVIRONMENT_HEADING, length);
        const char *close = title ? strstr(title + length, "---") : NULL;
        if (!close || close >= end) {
            break;
        }
        from = skip_to_json(close);
        if (*from == '{') {
            const fd_json_node *environment = NULL;
            FD_TRY(read_json_at(cursor, from, &environment, error));
            add_settings(cursor->packet->report, environment, "",
                         sides_named(title, (size_t)(close - title)));
            from = cursor->input.at;
        }
    }
    return FD_OK;
}

/* Keeps the sentences that have the word "not". */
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
static fd_status read_context(packet_cursor *cursor, const char *end, fd_error *error) {
    const char *text = cursor->input.at;
    const char *first_window = end;
    FD_TRY(read_windows(cursor->packet, text, end, &first_window, error));
    FD_TRY(read_environments(cursor, first_window, error));
    if (cursor->input.at > text && cursor->input.at < first_window) {
        read_caveats(cursor->packet, cursor->input.at, first_window);
    }
    return FD_OK;
}

static fd_status lacks_observations(packet_cursor *cursor, fd_error *error) {
    const fd_excerpts *excerpts = cursor->packet->report->excerpts;
    if (!excerpts->windows.count && !excerpts->environments[0].count) {
        return FD_FAIL(error, FD_FOREIGN,
                       "%s is neither an evidence packet nor an OpGuard timeline, or is cut short: "
                       "it has no `" FD_OBSERVATIONS_HEADING "`, and no JSON with \"ranks\" or "
                       "\"traceEvents\"",
                       cursor->packet->name);
    }
    fd_input_stream_advance(&cursor->input, fd_input_stream_size(&cursor->input));
    return FD_FAIL(error, FD_DAMAGED,
                   "%s: line %" PRIu64 ", column %" PRIu64 ": the packet is cut short before its "
                   "`" FD_OBSERVATIONS_HEADING "`; copy all of it again",
                   cursor->packet->name, cursor->input.line,
                   fd_input_stream_column(&cursor->input));
}

/* With no heading, the observations are the object that holds the first "ranks". */
static fd_status split_without_heading(packet_cursor *cursor, const char *text, fd_error *error) {
    const char *key = strstr(text, "\"ranks\"");
    const char *start = skip_to_json(text);
    if (!key && (*start == '{' || *start == '[')) {
        const fd_json_node *other = NULL;
        FD_TRY(read_json_at(cursor, start, &other, error));
        return lacks_observations(cursor, error);
    }
    start = key ? memrchr(text, '{', (size_t)(key - text)) : NULL;
    if (!start) {
        FD_TRY(read_context(cursor, cursor->input.end, error));
        return lacks_observations(cursor, error);
    }
    start = opens_object(skip_to_json(text)) ? skip_to_json(text) : start;
    FD_TRY(read_context(cursor, start, error));
    start = start < cursor->input.at ? cursor->input.at : start;
    return read_json_at(cursor, start, &cursor->packet->observations, error);
}

fd_status fd_split_packet(fd_packet *packet, const char *text, fd_error *error) {
    packet_cursor cursor = {packet, fd_input_stream_of_text(packet->name, text, strlen(text))};
    size_t count = 0;
    const char *heading = find_observations(text, &count);
    if (count > 1) {
        return FD_FAIL(error, FD_INVALID, "%s holds %zu packets; put each in a file of its own",
                       packet->name, count);
    }
    if (!heading) {
        return split_without_heading(&cursor, text, error);
    }
    FD_TRY(read_context(&cursor, heading, error));
    const char *start = skip_to_json(heading + strlen(FD_OBSERVATIONS_HEADING));
    return read_json_at(&cursor, start < cursor.input.at ? cursor.input.at : start,
                        &packet->observations, error);
}
