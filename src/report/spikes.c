/* The headline of `show --spikes`, and each spike's figures for scripts. */
#include <inttypes.h>

#include "model/details.h"
#include "report/sections.h"

void fd_write_spikes_verdict(fd_printer *printer, const fd_report *report) {
    if (!report->findings.count) {
        fd_write(printer, FD_BOLD, "%s",
                 report->verdict == FD_IDENTICAL
                     ? "no spike in the loss or the gradients, and no NaN or Inf in training state"
                     : "no spike, NaN or Inf was seen, but the evidence is incomplete");
        return;
    }
    const fd_spike_summary *first = NULL;
    size_t spikes = 0;
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        if (finding->cause == FD_CAUSE_SPIKE && !spikes++) {
            first = &finding->details.spike->spike;
        }
    }
    if (first) {
        fd_write_count(printer, FD_BOLD, spikes, "spike");
        fd_write(printer, FD_BOLD, ", %sat step %" PRId64, spikes > 1 ? "the first " : "",
                 first->step);
    }
    if (spikes < report->findings.count) {
        fd_write(printer, FD_BOLD, "%sa NaN or Inf reaches training state", first ? "; and " : "");
    }
}

void fd_json_spike(fd_json *json, const fd_finding *finding) {
    /* One that was read from a packet has only its words. */
    const fd_spike_details *details =
        finding->cause == FD_CAUSE_SPIKE ? finding->details.spike : NULL;
    if (!details) {
        return;
    }
    const fd_departure *departure = &details->departure;
    fd_json_object(json, "spike", FD_JSON_ONE_LINE);
    fd_json_string(json, "in", details->spike.is_in_loss ? "loss" : "gradients");
    fd_json_integer(json, "step", details->spike.step);
    fd_json_integer(json, "last_step", details->spike.last_step);
    fd_json_integer(json, "rank", details->spike.rank);
    fd_json_real(json, "value", details->spike.value);
    fd_json_real(json, "usual", details->spike.usual);
    fd_json_string(json, "source", details->source);
    fd_json_real(json, "factor", departure->steps ? departure->size / departure->usual : NAN);
    fd_json_close(json);
}
