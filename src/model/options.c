#include "model/options.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/text.h"
#include "model/report.h"
#include "trace/describe.h"

enum { LONGEST_NAME = 1024 };

fd_options *fd_options_new(void) { return calloc(1, sizeof(fd_options)); }

void fd_options_free(fd_options *options) {
    if (options) {
        fd_arena_free(&options->arena);
        free(options);
    }
}

fd_status fd_options_tolerance(fd_options *options, double tolerance, fd_error *error) {
    if (tolerance != 0 && !(tolerance >= FD_ERROR_FLOOR && tolerance < 1)) {
        return FD_FAIL(error, FD_INVALID,
                       "a tolerance of %g is out of range; give a relative error from 1e-6, below "
                       "which fingerprints cannot measure, up to 1",
                       tolerance);
    }
    options->tolerance = tolerance;
    return FD_OK;
}

void fd_options_boundaries(fd_options *options) { options->wants_boundaries = true; }

void fd_options_offset(fd_options *options, int64_t offset) {
    options->has_offset = true;
    /* No run is this long, and sums of steps must not overflow. */
    const int64_t limit = INT64_MAX / 4;
    options->offset = offset > limit ? limit : offset < -limit ? -limit : offset;
}

typedef struct addition {
    fd_options *options;
    const char *pattern;
} addition;

static fd_status add_pattern(void *context, fd_error *error) {
    const addition *added = context;
    if (!added->pattern || !*added->pattern) {
        return FD_FAIL(error, FD_INVALID,
                       "the pattern to ignore is empty; give one such as '*.running_mean'");
    }
    fd_arena *arena = &added->options->arena;
    FD_PUSH(arena, added->options->ignored, fd_format(arena, "%s", added->pattern));
    return FD_OK;
}

fd_status fd_options_ignore(fd_options *options, const char *pattern, fd_error *error) {
    return fd_catch_oom(add_pattern, &(addition){options, pattern}, error);
}

void fd_options_progress(fd_options *options,
                         void (*progress)(void *context, uint64_t done, uint64_t total),
                         void *context) {
    options->progress = progress;
    options->progress_context = context;
}

const fd_options *fd_options_or_defaults(const fd_options *options) {
    static const fd_options defaults;
    return options ? options : &defaults;
}

void fd_show_progress(const fd_options *options, uint64_t done, uint64_t total) {
    if (options->progress) {
        options->progress(options->progress_context, done, total);
    }
}

static bool matches(const fd_options *options, const char *text) {
    for (size_t i = 0; *text && i < options->ignored.count; i++) {
        const char *pattern = options->ignored.items[i];
        if (fd_equal(pattern, text) || fnmatch(pattern, text, 0) == 0) {
            return true;
        }
    }
    return false;
}

static bool matches_path(const fd_options *options, const char *name) {
    char path[LONGEST_NAME];
    snprintf(path, sizeof path, "%s", name);
    while (!matches(options, path)) {
        char *dot = strrchr(path, '.');
        if (!dot) {
            return false;
        }
        *dot = '\0';
    }
    return true;
}

bool fd_ignores_state(const fd_options *options, const fd_site *mark) {
    return options->ignored.count && (matches_path(options, mark->name) ||
                                      (mark->role == FD_LOSS && matches(options, "loss")));
}

bool fd_ignores_op(const fd_options *options, const fd_site *site) {
    if (!options->ignored.count) {
        return false;
    }
    for (const fd_frame *frame = fd_defining_stack(site); frame; frame = frame->caller) {
        char place[LONGEST_NAME];
        snprintf(place, sizeof place, "%s:%u", fd_base_name(frame->file), frame->line);
        if (matches(options, place)) {
            return true;
        }
    }
    return matches(options, site->name) || matches_path(options, site->module);
}
