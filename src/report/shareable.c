#include "report/shareable.h"

#include "base/secrets.h"
#include "base/source_secrets.h"
#include "base/text.h"

/* Gives a vector items of its own, which can then be changed. */
#define DETACH(arena, vector)                              \
    ((vector).capacity = (vector).count,                   \
     (vector).items = (__typeof__((vector).items))fd_copy( \
         arena, (const void *)(vector).items,              \
         (vector).count * sizeof(__typeof__(*(vector).items))))

static const fd_line *masked_line(fd_arena *arena, const fd_line *line) {
    if (!line) {
        return NULL;
    }
    fd_line *copy = fd_copy(arena, line, sizeof *line);
    copy->text = fd_mask_source(arena, line->text);
    return copy;
}

static void mask_stack(fd_arena *arena, fd_lines *stack) {
    DETACH(arena, *stack);
    for (size_t i = 0; i < stack->count; i++) {
        stack->items[i].text = fd_mask_source(arena, stack->items[i].text);
    }
}

static const fd_spot *masked_spot(fd_arena *arena, const fd_spot *spot) {
    if (!spot) {
        return NULL;
    }
    fd_spot *copy = fd_copy(arena, spot, sizeof *spot);
    mask_stack(arena, &copy->stack);
    mask_stack(arena, &copy->forward_stack);
    copy->user = masked_line(arena, spot->user);
    copy->caller = masked_line(arena, spot->caller);
    return copy;
}

static void mask_finding(fd_arena *arena, fd_finding *finding) {
    finding->spots[0] = masked_spot(arena, finding->spots[0]);
    finding->spots[1] = masked_spot(arena, finding->spots[1]);
    DETACH(arena, finding->related);
    for (size_t i = 0; i < finding->related.count; i++) {
        finding->related.items[i].spot = masked_spot(arena, finding->related.items[i].spot);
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
        DETACH(arena, *settings);
        for (size_t i = 0; i < settings->count; i++) {
            fd_setting *setting = &settings->items[i];
            setting->value = masked_value(arena, setting->key, setting->value);
        }
    }
    DETACH(arena, excerpts->windows);
    for (size_t i = 0; i < excerpts->windows.count; i++) {
        fd_strings *lines = &excerpts->windows.items[i].lines;
        DETACH(arena, *lines);
        for (size_t k = 0; k < lines->count; k++) {
            lines->items[k] = fd_mask_source(arena, lines->items[k]);
        }
    }
}

static void mask_contrasts(fd_arena *arena, fd_report *report) {
    DETACH(arena, report->contrasts);
    for (size_t i = 0; i < report->contrasts.count; i++) {
        fd_contrast *contrast = &report->contrasts.items[i];
        for (int side = 0; side < 2; side++) {
            contrast->values[side] = masked_value(arena, contrast->key, contrast->values[side]);
        }
    }
}

static fd_testimony *testimony_of(fd_arena *arena, const fd_report *report) {
    static const char *const limits[] = {
        "Tensors were compared by their fingerprints. Relative errors are estimates, unless they "
        "are marked as exact.",
        "Only the source near the first findings is quoted, and source does not show which branch "
        "ran.",
        "Hypotheses are unproven.", "What looks like a credential is masked as ***."};
    fd_testimony *testimony = FD_NEW(arena, fd_testimony, 1);
    testimony->kind = "firstdiff packet";
    testimony->question = report->question;
    testimony->observations = report->excerpts->observations;
    for (size_t i = 0; i < FD_COUNT(limits); i++) {
        FD_PUSH(arena, testimony->limits, limits[i]);
    }
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            FD_PUSH(arena, testimony->drifted, report->replicated.items[i].name);
        }
    }
    return testimony;
}

fd_report fd_shareable_report(fd_arena *arena, const fd_report *report) {
    fd_report copy = *report;
    copy.arena = (fd_arena){0};
    copy.excerpts = report->excerpts ? fd_copy(arena, report->excerpts, sizeof(fd_excerpts))
                                     : FD_NEW(arena, fd_excerpts, 1);
    copy.testimony = report->testimony ? report->testimony : testimony_of(arena, &copy);
    copy.replicated.count = 0;
    mask_excerpts(arena, copy.excerpts);
    mask_contrasts(arena, &copy);
    DETACH(arena, copy.findings);
    for (size_t i = 0; i < copy.findings.count; i++) {
        mask_finding(arena, &copy.findings.items[i]);
    }
    return copy;
}
