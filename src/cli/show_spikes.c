/* A run's spikes and its first NaN, in brief, as the overview has them. */
#include <inttypes.h>

#include "cli/show.h"
#include "model/details.h"
#include "report/sections.h"
#include "report/wording/wording.h"

enum { MOST_LISTED = 6 };

static size_t finding_count(const fd_listing *listing) {
    return listing->cli->report ? listing->cli->report->findings.count : 0;
}

static size_t listed_count(const fd_listing *listing) {
    return finding_count(listing) < MOST_LISTED ? finding_count(listing) : MOST_LISTED;
}

/* "loss spike" if the finding shows in this step, else NULL. */
static const char *flag_of(const fd_finding *finding, int64_t step) {
    if (finding->cause != FD_CAUSE_SPIKE) {
        return finding->step == step ? "first NaN or Inf" : NULL;
    }
    const fd_spike_summary *spike = &finding->details.spike->spike;
    if (spike->step != step) {
        return NULL;
    }
    return spike->is_in_loss ? "loss spike" : "gradient spike";
}

bool fd_is_flagged(const fd_listing *listing, int64_t step) {
    for (size_t i = 0; i < listed_count(listing); i++) {
        if (flag_of(&listing->cli->report->findings.items[i], step)) {
            return true;
        }
    }
    return false;
}

void fd_write_flags(const fd_listing *listing, int64_t step) {
    for (size_t i = 0; i < finding_count(listing); i++) {
        const fd_finding *finding = &listing->cli->report->findings.items[i];
        const char *flag = flag_of(finding, step);
        if (flag) {
            fd_write(&listing->cli->out, FD_RED, " <- %s", flag);
        }
        if (flag && listing->statuses.count > 1) {
            fd_write(&listing->cli->out, FD_RED, " on rank %" PRId64,
                     finding->cause == FD_CAUSE_SPIKE ? finding->details.spike->spike.rank
                                                      : finding->rank);
        }
    }
}

void fd_write_spikes(const fd_listing *listing) {
    fd_cli *cli = listing->cli;
    fd_printer *printer = &cli->out;
    const bool is_partial = cli->report && cli->report->search_is_partial;
    if (!finding_count(listing) && !is_partial) {
        return;
    }
    fd_end_line(printer);
    for (size_t i = 0; i < listed_count(listing); i++) {
        const fd_finding finding =
            fd_worded_finding(&cli->arena, cli->report, &cli->report->findings.items[i]);
        printer->indent = 2;
        if (finding.cause == FD_CAUSE_SPIKE) {
            fd_write(printer, FD_RED, "spike");
        } else {
            fd_write(printer, FD_RED, "NaN or Inf at step %" PRId64, finding.step);
        }
        fd_write(printer, FD_PLAIN, ": %s", finding.text.summary);
        fd_end_line(printer);
    }
    fd_write_remainder(printer, finding_count(listing), MOST_LISTED);
    fd_write(printer, FD_DIM, "%s",
             is_partial ? "Only a part of this large run was searched for spikes and NaN; --spikes "
                          "searches all of it."
                        : "--spikes gives the line, the sizes and what to try.");
    fd_end_line(printer);
}

void fd_add_spikes(const fd_listing *listing) {
    fd_cli *cli = listing->cli;
    fd_json *json = listing->json;
    fd_json_flag(json, "searched_whole", cli->report && !cli->report->search_is_partial);
    fd_json_array(json, "flagged", FD_JSON_LINES);
    for (size_t i = 0; i < finding_count(listing); i++) {
        const fd_finding finding =
            fd_worded_finding(&cli->arena, cli->report, &cli->report->findings.items[i]);
        fd_json_object(json, NULL, FD_JSON_LINES);
        fd_json_string(json, "cause", fd_cause_name(finding.cause));
        fd_json_integer(json, "step", finding.step);
        fd_json_integer(json, "rank", finding.rank);
        fd_json_string(json, "summary", finding.text.summary);
        fd_json_spike(json, &finding);
        fd_json_close(json);
    }
    fd_json_close(json);
}
