/* A timeline may embed its source files, but as OpGuard instrumented them, and its stacks count the
 * lines of those copies. Users need the lines of their own files. So we drop the lines that OpGuard
 * inserts, and where a wrapped call is tagged with its original line, we go by the tag:
 *
 *     copy  original
 *     1     -         from opguard.runtime_tracer import flush_trace_buffer
 *     2     1         def forward(self, x):
 *     3     -             flush_trace_buffer()
 *     4     2             return opguard_wrapped__x_relu(2)(F.relu, x)
 *
 * An op's own line needs no such mapping: it is its tag. */
#include <ctype.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/source_secrets.h"
#include "import/packet.h"
#include "import/timeline.h"

enum {
    MOST_SOURCE_BYTES = 32 << 20, /* of all files together; later ones are not quoted */
    LINE_OVERHEAD = 32,           /* bytes that each line counts for besides its text */
    MOST_TAG_SHIFT = 1000,        /* a tag that is further off than this is taken for damage */
    MOST_QUOTED_WINDOWS = 4 * FD_MOST_QUOTED_FINDINGS /* two lines of each in each run */
};

static bool defines_wrapper(const char *line) {
    return fd_starts_with(line, FD_WRAPPER_PREFIX) && strstr(line, " = make_wrapper(");
}

/* OpGuard puts its imports first, then `import operator` if it needs that, then its wrappers. */
static bool is_inserted(const fd_strings *lines, size_t index) {
    const char *line = lines->items[index];
    if (fd_equal(line, "import operator")) {
        return index + 1 < lines->count && defines_wrapper(lines->items[index + 1]);
    }
    return defines_wrapper(line) ||
           fd_equal(line, "from opguard.wrapped_ops import make_wrapper") ||
           fd_equal(line, "from opguard.runtime_tracer import flush_trace_buffer") ||
           fd_equal(line + strspn(line, " \t"), "flush_trace_buffer()");
}

/* 12 from `y = opguard_wrapped__f(12)(f, x)`, or 0. */
static size_t tag_of(const char *line) {
    const char *wrapper = strstr(line, FD_WRAPPER_PREFIX);
    const char *bracket = wrapper ? wrapper + strcspn(wrapper, "( ") : "";
    return *bracket == '(' && isdigit((unsigned char)bracket[1]) ? strtoul(bracket + 1, NULL, 10)
                                                                 : 0;
}

static fd_strings split_lines(fd_timeline *timeline, const char *text) {
    fd_strings lines = {0};
    while (*text) {
        const size_t length = strcspn(text, "\r\n");
        const size_t kept = length < FD_LONGEST_LINE ? length : FD_LONGEST_LINE;
        FD_PUSH(&timeline->scratch, lines,
                kept ? fd_copy_string(&timeline->arena, text, kept) : "");
        text += length;
        text += *text == '\r';
        text += *text == '\n';
    }
    return lines;
}

static void restore_lines(fd_timeline *timeline, const char *content, fd_embedded_source *source) {
    const fd_strings copy = split_lines(timeline, content);
    fd_strings *original = &source->original.lines;
    for (size_t i = 0; i < copy.count; i++) {
        const bool is_kept = !is_inserted(&copy, i);
        const size_t tag = is_kept ? tag_of(copy.items[i]) : 0;
        if (tag && tag <= i + MOST_TAG_SHIFT && tag + MOST_TAG_SHIFT > i) {
            while (original->count < tag - 1) {
                FD_PUSH(&timeline->arena, *original, "");
            }
            original->count = tag - 1;
        }
        /* An inserted line stands for the one that follows it. */
        FD_PUSH(&timeline->arena, source->original_numbers, (uint32_t)original->count + 1);
        if (is_kept) {
            FD_PUSH(&timeline->arena, *original, copy.items[i]);
        }
    }
}

void fd_keep_source(fd_timeline *timeline, const char *path, const fd_json_node *entry) {
    const char *content = fd_json_text_at(entry, "content", "");
    for (const char *at = content; *at; at++) {
        timeline->source_bytes += *at == '\n' || *at == '\r' ? LINE_OVERHEAD : 1;
    }
    if (!*content || timeline->source_bytes > MOST_SOURCE_BYTES) {
        return;
    }
    fd_embedded_source *source = FD_NEW(&timeline->arena, fd_embedded_source, 1);
    source->original.first = 1;
    restore_lines(timeline, content, source);
    FD_PUSH(&timeline->arena, timeline->sources, source);
    const char *const names[] = {path, fd_json_text_at(entry, "saved_path", path)};
    for (size_t i = 0; i < FD_COUNT(names); i++) {
        fd_map_put(&timeline->arena, &timeline->source_places, fd_hash_string(names[i]),
                   timeline->sources.count);
    }
}

const fd_embedded_source *fd_find_source(const fd_timeline *timeline, const char *name) {
    const uint64_t place = fd_map_get(&timeline->source_places, fd_hash_string(name));
    return place ? timeline->sources.items[place - 1] : NULL;
}

uint32_t fd_original_line(const fd_embedded_source *source, uint32_t line) {
    return source && line > 0 && line <= source->original_numbers.count
               ? source->original_numbers.items[line - 1]
               : line;
}

const char *fd_quote_source_line(fd_report *report, const fd_embedded_source *source,
                                 uint32_t line) {
    if (!fd_source_has_line(source, line)) {
        return "";
    }
    const char *text = source->original.lines.items[line - 1];
    return fd_report_format(report, "%s",
                            fd_mask_source(&report->arena, text + strspn(text, " \t")));
}

void fd_quote_source_window(fd_report *report, const fd_embedded_source *source, int side,
                            const fd_line *line) {
    if (!fd_source_has_line(source, line->line)) {
        return;
    }
    fd_arena *arena = &report->arena;
    report->excerpts = report->excerpts ? report->excerpts : FD_NEW(arena, fd_excerpts, 1);
    fd_window window = {.file = line->file,
                        .label = fd_cited_path(arena, side, line->file),
                        .first = line->line > FD_WINDOW_REACH ? line->line - FD_WINDOW_REACH : 1};
    if (report->excerpts->windows.count == MOST_QUOTED_WINDOWS ||
        fd_window_at(report->excerpts, window.label, line->line)) {
        return;
    }
    for (uint32_t number = window.first;
         number <= line->line + FD_WINDOW_REACH && fd_source_has_line(source, number); number++) {
        const char *text = fd_mask_source(arena, source->original.lines.items[number - 1]);
        FD_PUSH(arena, window.lines, fd_report_format(report, "%s", text));
    }
    FD_PUSH(arena, report->excerpts->windows, window);
}
