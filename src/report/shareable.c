#include "report/shareable.h"

#include "base/secrets.h"
#include "base/source_secrets.h"
#include "base/text.h"

static const fd_line *masked_line(fd_arena *arena, const fd_line *line) {
    if (!line) {
        return NULL;
    }
    fd_line *copy = fd_copy(arena, line, sizeof *line);
    copy->text = fd_mask_source(arena, line->text);
    return copy;
}

static void mask_stack(fd_arena *arena, fd_lines *stack) {
    FD_DETACH(arena, *stack);
    for (size_t i = 0; i < stack->count; i++) {
        stack->items[i].text = fd_mask_source(arena, stack->items[i].text);
    }
}

static const fd_location *masked_location(fd_arena *arena, const fd_location *location) {
    if (!location) {
        return NULL;
    }
    fd_location *copy = fd_copy(arena, location, sizeof *location);
    mask_stack(arena, &copy->stack);
    mask_stack(arena, &copy->forward_stack);
    copy->user = masked_line(arena, location->user);
    copy->caller = masked_line(arena, location->caller);
    return copy;
}

static void mask_finding(fd_arena *arena, fd_finding *finding) {
    finding->locations[0] = masked_location(arena, finding->locations[0]);
    finding->locations[1] = masked_location(arena, finding->locations[1]);
    FD_DETACH(arena, finding->related);
    for (size_t i = 0; i < finding->related.count; i++) {
        finding->related.items[i].location =
            masked_location(arena, finding->related.items[i].location);
    }
}

static const char *masked_value(fd_arena *arena, const char *key, const char *value) {
    if (fd_starts_with(key, "source.")) {
        return fd_mask_source(arena, value);
    }
    return *value && fd_is_secret_name(key, strlen(key)) ? "***" : fd_mask_secrets(arena, value);
}

static void mask_excerpts(fd_arena *arena, fd_excerpts *excerpts) {
    for (int side = 0; side < 2; side++) {
        fd_settings *settings = &excerpts->environments[side];
        FD_DETACH(arena, *settings);
        for (size_t i = 0; i < settings->count; i++) {
            fd_setting *setting = &settings->items[i];
            setting->value = masked_value(arena, setting->key, setting->value);
        }
    }
    FD_DETACH(arena, excerpts->windows);
    for (size_t i = 0; i < excerpts->windows.count; i++) {
        fd_strings *lines = &excerpts->windows.items[i].lines;
        FD_DETACH(arena, *lines);
        for (size_t k = 0; k < lines->count; k++) {
            lines->items[k] = fd_mask_source(arena, lines->items[k]);
        }
    }
}

static void mask_env_diffs(fd_arena *arena, fd_report *report) {
    FD_DETACH(arena, report->env_diffs);
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        fd_env_diff *contrast = &report->env_diffs.items[i];
        for (int side = 0; side < 2; side++) {
            contrast->values[side] = masked_value(arena, contrast->key, contrast->values[side]);
        }
    }
}

static fd_imported_evidence *imported_of(fd_arena *arena, const fd_report *report) {
    static const char *const limits[] = {
        "Tensors were compared by their fingerprints. Relative errors are estimates, unless they "
        "are marked as exact.",
        "Only the source near the first findings is quoted, and source does not show which branch "
        "ran.",
        "Hypotheses are unproven.", "What looks like a credential is masked as ***."};
    fd_imported_evidence *imported = FD_NEW(arena, fd_imported_evidence, 1);
    imported->kind = "firstdiff packet";
    imported->question = report->question;
    imported->observations = report->excerpts->observations;
    for (size_t i = 0; i < FD_COUNT(limits); i++) {
        FD_PUSH(arena, imported->limits, limits[i]);
    }
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            FD_PUSH(arena, imported->drifted, report->replicated.items[i].name);
        }
    }
    return imported;
}

fd_report fd_shareable_report(fd_arena *arena, const fd_report *report) {
    fd_report copy = *report;
    copy.arena = (fd_arena){0};
    copy.excerpts = report->excerpts ? fd_copy(arena, report->excerpts, sizeof(fd_excerpts))
                                     : FD_NEW(arena, fd_excerpts, 1);
    copy.imported = report->imported ? report->imported : imported_of(arena, &copy);
    copy.replicated.count = 0;
    mask_excerpts(arena, copy.excerpts);
    mask_env_diffs(arena, &copy);
    FD_DETACH(arena, copy.findings);
    for (size_t i = 0; i < copy.findings.count; i++) {
        mask_finding(arena, &copy.findings.items[i]);
    }
    return copy;
}
