#include "report/sections.h"

#include <math.h>
#include <stdlib.h>

#include "base/json_writer.h"
#include "base/map.h"
#include "firstdiff/firstdiff.h"
#include "model/excerpts.h"
#include "report/printer.h"
#include "report/view/view.h"
#include "trace/describe.h"

enum { MOST_OP_TABLES = 12, MOST_LISTINGS = 300, MOST_PARAMETERS = 2048, MOST_POINTS = 16384 };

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

static void write_number(fd_json *json, bool is_known, double number) {
    if (!is_known) {
        fd_json_null(json, NULL);
    } else if (isfinite(number)) {
        fd_json_real(json, NULL, number);
    } else {
        fd_json_string(json, NULL, isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
    }
}

static void write_metrics(fd_json *json, const char *key, const fd_step_metrics_list *list) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < list->count; i++) {
        const fd_step_metrics *metrics = &list->items[i];
        fd_json_array(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, NULL, metrics->step);
        fd_json_integer(json, NULL, metrics->rank);
        fd_json_count(json, NULL, metrics->races);
        write_number(json, metrics->has_loss[0], metrics->losses[0]);
        write_number(json, metrics->has_loss[1], metrics->losses[1]);
        write_number(json, !isnan(metrics->gradient_norm), metrics->gradient_norm);
        for (int part = 0; part < FD_STATE_PART_COUNT; part++) {
            write_error(json, metrics->errors[part]);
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

static void write_op_summary(writer *to, const fd_op_summary *op_summary) {
    write_word(to, op_summary->op);
    write_word(to, op_summary->module);
    write_word(to, op_summary->place);
    write_word(to, op_summary->result);
    write_word(to, fd_phase_name(op_summary->phase));
}

/* Side 1 follows side 0 only if it looks different. */
static void write_row(writer *to, const fd_row *row) {
    const fd_op_summary *a = &row->sides[0];
    const fd_op_summary *b = &row->sides[1];
    fd_json_array(&to->json, NULL, FD_JSON_ONE_LINE);
    fd_json_count(&to->json, NULL, row->position);
    write_word(to, fd_agreement_name(row->agreement));
    write_error(&to->json, row->relative_error);
    fd_json_count(&to->json, NULL, row->origin);
    write_word(to, row->remark);
    write_op_summary(to, a->op ? a : b);
    if (a->op && b->op &&
        (a->op != b->op || a->module != b->module || a->place != b->place ||
         a->result != b->result)) {
        write_op_summary(to, b);
    }
    fd_json_close(&to->json);
}

static void write_op_tables(writer *to, const fd_op_tables *op_tables) {
    fd_json *json = &to->json;
    fd_json_array(json, "opTables", FD_JSON_LINES);
    for (size_t i = 0; i < fd_share_of(op_tables->count, MOST_OP_TABLES, to->halvings); i++) {
        const fd_op_table *op_table = &op_tables->items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, "step", op_table->step);
        write_ranks(json, "ranks", op_table->ranks, 2);
        fd_json_count(json, "length", op_table->length);
        fd_json_array(json, "rows", FD_JSON_ONE_LINE);
        for (size_t k = 0; k < op_table->rows.count; k++) {
            write_row(to, &op_table->rows.items[k]);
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

static void write_listings(writer *to, const fd_view *view) {
    fd_json *json = &to->json;
    fd_json_array(json, "listings", FD_JSON_LINES);
    for (size_t i = 0; i < fd_share_of(view->listings.count, MOST_LISTINGS, to->halvings); i++) {
        const fd_source_listing *listing = &view->listings.items[i];
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "run", listing->side ? "b" : "a");
        fd_json_string(json, "file", listing->file);
        fd_json_count(json, "line", listing->line);
        fd_json_count(json, "first", listing->first_line);
        fd_json_strings(json, "lines", &listing->lines, FD_JSON_ONE_LINE);
        fd_json_close(json);
    }
    if (!to->report->view && to->report->excerpts) {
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

/* The last are kept, since a fault ends them. */
static void write_points(writer *to) {
    const fd_report *report = to->report;
    const size_t shown = fd_share_of(report->points.count, MOST_POINTS, to->halvings);
    fd_json_array(&to->json, "boundaries", FD_JSON_ONE_LINE);
    for (size_t i = report->points.count - shown; i < report->points.count; i++) {
        const fd_boundary_point *point = &report->points.items[i];
        fd_json_array(&to->json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(&to->json, NULL, point->step);
        fd_json_string(&to->json, NULL, point->title);
        write_error(&to->json, isnan(point->error) ? INFINITY : point->error);
        write_error(&to->json, isfinite(point->limit) ? point->limit : 0);
        write_error(&to->json, fmin(point->score, 1e6));
        fd_json_close(&to->json);
    }
    fd_json_close(&to->json);
}

static void write_totals(fd_json *json, const fd_report *report, const fd_view *view) {
    fd_json_object(json, "totals", FD_JSON_ONE_LINE);
    fd_json_count(json, "findings", report->findings.count);
    fd_json_count(json, "contrasts", report->env_diffs.count);
    fd_json_count(json, "warnings", report->lacking.count + report->warnings.count);
    fd_json_count(json, "parameters", report->replicated.count);
    fd_json_count(json, "steps", view->step_count);
    fd_json_count(json, "ranks", view->rank_count);
    fd_json_close(json);
}

static fd_status write_all(void *context, fd_error *error) {
    static const fd_view empty;
    writer *to = context;
    fd_json *json = &to->json;
    const fd_view *view = to->report->view ? to->report->view : &empty;
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_string(json, "version", FD_VERSION);
    fd_json_flag(json, "restarted", view->has_earlier_attempts);
    write_totals(json, to->report, view);
    write_ranks(json, "curveRanks", view->curve_ranks, 2);
    write_metrics(json, "curve", &view->curve);
    write_metrics(json, "map", &view->map);
    write_op_tables(to, &view->op_tables);
    write_listings(to, view);
    write_parameters(to);
    write_points(to);
    fd_json_finish(json);
    return fd_finish_output(json->out, error);
}

fd_status fd_write_view(const fd_report *report, int halvings, FILE *out, fd_error *error) {
    writer to = {.json.out = out, .report = report, .halvings = halvings};
    const fd_status status = fd_catch_oom(write_all, &to, error);
    fd_arena_free(&to.arena);
    return status;
}
