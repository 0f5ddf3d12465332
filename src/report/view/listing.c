/* The source around the lines that the findings name. */
#include "base/source_secrets.h"
#include "report/view/sampler.h"
#include "trace/reader.h"

enum { MOST_LISTINGS = 300, CONTEXT_LINES = 7, LONGEST_LINE = 200 };

static bool is_listed(const fd_view *view, int side, const fd_line *line) {
    for (size_t i = 0; i < view->listings.count; i++) {
        const fd_source_listing *listing = &view->listings.items[i];
        if (listing->side == side && listing->line == line->line &&
            fd_equal(listing->file, line->file)) {
            return true;
        }
    }
    return false;
}

static void add_line(fd_sampler *sampler, const fd_location *location, const fd_line *line) {
    fd_view *view = sampler->view;
    if (!line || !*line->text || view->listings.count >= MOST_LISTINGS ||
        is_listed(view, location->side, line)) {
        return;
    }
    const int side = sampler->report->question == FD_ASKED_DIFF && location->side;
    const fd_rank_trace *trace = fd_find_rank(&sampler->run_views[side].traces, location->rank);
    /* An earlier attempt may have run other source. */
    if (!trace || !fd_equal(fd_source_line(trace->process, line->file, line->line), line->text)) {
        return;
    }
    fd_source_listing listing = {.side = location->side,
                                 .file = line->file,
                                 .line = line->line,
                                 .first_line =
                                     line->line > CONTEXT_LINES ? line->line - CONTEXT_LINES : 1};
    for (uint32_t number = listing.first_line; number <= line->line + CONTEXT_LINES; number++) {
        const char *text =
            fd_mask_source(&sampler->scratch, fd_source_text(trace->process, line->file, number));
        FD_PUSH(&sampler->report->arena, listing.lines,
                fd_report_format(sampler->report, "%.*s%s", LONGEST_LINE, text,
                                 strlen(text) > LONGEST_LINE ? "..." : ""));
    }
    FD_PUSH(&sampler->report->arena, view->listings, listing);
}

static void add_chief_lines(fd_sampler *sampler, const fd_location *location) {
    if (location) {
        add_line(sampler, location, location->user);
        add_line(sampler, location, location->caller);
    }
}

static void add_stacks(fd_sampler *sampler, const fd_location *location) {
    for (size_t i = 0; location && i < location->forward_stack.count; i++) {
        add_line(sampler, location, &location->forward_stack.items[i]);
    }
    for (size_t i = 0; location && i < location->stack.count; i++) {
        add_line(sampler, location, &location->stack.items[i]);
    }
}

void fd_add_listings(fd_sampler *sampler) {
    const fd_report *report = sampler->report;
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        add_chief_lines(sampler, finding->locations[0]);
        add_chief_lines(sampler, finding->locations[1]);
        for (size_t k = 0; k < finding->related.count; k++) {
            add_chief_lines(sampler, finding->related.items[k].location);
        }
    }
    for (size_t i = 0; i < report->findings.count; i++) {
        add_stacks(sampler, report->findings.items[i].locations[0]);
        add_stacks(sampler, report->findings.items[i].locations[1]);
    }
}
