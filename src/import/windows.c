/* A window is a heading, `--- run1/file.py:10-50 (surrounding context) ---`, and then `10: text`,
 * `11: text` and so on. Since the numbers run in order, they part the lines even where the line
 * breaks are gone. */
#include <ctype.h>

#include "import/packet.h"

enum { LONGEST_HEADING = 1024, MOST_DIGITS = 9, MOST_LINES = 100000 };

typedef struct heading {
    const char *start;
    const char *end;
    const char *label;
    uint32_t first;
    uint32_t last;
} heading;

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

static bool read_heading(fd_arena *arena, const char *start, const char *end, heading *out) {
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

static bool find_heading(fd_arena *arena, const char *from, const char *end, heading *out) {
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

static fd_window read_window(fd_arena *arena, const heading *head, const char *end) {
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

fd_status fd_read_windows(fd_packet *packet, const char *start, const char *end, const char **first,
                          fd_error *error) {
    fd_report *report = packet->report;
    heading next = {0};
    bool more = find_heading(packet->scratch, start, end, &next);
    *first = more ? next.start : end;
    for (size_t count = 0, lines = 0; more || lines > MOST_LINES; count++) {
        if (count == FD_MOST_WINDOWS || lines > MOST_LINES) {
            return FD_FAIL(error, FD_INVALID,
                           "%s is over the limit of %d source windows or %d quoted lines; leave "
                           "some of them out",
                           packet->name, FD_MOST_WINDOWS, MOST_LINES);
        }
        const heading head = next;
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
