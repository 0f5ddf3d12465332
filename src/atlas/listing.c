/* The source around the lines that the findings name. */
#include "atlas/survey.h"
#include "base/source_secrets.h"
#include "trace/reader.h"

enum { MOST_LISTINGS = 300, CONTEXT_LINES = 7, LONGEST_LINE = 200 };

static bool is_listed(const fd_atlas *atlas, int side, const fd_line *line) {
    for (size_t i = 0; i < atlas->listings.count; i++) {
        const fd_listing *listing = &atlas->listings.items[i];
        if (listing->side == side && listing->line == line->line &&
            fd_equal(listing->file, line->file)) {
            return true;
        }
    }
    return false;
}

static void add_line(fd_survey *survey, const fd_spot *spot, const fd_line *line) {
    fd_atlas *atlas = survey->atlas;
    if (!line || !*line->text || atlas->listings.count >= MOST_LISTINGS ||
        is_listed(atlas, spot->side, line)) {
        return;
    }
    const int side = survey->report->question == FD_ASKED_DIFF && spot->side;
    const fd_track *track = fd_find_rank(&survey->cohorts[side].tracks, spot->rank);
    /* An earlier attempt may have run other source. */
    if (!track || !fd_equal(fd_source_line(track->process, line->file, line->line), line->text)) {
        return;
    }
    fd_listing listing = {.side = spot->side,
                          .file = line->file,
                          .line = line->line,
                          .first_line =
                              line->line > CONTEXT_LINES ? line->line - CONTEXT_LINES : 1};
    for (uint32_t number = listing.first_line; number <= line->line + CONTEXT_LINES; number++) {
        const char *text =
            fd_mask_source(&survey->scratch, fd_source_text(track->process, line->file, number));
        FD_PUSH(&survey->report->arena, listing.lines,
                fd_say(survey->report, "%.*s%s", LONGEST_LINE, text,
                       strlen(text) > LONGEST_LINE ? "..." : ""));
    }
    FD_PUSH(&survey->report->arena, atlas->listings, listing);
}

static void add_chief_lines(fd_survey *survey, const fd_spot *spot) {
    if (spot) {
        add_line(survey, spot, spot->user);
        add_line(survey, spot, spot->caller);
    }
}

static void add_stacks(fd_survey *survey, const fd_spot *spot) {
    for (size_t i = 0; spot && i < spot->forward_stack.count; i++) {
        add_line(survey, spot, &spot->forward_stack.items[i]);
    }
    for (size_t i = 0; spot && i < spot->stack.count; i++) {
        add_line(survey, spot, &spot->stack.items[i]);
    }
}

void fd_add_listings(fd_survey *survey) {
    const fd_report *report = survey->report;
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        add_chief_lines(survey, finding->spots[0]);
        add_chief_lines(survey, finding->spots[1]);
        for (size_t k = 0; k < finding->related.count; k++) {
            add_chief_lines(survey, finding->related.items[k].spot);
        }
    }
    for (size_t i = 0; i < report->findings.count; i++) {
        add_stacks(survey, report->findings.items[i].spots[0]);
        add_stacks(survey, report->findings.items[i].spots[1]);
    }
}
