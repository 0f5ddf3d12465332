#include "model/options.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/text.h"
#include "firstdiff/replicas.h"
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
    options->has_auto_tolerance = false;
    return FD_OK;
}

void fd_options_auto_tolerance(fd_options *options) {
    options->tolerance = 0;
    options->has_auto_tolerance = true;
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

const char *fd_rule_flag(fd_rule_kind kind) {
    static const char *const names[] = {[FD_RULE_REPLICATED] = "--replicated",
                                        [FD_RULE_SHARDED] = "--sharded",
                                        [FD_RULE_TIED] = "--tied"};
    return names[kind];
}

typedef struct rule_request {
    fd_options *options;
    fd_rule_kind kind;
    const char *text;
} rule_request;

/* "0,1/2,3" */
static fd_status read_groups(fd_arena *arena, const char *text, fd_rule *rule, fd_error *error) {
    uint64_t group = 1;
    for (const char *next = text;; next++) {
        char *end = NULL;
        const uint64_t rank = *next >= '0' && *next <= '9' ? strtoull(next, &end, 10) : 0;
        if (!end || (*end && *end != ',' && *end != '/') ||
            fd_map_put(arena, &rule->groups, rank, group)) {
            return FD_FAIL(error, FD_INVALID,
                           "cannot read the groups '%s'; name each rank once, with commas within a "
                           "group and slashes between groups, as in 'norm.*@0,1/2,3'",
                           text);
        }
        if (!*end) {
            return FD_OK;
        }
        group += *end == '/';
        next = end;
    }
}

static fd_status add_rule(void *context, fd_error *error) {
    const rule_request *request = context;
    fd_arena *arena = &request->options->arena;
    const char *text = fd_format(arena, "%s", request->text ? request->text : "");
    fd_rule rule = {.kind = request->kind};
    const char *groups = request->kind == FD_RULE_REPLICATED ? strchr(text, '@') : NULL;
    if (groups) {
        FD_TRY(read_groups(arena, groups + 1, &rule, error));
    }
    const char *ends = request->kind == FD_RULE_TIED ? "," : groups ? "@" : "";
    for (const char *next = text;; next++) {
        const size_t length = strcspn(next, ends);
        if (!length) {
            return FD_FAIL(
                error, FD_INVALID, "%s '%s' lacks a parameter's name; give one such as %s",
                fd_rule_flag(request->kind), text,
                request->kind == FD_RULE_TIED ? "'embed.weight,head.weight'" : "'norm.*'");
        }
        FD_PUSH(arena, rule.patterns, fd_copy_string(arena, next, length));
        next += length;
        if (*next != ',') {
            break;
        }
    }
    FD_PUSH(arena, request->options->rules, rule);
    return FD_OK;
}

fd_status fd_options_replicated(fd_options *options, const char *rule, fd_error *error) {
    return fd_catch_oom(add_rule, &(rule_request){options, FD_RULE_REPLICATED, rule}, error);
}

fd_status fd_options_sharded(fd_options *options, const char *pattern, fd_error *error) {
    return fd_catch_oom(add_rule, &(rule_request){options, FD_RULE_SHARDED, pattern}, error);
}

fd_status fd_options_tied(fd_options *options, const char *names, fd_error *error) {
    return fd_catch_oom(add_rule, &(rule_request){options, FD_RULE_TIED, names}, error);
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
