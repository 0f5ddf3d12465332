/* Whether a known issue fits a finding. The finding is first flattened to lists of strings, one for
 * each kind of attribute: its files, functions, ops, cause and so on. A condition such as
 * `function = *grad* | step` holds if any of its patterns fits any string of that kind.
 *
 * An entry that shows beside an unrelated finding misleads. So all of its conditions must hold for
 * the same finding, and its package must be known to be there. */
#include <ctype.h>
#include <fnmatch.h>
#include <math.h>
#include <strings.h>

#include "base/text.h"
#include "catalogue/known_issue.h"
#include "catalogue/version.h"
#include "trace/describe.h"

static void add(fd_arena *arena, fd_attributes *attributes, fd_attribute_kind kind,
                const char *text) {
    if (*text) {
        FD_PUSH(arena, attributes->of[kind], text);
    }
}

void fd_add_environment_attribute(fd_arena *arena, fd_attributes *attributes, const char *name,
                                  const char *value) {
    add(arena, attributes, FD_ATTRIBUTE_SETTING, fd_format(arena, "%s=%s", name, value));
    FD_PUSH(arena, attributes->packages, (fd_package){name, value});
}

static void add_lines(fd_arena *arena, fd_attributes *attributes, const fd_lines *lines) {
    for (size_t i = 0; i < lines->count; i++) {
        add(arena, attributes, FD_ATTRIBUTE_FILE, lines->items[i].file);
        add(arena, attributes, FD_ATTRIBUTE_FUNCTION, lines->items[i].function);
        add(arena, attributes, FD_ATTRIBUTE_SOURCE, lines->items[i].text);
    }
}

static void add_location(fd_arena *arena, fd_attributes *attributes, const fd_location *location) {
    if (location) {
        add(arena, attributes, FD_ATTRIBUTE_OP, location->op);
        add(arena, attributes, FD_ATTRIBUTE_MODULE, location->module);
        add(arena, attributes, FD_ATTRIBUTE_MODULE, location->module_class);
        add_lines(arena, attributes, &location->stack);
        add_lines(arena, attributes, &location->forward_stack);
    }
}

static void add_symptoms(fd_arena *arena, fd_attributes *attributes, const fd_report *report,
                         const fd_finding *finding) {
    if (finding->size != FD_SIZE_UNKNOWN) {
        add(arena, attributes, FD_ATTRIBUTE_SYMPTOM,
            finding->size == FD_ROUNDING ? "rounding" : "large");
    }
    const bool has_one_finite_loss =
        report->loss_differs && !isfinite(report->losses[0]) != !isfinite(report->losses[1]);
    if (has_one_finite_loss || finding->shows_not_finite) {
        add(arena, attributes, FD_ATTRIBUTE_SYMPTOM, "nan");
    }
    if (report->question == FD_ASKED_REPLICAS) {
        add(arena, attributes, FD_ATTRIBUTE_SYMPTOM, "drift");
    }
}

fd_attributes fd_attributes_of_finding(fd_arena *arena, const fd_report *report,
                                       const fd_finding *finding) {
    fd_attributes attributes = {0};
    add(arena, &attributes, FD_ATTRIBUTE_CAUSE, fd_cause_name(finding->cause));
    add(arena, &attributes, FD_ATTRIBUTE_PHASE, fd_phase_name(finding->phase));
    add(arena, &attributes, FD_ATTRIBUTE_MODULE, finding->module);
    add_symptoms(arena, &attributes, report, finding);
    add_location(arena, &attributes, finding->locations[0]);
    add_location(arena, &attributes, finding->locations[1]);
    for (size_t i = 0; i < finding->related.count; i++) {
        add_location(arena, &attributes, finding->related.items[i].location);
    }
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        add(arena, &attributes, FD_ATTRIBUTE_DIFFERS, report->env_diffs.items[i].key);
    }
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            add(arena, &attributes, FD_ATTRIBUTE_PARAMETER, report->replicated.items[i].name);
        }
    }
    return attributes;
}

/* An entry scores 1 for each condition. A version inside its range outweighs any number of those.
 */
enum { VERSION_SCORE = 1 << 20 };

/* A pattern need not spell out where a package is installed, or the class of a method. */
static bool fits_tail(const char *pattern, const char *text, const char *separators) {
    for (const char *tail = text;; tail++) {
        if (fnmatch(pattern, tail, 0) == 0) {
            return true;
        }
        tail = strpbrk(tail, separators);
        if (!tail) {
            return false;
        }
    }
}

