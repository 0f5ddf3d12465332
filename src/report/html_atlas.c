#include "report/html_atlas.h"

#include <math.h>
#include <stdlib.h>

#include "atlas/atlas.h"
#include "base/json_writer.h"
#include "base/map.h"
#include "cause/excerpts.h"
#include "firstdiff/firstdiff.h"
#include "report/pen.h"
#include "trace/describe.h"

enum { MOST_PASSAGES = 12, MOST_LISTINGS = 300, MOST_PARAMETERS = 2048 };

typedef struct writer {
    fd_json json;
    fd_arena arena;
    const fd_report *report;
    int halvings;
    fd_map numbers; /* of words, by address, from 1 */
    fd_strings words;
} writer;

/* Three digits are more than the estimate has. An error that has no estimate is -1. */
static void write_error(fd_json *json, double error) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.3g", isinf(error) ? -1 : error);
    fd_json_real(json, NULL, strtod(digits, NULL));
}

static void write_ranks(fd_json *json, const char *key, const int64_t *ranks, size_t count) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < count; i++) {
        fd_json_integer(json, NULL, ranks[i]);
    }
    fd_json_close(json);
}

static void write_loss(fd_json *json, const fd_reading *reading, int side) {
    const double loss = reading->losses[side];
    if (!reading->has_loss[side]) {
        fd_json_null(json, NULL);
    } else if (isfinite(loss)) {
        fd_json_real(json, NULL, loss);
    } else {
        fd_json_string(json, NULL, isnan(loss) ? "NaN" : loss > 0 ? "Infinity" : "-Infinity");
    }
}

static void write_readings(fd_json *json, const char *key, const fd_readings *readings) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < readings->count; i++) {
        const fd_reading *reading = &readings->items[i];
        fd_json_array(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, NULL, reading->step);
        fd_json_integer(json, NULL, reading->rank);
        fd_json_count(json, NULL, reading->races);
        write_loss(json, reading, 0);
        write_loss(json, reading, 1);
        for (int part = 0; part < FD_PART_COUNT; part++) {
            write_error(json, reading->errors[part]);
        }
        fd_json_close(json);
    }
    fd_json_close(json);
}

static void write_word(writer *to, const char *word) {
    if (!fd_map_get(&to->numbers, (uintptr_t)word)) {
        FD_PUSH(&to->arena, to->words, word);
        fd_map_put(&to->arena, &to->numbers, (uintptr_t)word, to->words.count);
    }
    fd_json_count(&to->json, NULL, fd_map_get(&to->numbers, (uintptr_t)word) - 1);
}

static void write_glimpse(writer *to, const fd_glimpse *glimpse) {
    write_word(to, glimpse->op);
    write_word(to, glimpse->module);
    write_word(to, glimpse->place);
    write_word(to, glimpse->result);
    write_word(to, fd_phase_name(glimpse->phase));
}

/* Side 1 follows side 0 only if it looks different. */
static void write_row(writer *to, const fd_row *row) {
    const fd_glimpse *a = &row->sides[0];
    const fd_glimpse *b = &row->sides[1];
    fd_json_array(&to->json, NULL, FD_JSON_ONE_LINE);
    fd_json_count(&to->json, NULL, row->position);
    write_word(to, fd_agreement_name(row->agreement));
    write_error(&to->json, row->relative_error);
    fd_json_count(&to->json, NULL, row->origin);
    write_word(to, row->remark);
    write_glimpse(to, a->op ? a : b);
    if (a->op && b->op &&
        (a->op != b->op || a->module != b->module || a->place != b->place ||
         a->result != b->result)) {
        write_glimpse(to, b);
    }
    fd_json_close(&to->json);
}

static void write_passages(writer *to, const fd_passages *passages) {
    fd_json *json = &to->json;
    fd_json_array(json, "passages", FD_JSON_LINES);
    for (size_t i = 0; i < fd_share_of(passages->count, MOST_PASSAGES, to->halvings); i++) {
        const fd_passage *passage = &passages->items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, "step", passage->step);
        write_ranks(json, "ranks", passage->ranks, 2);
        fd_json_count(json, "length", passage->length);
        fd_json_array(json, "rows", FD_JSON_ONE_LINE);
        for (size_t k = 0; k < passage->rows.count; k++) {
            write_row(to, &passage->rows.items[k]);
        }
        fd_json_close(json);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_strings(json, "words", &to->words, FD_JSON_ONE_LINE);
}

