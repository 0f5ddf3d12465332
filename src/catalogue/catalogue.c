/* Turns known issues into hypotheses. It reads the user's catalogues and the built-in one, gathers
 * the versions and settings that hold for all findings, and proposes each entry once, for the first
 * finding that it fits. A fit proves nothing, and each hypothesis says so. */
#include <stdlib.h>

#include "base/hash.h"
#include "base/map.h"
#include "base/text.h"
#include "catalogue/catalogue.h"
#include "catalogue/known_issue.h"
#include "firstdiff/catalogue.h"
#include "model/excerpts.h"
#include "model/options.h"
#include "trace/format.h"

#define VARIABLE "FIRSTDIFF_CATALOGUE"

typedef struct catalogue_query {
    fd_arena scratch;
    fd_catalogue catalogue;
    fd_report *report;
    const fd_options *options;
    const fd_attributes *environment;
} catalogue_query;

typedef struct candidate {
    const fd_known_issue *issue;
    fd_fit fit;
    size_t finding;
} candidate;

static fd_status read_variable(void *context, fd_error *error) {
    catalogue_query *query = context;
    const char *variable = getenv(VARIABLE);
    char *paths = fd_format(&query->scratch, "%s", variable ? variable : "");
    for (const char *path; (path = strsep(&paths, ":"));) {
        fd_error problem;
        const fd_status status =
            *path ? fd_read_catalogue(&query->scratch, path, &query->catalogue, &problem) : FD_OK;
        if (status != FD_OK) {
            return FD_FAIL(error, status, "%s (" VARIABLE " names this file)", problem.message);
        }
    }
    return FD_OK;
}

/* The user's files come first, so that their entries replace ours of the same name. */
static fd_status read_all(catalogue_query *query, fd_error *error) {
    const fd_strings *paths = &query->options->catalogues;
    for (size_t i = 0; i < paths->count; i++) {
        FD_TRY(fd_read_catalogue(&query->scratch, paths->items[i], &query->catalogue, error));
    }
    FD_TRY(read_variable(query, error));
    return fd_read_built_in_catalogue(&query->scratch, &query->catalogue, error);
}

static int best_fit_first(const void *left, const void *right) {
    const candidate *a = left;
    const candidate *b = right;
    if (a->fit.score != b->fit.score) {
        return a->fit.score > b->fit.score ? -1 : 1;
    }
    return (a->issue > b->issue) - (a->issue < b->issue);
}

