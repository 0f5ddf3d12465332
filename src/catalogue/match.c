/* An entry that shows beside an unrelated finding misleads. So all of its conditions must hold for
 * the same finding, and its package must be known to be there. */
#include "catalogue/match.h"

#include <ctype.h>
#include <fnmatch.h>
#include <strings.h>

#include "base/text.h"
#include "catalogue/version.h"

/* A version inside the range counts for more than any number of conditions. */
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

static bool fits(fd_clue_kind kind, const char *pattern, const char *clue) {
    switch (kind) {
    case FD_CLUE_SOURCE:
        return strstr(clue, pattern) != NULL;
    case FD_CLUE_SETTING:
    case FD_CLUE_SHARDING:
        return fnmatch(pattern, clue, FNM_CASEFOLD) == 0;
    case FD_CLUE_FILE:
        return fits_tail(pattern, clue, "/");
    default:
        return fits_tail(pattern, clue, ".:");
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

static bool fits_any(const fd_condition *condition, const fd_clues *clues) {
    const fd_strings *candidates = &clues->of[condition->kind];
    /* A feature that is off in one run only rules nothing out: that is how its bugs are found. */
    const bool needs_all_runs = condition->is_exception && condition->kind == FD_CLUE_SETTING;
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

static bool runs_in_package(const fd_clues *clues, const char *package) {
    for (size_t i = 0; i < clues->of[FD_CLUE_FILE].count; i++) {
        const char *path = clues->of[FD_CLUE_FILE].items[i];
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
static bool fits_package(const fd_known_issue *issue, const fd_clues *finding,
                         const fd_clues *surroundings, fd_fit *fit) {
    const char *package = issue->fields[FD_ENTRY_PACKAGE];
    bool has_version = false;
    for (size_t i = 0; i < surroundings->packages.count; i++) {
        const fd_package *known = &surroundings->packages.items[i];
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

fd_fit fd_fit_of(const fd_known_issue *issue, const fd_clues *finding,
                 const fd_clues *surroundings) {
    fd_fit fit = {0};
    for (size_t i = 0; i < issue->conditions.count; i++) {
        const fd_condition *condition = &issue->conditions.items[i];
        if ((fits_any(condition, finding) || fits_any(condition, surroundings)) ==
            condition->is_exception) {
            return (fd_fit){0};
        }
        fit.score += !condition->is_exception;
    }
    if (issue->fields[FD_ENTRY_PACKAGE] && !fits_package(issue, finding, surroundings, &fit)) {
        return (fd_fit){0};
    }
    return fit;
}