/* Evidence from elsewhere has no runs to read, only the source that it quotes. */
static void write_quoted_source(writer *to, const fd_excerpts *excerpts) {
    fd_json *json = &to->json;
    for (size_t i = 0; i < fd_share_of(excerpts->windows.count, MOST_LISTINGS, to->halvings); i++) {
        const fd_window *window = &excerpts->windows.items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "file", window->file);
        fd_json_count(json, "first", window->first);
        fd_json_strings(json, "lines", &window->lines, FD_JSON_ONE_LINE);
        fd_json_close(json);
    }
}

static void write_listings(writer *to, const fd_atlas *atlas) {
    fd_json *json = &to->json;
    fd_json_array(json, "listings", FD_JSON_LINES);
    for (size_t i = 0; i < fd_share_of(atlas->listings.count, MOST_LISTINGS, to->halvings); i++) {
        const fd_listing *listing = &atlas->listings.items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "run", listing->side ? "b" : "a");
        fd_json_string(json, "file", listing->file);
        fd_json_count(json, "line", listing->line);
        fd_json_count(json, "first", listing->first_line);
        fd_json_strings(json, "lines", &listing->lines, FD_JSON_ONE_LINE);
        fd_json_close(json);
    }
    if (!to->report->atlas && to->report->excerpts) {
        write_quoted_source(to, to->report->excerpts);
    }
    fd_json_close(json);
}

static void write_parameter(fd_json *json, const fd_replicated *parameter) {
    fd_json_object(json, NULL, FD_JSON_ONE_LINE);
    fd_json_string(json, "name", parameter->name);
    fd_json_string(json, "reason", parameter->reason);
    fd_json_flag(json, "drifted", parameter->has_drifted);
    fd_json_flag(json, "synchronised", parameter->is_synchronised);
    fd_json_integer(json, "since", parameter->since);
    write_ranks(json, "odd", parameter->odd_ranks.items, parameter->odd_ranks.count);
    fd_json_strings(json, "state", &parameter->drifted_state, FD_JSON_ONE_LINE);
    fd_json_array(json, "groups", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < parameter->groups.count; i++) {
        write_ranks(json, NULL, parameter->groups.items[i].items, parameter->groups.items[i].count);
    }
    fd_json_close(json);
    fd_json_array(json, "gaps", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < parameter->gaps.count; i++) {
        const fd_gap *gap = &parameter->gaps.items[i];
        fd_json_array(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, NULL, gap->step);
        write_error(json, isnan(gap->relative_error) ? INFINITY : gap->relative_error);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_close(json);
}

/* Those that ever differed go first, so that they are the last to be left out. */
static void write_parameters(writer *to) {
    const fd_report *report = to->report;
    size_t room = fd_share_of(report->replicated.count, MOST_PARAMETERS, to->halvings);
    fd_json_array(&to->json, "parameters", FD_JSON_LINES);
    for (int has_differed = 1; has_differed >= 0; has_differed--) {
        for (size_t i = 0; i < report->replicated.count && room; i++) {
            const fd_replicated *parameter = &report->replicated.items[i];
            if ((parameter->has_drifted || parameter->since >= 0) == has_differed) {
                write_parameter(&to->json, parameter);
                room--;
            }
        }
    }
    fd_json_close(&to->json);
}

static void write_totals(fd_json *json, const fd_report *report, const fd_atlas *atlas) {
    fd_json_object(json, "totals", FD_JSON_ONE_LINE);
    fd_json_count(json, "findings", report->findings.count);
    fd_json_count(json, "contrasts", report->contrasts.count);
    fd_json_count(json, "warnings", report->lacking.count + report->warnings.count);
    fd_json_count(json, "parameters", report->replicated.count);
    fd_json_count(json, "steps", atlas->step_count);
    fd_json_count(json, "ranks", atlas->rank_count);
    fd_json_close(json);
}

static fd_status write_all(void *context, fd_error *error) {
    static const fd_atlas empty;
    writer *to = context;
    fd_json *json = &to->json;
    const fd_atlas *atlas = to->report->atlas ? to->report->atlas : &empty;
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_string(json, "version", FD_VERSION);
    fd_json_flag(json, "restarted", atlas->has_earlier_attempts);
    write_totals(json, to->report, atlas);
    write_ranks(json, "curveRanks", atlas->curve_ranks, 2);
    write_readings(json, "curve", &atlas->curve);
    write_readings(json, "map", &atlas->map);
    write_passages(to, &atlas->passages);
    write_listings(to, atlas);
    write_parameters(to);
    fd_json_finish(json);
    return fd_finish_output(json->out, error);
}

fd_status fd_write_atlas(const fd_report *report, int halvings, FILE *out, fd_error *error) {
    writer to = {.json.out = out, .report = report, .halvings = halvings};
    const fd_status status = fd_guard(write_all, &to, error);
    fd_arena_free(&to.arena);
    return status;
}