static bool fits(fd_attribute_kind kind, const char *pattern, const char *attribute) {
    switch (kind) {
    case FD_ATTRIBUTE_SOURCE:
        return strstr(attribute, pattern) != NULL;
    case FD_ATTRIBUTE_SETTING:
    case FD_ATTRIBUTE_SHARDING:
        return fnmatch(pattern, attribute, FNM_CASEFOLD) == 0;
    case FD_ATTRIBUTE_FILE:
        return fits_tail(pattern, attribute, "/");
    default:
        return fits_tail(pattern, attribute, ".:");
    }
}

/* Whether another run, rank or step has another value for this NAME=VALUE. */
static bool is_contested(const fd_strings *settings, const char *setting) {
    const size_t name_length = strcspn(setting, "=") + 1;
    for (size_t i = 0; i < settings->count; i++) {
        if (strncmp(settings->items[i], setting, name_length) == 0 &&
            strcasecmp(settings->items[i], setting) != 0) {
            return true;
        }
    }
    return false;
}

static bool fits_any(const fd_condition *condition, const fd_attributes *attributes) {
    const fd_strings *candidates = &attributes->of[condition->kind];
    /* `unless setting = x=false` applies only if x is off in every run, since people find a
     * feature's bugs by turning it off in one. */
    const bool needs_all_runs = condition->is_exception && condition->kind == FD_ATTRIBUTE_SETTING;
    for (size_t i = 0; i < condition->patterns.count; i++) {
        for (size_t k = 0; k < candidates->count; k++) {
            if (fits(condition->kind, condition->patterns.items[i], candidates->items[k]) &&
                !(needs_all_runs && is_contested(candidates, candidates->items[k]))) {
                return true;
            }
        }
    }
    return false;
}

static int folded(char character) {
    return character && strchr("-_./", character) ? '-' : tolower((unsigned char)character);
}

/* What follows the package's name at the start of `text`, or NULL. megatron-core is also spelled
 * megatron.core, megatron_core and megatron/core. */
static const char *after_package(const char *text, const char *package) {
    for (; *package; package++, text++) {
        if (folded(*text) != folded(*package)) {
            return NULL;
        }
    }
    return text;
}

static bool runs_in_package(const fd_attributes *attributes, const char *package) {
    for (size_t i = 0; i < attributes->of[FD_ATTRIBUTE_FILE].count; i++) {
        const char *path = attributes->of[FD_ATTRIBUTE_FILE].items[i];
        for (const char *part = path; *part; part++) {
            const char *rest =
                part == path || part[-1] == '/' ? after_package(part, package) : NULL;
            if (rest && *rest == '/') {
                return true;
            }
        }
    }
    return false;
}

static bool is_affected(const fd_known_issue *issue, const fd_version *version) {
    for (size_t i = 0; i < issue->ranges.count; i++) {
        if (fd_range_holds(issue->ranges.items[i], version)) {
            return true;
        }
    }
    return issue->ranges.count == 0;
}

/* With no version on record, only the package's own code on a stack shows that it is there. */
static bool fits_package(const fd_known_issue *issue, const fd_attributes *finding,
                         const fd_attributes *environment, fd_fit *fit) {
    const char *package = issue->fields[FD_ENTRY_PACKAGE];
    bool has_version = false;
    for (size_t i = 0; i < environment->packages.count; i++) {
        const fd_package *known = &environment->packages.items[i];
        const char *rest = after_package(known->name, package);
        fd_version version;
        if (rest && !*rest && fd_parse_version(known->version, &version)) {
            has_version = true;
            if (is_affected(issue, &version)) {
                fit->version = known->version;
                fit->score += issue->ranges.count ? VERSION_SCORE : 0;
                return true;
            }
        }
    }
    return !has_version && runs_in_package(finding, package);
}

fd_fit fd_fit_of(const fd_known_issue *issue, const fd_attributes *finding,
                 const fd_attributes *environment) {
    fd_fit fit = {0};
    for (size_t i = 0; i < issue->conditions.count; i++) {
        const fd_condition *condition = &issue->conditions.items[i];
        if ((fits_any(condition, finding) || fits_any(condition, environment)) ==
            condition->is_exception) {
            return (fd_fit){0};
        }
        fit.score += !condition->is_exception;
    }
    if (issue->fields[FD_ENTRY_PACKAGE] && !fits_package(issue, finding, environment, &fit)) {
        return (fd_fit){0};
    }
    return fit;
}
