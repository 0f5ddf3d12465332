/* The part of a report that comes from a comparison by token. */
#include "model/tokens.h"

#include <inttypes.h>
#include <math.h>

#include "report/sections.h"

enum { MOST_SOURCES = 8 };

void fd_write_rollouts_verdict(fd_printer *printer, const fd_report *report) {
    const fd_finding_kind gravest = fd_difference_of(report);
    const fd_finding *first = report->findings.items;
    while (gravest > FD_KIND_ROUNDING && first->kind != gravest) {
        first++;
    }
    if (gravest == FD_KIND_FAULT) {
        fd_write(printer, FD_BOLD,
                 "the sampler and the trainer differ by more than rounding, from step %" PRId64,
                 first->step);
    } else if (gravest == FD_KIND_UNDECIDED) {
        fd_write(printer, FD_BOLD, "a difference at step %" PRId64 " may or may not be a fault",
                 first->step);
    } else if (report->verdict == FD_INCONCLUSIVE) {
        fd_write(printer, FD_BOLD, "%s",
                 report->tokens->tokens ? "no fault was seen, but the evidence is incomplete"
                                        : "no rollouts were found");
    } else if (gravest == FD_KIND_UNSET && !report->tokens->lagging) {
        fd_write(printer, FD_BOLD,
                 "the sampler and the trainer give each token the same summaries");
    } else {
        fd_write(printer, FD_BOLD, "the sampler and the trainer differ by no more than rounding%s",
                 report->tokens->lagging ? ", as far as the lag of the weights lets that be judged"
                                         : "");
    }
}

void fd_write_tokens(fd_printer *printer, const fd_report *report) {
    const fd_token_scope *scope = report->tokens;
    if (!scope || !scope->tokens) {
        return;
    }
    printer->indent = 2;
    fd_write(printer, FD_PLAIN, "  lined up ");
    fd_write_count(printer, FD_PLAIN, scope->tokens, "token");
    fd_write(printer, FD_PLAIN, " of ");
    fd_write_count(printer, FD_PLAIN, scope->sequences, "sequence");
    fd_write(printer, FD_PLAIN, " at ");
    fd_write_count(printer, FD_PLAIN, scope->layers, "module output");
    if (scope->unjudged) {
        fd_write(printer, FD_YELLOW,
                 "; other weights or experts keep %" PRIu64 " from being judged by value",
                 scope->unjudged);
    }
    fd_end_line(printer);
    if (scope->lagging) {
        printer->indent = 2;
        fd_write(printer, FD_PLAIN, "  the sampler's weights lag by up to ");
        fd_write_count(printer, FD_PLAIN, (uint64_t)scope->largest_lag, "step");
        fd_write(printer, FD_PLAIN, ", in ");
        fd_write_count(printer, FD_PLAIN, scope->lagging, "sequence");
        fd_end_line(printer);
    }
    if (scope->largest_gap > 0) {
        printer->indent = 2;
        fd_write(printer, FD_PLAIN,
                 "  their logits put the gap in log-probability at about %.2g, and at most %.2g",
                 scope->gap_sum / (double)scope->gap_count, scope->largest_gap);
        fd_end_line(printer);
    }
}

void fd_write_rounding_sources(fd_printer *printer, const fd_report *report) {
    size_t count = 0;
    for (size_t i = 0; i < report->findings.count; i++) {
        const fd_finding *finding = &report->findings.items[i];
        if (finding->kind != FD_KIND_ROUNDING || count++ >= MOST_SOURCES) {
            continue;
        }
        if (count == 1) {
            fd_end_line(printer);
            fd_write(printer, FD_BOLD, "Where tokens that were equal begin to differ:");
            fd_end_line(printer);
        }
        printer->indent = 4;
        fd_write(printer, FD_PLAIN, "  %s", finding->text.summary);
        fd_end_line(printer);
    }
    fd_write_remainder(printer, count, MOST_SOURCES);
}

/* JSON has no infinity, and null is for what was not compared. */
static void write_cells(fd_json *json, const char *key, const double *cells, size_t count) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < count; i++) {
        const double scale = cells[i] > 0 ? pow(10, 2 - floor(log10(fmin(cells[i], 1e9)))) : 1;
        fd_json_real(json, NULL, isinf(cells[i]) ? 1 : round(cells[i] * scale) / scale);
    }
    fd_json_close(json);
}

static void write_map(fd_json *json, const fd_token_map *map) {
    fd_json_object(json, "map", FD_JSON_LINES);
    fd_json_integer(json, "step", map->step);
    fd_json_count(json, "sequence", map->row);
    fd_json_count(json, "tokens", map->tokens);
    fd_json_count(json, "prompt", map->prompt);
    fd_json_count(json, "tokens_in_cell", map->tokens_in_cell);
    fd_json_strings(json, "layers", &map->layers, FD_JSON_ONE_LINE);
    fd_json_array(json, "errors", FD_JSON_LINES);
    for (size_t i = 0; i < map->layers.count; i++) {
        write_cells(json, NULL, map->errors + i * map->cells, map->cells);
    }
    fd_json_close(json);
    write_cells(json, "gaps", map->gaps, map->cells);
    fd_json_close(json);
}

void fd_json_tokens(fd_json *json, const fd_report *report) {
    const fd_token_scope *scope = report->tokens;
    if (!scope) {
        return;
    }
    fd_json_object(json, "tokens", FD_JSON_LINES);
    fd_json_count(json, "sequences", scope->sequences);
    fd_json_count(json, "compared", scope->tokens);
    fd_json_count(json, "unjudged", scope->unjudged);
    fd_json_count(json, "layers", scope->layers);
    fd_json_count(json, "lagging_sequences", scope->lagging);
    fd_json_integer(json, "largest_lag", scope->largest_lag);
    fd_json_real(json, "mean_gap",
                 scope->gap_count ? scope->gap_sum / (double)scope->gap_count : NAN);
    fd_json_real(json, "largest_gap", scope->gap_count ? scope->largest_gap : NAN);
    if (scope->map.cells) {
        write_map(json, &scope->map);
    }
    fd_json_close(json);
}
