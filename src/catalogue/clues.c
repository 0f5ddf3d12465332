#include "catalogue/clues.h"

#include <ctype.h>
#include <math.h>
#include <strings.h>

#include "base/text.h"
#include "trace/describe.h"

static void add(fd_arena *arena, fd_clues *clues, fd_clue_kind kind, const char *text) {
    if (*text) {
        FD_PUSH(arena, clues->of[kind], text);
    }
}

void fd_add_environment_clue(fd_arena *arena, fd_clues *clues, const char *name,
                             const char *value) {
    add(arena, clues, FD_CLUE_SETTING, fd_format(arena, "%s=%s", name, value));
    FD_PUSH(arena, clues->packages, (fd_package){name, value});
}

static void add_lines(fd_arena *arena, fd_clues *clues, const fd_lines *lines) {
    for (size_t i = 0; i < lines->count; i++) {
        add(arena, clues, FD_CLUE_FILE, lines->items[i].file);
        add(arena, clues, FD_CLUE_FUNCTION, lines->items[i].function);
        add(arena, clues, FD_CLUE_SOURCE, lines->items[i].text);
    }
}

static void add_location(fd_arena *arena, fd_clues *clues, const fd_location *location) {
    if (location) {
        add(arena, clues, FD_CLUE_OP, location->op);
        add(arena, clues, FD_CLUE_MODULE, location->module);
        add(arena, clues, FD_CLUE_MODULE, location->module_class);
        add_lines(arena, clues, &location->stack);
        add_lines(arena, clues, &location->forward_stack);
    }
}

/* A summary gives both values, and so names one that is not finite. */
static bool quotes_nan(const char *summary) {
    for (const char *word = summary; *word;) {
        size_t length = 0;
        while (isalnum((unsigned char)word[length]) || word[length] == '_') {
            length++;
        }
        if (length == 3 && (strncasecmp(word, "nan", 3) == 0 || strncasecmp(word, "inf", 3) == 0)) {
            return true;
        }
        word += length ? length : 1;
    }
    return false;
}

static void add_symptoms(fd_arena *arena, fd_clues *clues, const fd_report *report,
                         const fd_finding *finding) {
    if (finding->size != FD_SIZE_UNKNOWN) {
        add(arena, clues, FD_CLUE_SYMPTOM, finding->size == FD_ROUNDING ? "rounding" : "large");
    }
    const bool loses_loss =
        report->loss_differs && !isfinite(report->losses[0]) != !isfinite(report->losses[1]);
    if (loses_loss || quotes_nan(finding->text.summary)) {
        add(arena, clues, FD_CLUE_SYMPTOM, "nan");
    }
    if (report->question == FD_ASKED_REPLICAS) {
        add(arena, clues, FD_CLUE_SYMPTOM, "drift");
    }
}

fd_clues fd_clues_of_finding(fd_arena *arena, const fd_report *report, const fd_finding *finding) {
    fd_clues clues = {0};
    add(arena, &clues, FD_CLUE_CAUSE, fd_cause_name(finding->cause));
    add(arena, &clues, FD_CLUE_PHASE, fd_phase_name(finding->phase));
    add(arena, &clues, FD_CLUE_MODULE, finding->module);
    add_symptoms(arena, &clues, report, finding);
    add_location(arena, &clues, finding->locations[0]);
    add_location(arena, &clues, finding->locations[1]);
    for (size_t i = 0; i < finding->related.count; i++) {
        add_location(arena, &clues, finding->related.items[i].location);
    }
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        add(arena, &clues, FD_CLUE_DIFFERS, report->env_diffs.items[i].key);
    }
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            add(arena, &clues, FD_CLUE_PARAMETER, report->replicated.items[i].name);
        }
    }
    return clues;
}
