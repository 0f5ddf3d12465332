/* A run's facts. Ranks agree on most, so the text gives later ones only where they differ. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "cli/show.h"
#include "trace/format.h"
#include "trace/reader.h"

enum { VALUE_COLUMN = 34 };

static void write_fact(fd_printer *printer, const fd_fact *fact) {
    fd_write(printer, FD_PLAIN, "  %s", fact->key);
    fd_pad(printer, VALUE_COLUMN);
    fd_write(printer, fact->value ? FD_PLAIN : FD_DIM, "%s", fact->value ? fact->value : "(none)");
    if (fact->step > 0) {
        fd_write(printer, FD_DIM, " (from step %" PRId64 ")", fact->step);
    }
    fd_end_line(printer);
}

static int by_key_then_step(const void *first, const void *second) {
    const fd_fact *a = first;
    const fd_fact *b = second;
    const int order = strcmp(a->key, b->key);
    return order ? order : (a->step > b->step) - (a->step < b->step);
}

/* The hashes of source files would drown the rest, so only the JSON has them. */
static bool is_source(const fd_fact *fact) { return fd_starts_with(fact->key, FD_SOURCE_KEY); }

/* `known` holds the facts that have been shown already. */
static void write_facts(fd_cli *cli, const fd_facts *facts, const fd_facts *known) {
    fd_printer *printer = &cli->out;
    fd_facts news = {0};
    for (size_t i = 0; i < facts->count; i++) {
        const fd_fact *fact = &facts->items[i];
        const char *shown = fd_fact_at(known, fact->key, fact->step);
        if (!is_source(fact) && (!shown || !fd_equal(shown, fact->value))) {
            FD_PUSH(&cli->arena, news, *fact);
        }
    }
    for (size_t i = 0; i < known->count; i++) {
        const fd_fact *fact = &known->items[i];
        if (!is_source(fact) && !fd_fact_at(facts, fact->key, INT64_MAX)) {
            FD_PUSH(&cli->arena, news, (fd_fact){.key = fact->key});
        }
    }
    if (news.count > 0) {
        qsort(news.items, news.count, sizeof *news.items, by_key_then_step);
    }
    for (size_t i = 0; i < news.count; i++) {
        write_fact(printer, &news.items[i]);
    }
}

static void write_text(const fd_listing *listing) {
    fd_printer *printer = &listing->cli->out;
    const fd_facts none = {0};
    fd_write(printer, FD_BOLD, "launch");
    fd_end_line(printer);
    write_facts(listing->cli, &listing->cli->run.facts, &none);
    for (size_t i = 0; i < listing->selected.count; i++) {
        const fd_process *first = listing->selected.items[0].process;
        fd_write_process_name(printer, FD_BOLD, listing->selected.items[i].process);
        if (i > 0) {
            fd_write(printer, FD_PLAIN, ", where it differs from ");
            fd_write_process_name(printer, FD_PLAIN, first);
        }
        fd_end_line(printer);
        write_facts(listing->cli, &listing->selected.items[i].process->facts,
                    i > 0 ? &first->facts : &none);
    }
}

static void add_facts(fd_json *json, const char *key, const fd_facts *facts) {
    fd_json_array(json, key, FD_JSON_LINES);
    for (size_t i = 0; i < facts->count; i++) {
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_string(json, "key", facts->items[i].key);
        fd_json_string(json, "value", facts->items[i].value);
        fd_json_integer(json, "step", facts->items[i].step);
        fd_json_close(json);
    }
    fd_json_close(json);
}

void fd_list_environment(const fd_listing *listing) {
    fd_json *json = listing->json;
    if (!json) {
        write_text(listing);
        return;
    }
    add_facts(json, "launch", &listing->cli->run.facts);
    fd_json_array(json, "processes", FD_JSON_LINES);
    for (size_t i = 0; i < listing->selected.count; i++) {
        const fd_process *process = listing->selected.items[i].process;
        fd_json_object(json, NULL, FD_JSON_LINES);
        fd_json_integer(json, "rank", process->rank);
        fd_json_integer(json, "attempt", process->attempt);
        add_facts(json, "facts", &process->facts);
        fd_json_close(json);
    }
    fd_json_close(json);
}