/* Why the entry is shown, and that this proves nothing. */
static const char *fit_text(catalogue_query *query, const candidate *chosen) {
    const char *package = chosen->issue->fields[FD_ENTRY_PACKAGE];
    const char *versions = chosen->issue->fields[FD_ENTRY_VERSIONS];
    fd_text text = {.arena = &query->scratch};
    fd_append(&text, "This known issue%s%s is unproven here: it fits ", package ? " of " : "",
              package ? package : "");
    if (query->report->findings.count > 1) {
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

static void propose(catalogue_query *query, const candidate *chosen) {
    fd_report *report = query->report;
    const char *const *fields = chosen->issue->fields;
    const char *summary = fields[FD_ENTRY_SUMMARY];
    const char *workaround = fields[FD_ENTRY_WORKAROUND];
    const fd_hypothesis hypothesis = {
        .summary = fd_report_format(report, "%s%s %s.", summary,
                                    fd_ends_with(summary, ".") ? "" : ".", fit_text(query, chosen)),
        .test = fd_report_format(report, "%s", fields[FD_ENTRY_TEST]),
        .source = fd_report_format(report, "%s", fields[FD_ENTRY_URL] ? fields[FD_ENTRY_URL] : ""),
        .workaround = fd_report_format(report, "%s", workaround ? workaround : "")};
    FD_PUSH(&report->arena, report->hypotheses, hypothesis);
}

static fd_status consult(void *context, fd_error *error) {
    catalogue_query *query = context;
    const fd_report *report = query->report;
    FD_TRY(read_all(query, error));
    const size_t count = query->catalogue.count;
    candidate *candidates = FD_NEW(&query->scratch, candidate, count);
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_attributes attributes =
            fd_attributes_of_finding(&query->scratch, report, &report->findings.items[i]);
        for (size_t k = 0; k < count; k++) {
            const fd_known_issue *issue = &query->catalogue.items[k];
            if (!candidates[k].fit.score) {
                candidates[k] =
                    (candidate){issue, fd_fit_of(issue, &attributes, query->environment), i};
            }
        }
    }
    qsort(candidates, count, sizeof *candidates, best_fit_first);
    for (size_t i = 0; i < count && candidates[i].fit.score; i++) {
        propose(query, &candidates[i]);
    }
    return FD_OK;
}

static fd_status with_scratch(fd_status (*body)(void *context, fd_error *error),
                              catalogue_query *query, fd_error *error) {
    const fd_status status = fd_catch_oom(body, query, error);
    fd_arena_free(&query->scratch);
    return status;
}

fd_status fd_consult_catalogue(fd_report *report, const fd_options *options,
                               const fd_attributes *environment, fd_error *error) {
    catalogue_query query = {
        .report = report, .options = fd_options_or_defaults(options), .environment = environment};
    return with_scratch(consult, &query, error);
}

fd_status fd_check_catalogue_variable(fd_error *error) {
    return with_scratch(read_variable, &(catalogue_query){0}, error);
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

static void add_fact(fd_report *report, fd_attributes *attributes, const fd_fact *fact) {
    fd_arena *arena = &report->arena;
    const char *name = fact->key;
    if (fd_starts_with(name, FD_SOURCE_KEY)) {
        return;
    }
    if (describes_drifted(report, name)) {
        FD_PUSH(arena, attributes->of[FD_ATTRIBUTE_SHARDING], fact->value);
    }
    if (fd_starts_with(name, "package.") || fd_starts_with(name, "setting.")) {
        name = strchr(name, '.') + 1;
    } else if (fd_ends_with(name, ".version")) {
        name = fd_copy_string(arena, name, strcspn(name, "."));
    }
    fd_add_environment_attribute(arena, attributes, name, fact->value);
}

fd_status fd_consult_catalogue_on_runs(fd_report *report, const fd_options *options,
                                       const fd_run runs[2], fd_error *error) {
    fd_attributes attributes = {0};
    fd_map seen = {0};
    for (int side = 0; side < 2 && report->findings.count; side++) {
        for (size_t i = 0; i < runs[side].processes.count; i++) {
            const fd_facts *facts = &runs[side].processes.items[i]->facts;
            for (size_t k = 0; k < facts->count; k++) {
                const fd_fact *fact = &facts->items[k];
                const uint64_t key = fd_mix(fd_hash_string(fact->key), fd_hash_string(fact->value));
                if (!fd_map_put(&report->arena, &seen, key, 1)) {
                    add_fact(report, &attributes, fact);
                }
            }
        }
    }
    return fd_consult_catalogue(report, options, &attributes, error);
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

fd_status fd_consult_catalogue_on_evidence(fd_report *report, const fd_options *options,
                                           fd_error *error) {
    fd_attributes attributes = {0};
    for (int side = 0; side < 2 && report->excerpts; side++) {
        const fd_settings *settings = &report->excerpts->environments[side];
        for (size_t i = 0; i < settings->count; i++) {
            fd_add_environment_attribute(&report->arena, &attributes, settings->items[i].key,
                                         settings->items[i].value);
        }
    }
    const size_t carried = report->hypotheses.count;
    FD_TRY(fd_consult_catalogue(report, options, &attributes, error));
    size_t kept = carried;
    for (size_t i = carried; i < report->hypotheses.count; i++) {
        if (!has_hypothesis(report, carried, &report->hypotheses.items[i])) {
            report->hypotheses.items[kept++] = report->hypotheses.items[i];
        }
    }
    report->hypotheses.count = kept;
    return FD_OK;
}

typedef struct add_request {
    fd_arena scratch;
    fd_options *options;
    const char *path;
} add_request;

static fd_status add_file(void *context, fd_error *error) {
    add_request *request = context;
    FD_TRY(fd_read_catalogue(&request->scratch, request->path, &(fd_catalogue){0}, error));
    fd_arena *arena = &request->options->arena;
    FD_PUSH(arena, request->options->catalogues, fd_format(arena, "%s", request->path));
    return FD_OK;
}

fd_status fd_options_catalogue(fd_options *options, const char *path, fd_error *error) {
    if (!options || !path) {
        return FD_FAIL(error, FD_INVALID, "fd_options_catalogue needs options and a file's path");
    }
    add_request request = {.options = options, .path = path};
    const fd_status status = fd_catch_oom(add_file, &request, error);
    fd_arena_free(&request.scratch);
    return status;
}
