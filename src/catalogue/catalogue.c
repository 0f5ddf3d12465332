#include "catalogue/catalogue.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "catalogue/match.h"
#include "firstdiff/catalogue.h"
#include "model/location.h"
#include "model/options.h"
#include "trace/format.h"

#define VARIABLE "FIRSTDIFF_CATALOGUE"

typedef struct consultation {
    fd_arena scratch;
    fd_catalogue catalogue;
    fd_report *report;
    const fd_options *options;
    const fd_clues *surroundings;
} consultation;

typedef struct candidate {
    const fd_known_issue *issue;
    fd_fit fit;
    size_t finding;
} candidate;

static fd_status read_variable(void *context, fd_error *error) {
    consultation *asked = context;
    const char *variable = getenv(VARIABLE);
    char *paths = fd_format(&asked->scratch, "%s", variable ? variable : "");
    for (const char *path; (path = strsep(&paths, ":"));) {
        fd_error problem;
        const fd_status status =
            *path ? fd_read_catalogue(&asked->scratch, path, &asked->catalogue, &problem) : FD_OK;
        if (status != FD_OK) {
            return FD_FAIL(error, status, "%s (" VARIABLE " names this file)", problem.message);
        }
    }
    return FD_OK;
}

/* The user's files come first, so that their entries replace ours of the same name. */
static fd_status read_all(consultation *asked, fd_error *error) {
    const fd_strings *paths = &asked->options->catalogues;
    for (size_t i = 0; i < paths->count; i++) {
        FD_TRY(fd_read_catalogue(&asked->scratch, paths->items[i], &asked->catalogue, error));
    }
    FD_TRY(read_variable(asked, error));
    return fd_read_built_in_catalogue(&asked->scratch, &asked->catalogue, error);
}

static int by_merit(const void *left, const void *right) {
    const candidate *a = left;
    const candidate *b = right;
    if (a->fit.score != b->fit.score) {
        return a->fit.score > b->fit.score ? -1 : 1;
    }
    return (a->issue > b->issue) - (a->issue < b->issue);
}

/* Why the entry is shown, and that this proves nothing. */
static const char *grounds(consultation *asked, const candidate *chosen) {
    const char *package = chosen->issue->fields[FD_ENTRY_PACKAGE];
    const char *versions = chosen->issue->fields[FD_ENTRY_VERSIONS];
    fd_text text = {.arena = &asked->scratch};
    fd_append(&text, "This known issue%s%s is unproven here: it fits ", package ? " of " : "",
              package ? package : "");
    if (asked->report->findings.count > 1) {
        fd_append(&text, "finding %zu", chosen->finding + 1);
    } else {
        fd_append(&text, "the finding");
    }
    if (versions && chosen->fit.version) {
        fd_append(&text, ", and version %s is within %s", chosen->fit.version, versions);
    } else if (versions) {
        fd_append(&text, " if the version, which the evidence does not give, is %s", versions);
    }
    return fd_text_string(&text);
}

static void propose(consultation *asked, const candidate *chosen) {
    fd_report *report = asked->report;
    const char *const *fields = chosen->issue->fields;
    const char *summary = fields[FD_ENTRY_SUMMARY];
    const char *workaround = fields[FD_ENTRY_WORKAROUND];
    const fd_hypothesis hypothesis = {
        .summary = fd_report_format(report, "%s%s %s.", summary,
                                    fd_ends_with(summary, ".") ? "" : ".", grounds(asked, chosen)),
        .test = fd_report_format(report, "%s", fields[FD_ENTRY_TEST]),
        .source = fd_report_format(report, "%s", fields[FD_ENTRY_URL] ? fields[FD_ENTRY_URL] : ""),
        .workaround = fd_report_format(report, "%s", workaround ? workaround : "")};
    FD_PUSH(&report->arena, report->hypotheses, hypothesis);
}

static fd_status consult(void *context, fd_error *error) {
    consultation *asked = context;
    const fd_report *report = asked->report;
    FD_TRY(read_all(asked, error));
    const size_t count = asked->catalogue.count;
    candidate *candidates = FD_NEW(&asked->scratch, candidate, count);
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_clues clues =
            fd_clues_of_finding(&asked->scratch, report, &report->findings.items[i]);
        for (size_t k = 0; k < count; k++) {
            const fd_known_issue *issue = &asked->catalogue.items[k];
            if (!candidates[k].fit.score) {
                candidates[k] =
                    (candidate){issue, fd_fit_of(issue, &clues, asked->surroundings), i};
            }
        }
    }
    qsort(candidates, count, sizeof *candidates, by_merit);
    for (size_t i = 0; i < count && candidates[i].fit.score; i++) {
        propose(asked, &candidates[i]);
    }
    return FD_OK;
}

static fd_status with_scratch(fd_status (*body)(void *context, fd_error *error),
                              consultation *asked, fd_error *error) {
    const fd_status status = fd_catch_oom(body, asked, error);
    fd_arena_free(&asked->scratch);
    return status;
}

fd_status fd_consult_catalogue(fd_report *report, const fd_options *options,
                               const fd_clues *surroundings, fd_error *error) {
    consultation asked = {
        .report = report, .options = fd_options_or_defaults(options), .surroundings = surroundings};
    return with_scratch(consult, &asked, error);
}

fd_status fd_check_catalogue_variable(fd_error *error) {
    return with_scratch(read_variable, &(consultation){0}, error);
}

/* The key is "sharding.OWNER.NAME". */
static bool describes_drifted(const fd_report *report, const char *key) {
    const char *name = fd_starts_with(key, "sharding.") ? strchr(strchr(key, '.') + 1, '.') : NULL;
    for (size_t i = 0; name && i < report->replicated.count; i++) {
        const fd_replicated *parameter = &report->replicated.items[i];
        if (parameter->has_drifted && fd_equal(parameter->name, name + 1)) {
            return true;
        }
    }
    return false;
}

static void add_fact(fd_report *report, fd_clues *clues, const fd_fact *fact) {
    fd_arena *arena = &report->arena;
    const char *name = fact->key;
    if (fd_starts_with(name, FD_SOURCE_KEY)) {
        return;
    }
    if (describes_drifted(report, name)) {
        FD_PUSH(arena, clues->of[FD_CLUE_SHARDING], fact->value);
    }
    if (fd_starts_with(name, "package.") || fd_starts_with(name, "setting.")) {
        name = strchr(name, '.') + 1;
    } else if (fd_ends_with(name, ".version")) {
        name = fd_copy_string(arena, name, strcspn(name, "."));
    }
    fd_add_environment_clue(arena, clues, name, fact->value);
}

fd_status fd_consult_catalogue_on_runs(fd_report *report, const fd_options *options,
                                       const fd_run runs[2], fd_error *error) {
    fd_clues clues = {0};
    fd_map seen = {0};
    for (int side = 0; side < 2 && report->findings.count; side++) {
        for (size_t i = 0; i < runs[side].processes.count; i++) {
            const fd_facts *facts = &runs[side].processes.items[i]->facts;
            for (size_t k = 0; k < facts->count; k++) {
                const fd_fact *fact = &facts->items[k];
                const uint64_t key = fd_mix(fd_hash_string(fact->key), fd_hash_string(fact->value));
                if (!fd_map_put(&report->arena, &seen, key, 1)) {
                    add_fact(report, &clues, fact);
                }
            }
        }
    }
    return fd_consult_catalogue(report, options, &clues, error);
}

typedef struct addition {
    fd_arena scratch;
    fd_options *options;
    const char *path;
} addition;

static fd_status add_file(void *context, fd_error *error) {
    addition *added = context;
    FD_TRY(fd_read_catalogue(&added->scratch, added->path, &(fd_catalogue){0}, error));
    fd_arena *arena = &added->options->arena;
    FD_PUSH(arena, added->options->catalogues, fd_format(arena, "%s", added->path));
    return FD_OK;
}

fd_status fd_options_catalogue(fd_options *options, const char *path, fd_error *error) {
    if (!options || !path) {
        return FD_FAIL(error, FD_INVALID, "fd_options_catalogue needs options and a file's path");
    }
    addition added = {.options = options, .path = path};
    const fd_status status = fd_catch_oom(add_file, &added, error);
    fd_arena_free(&added.scratch);
    return status;
}
