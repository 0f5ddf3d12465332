/* A run at a glance: how it was launched, its processes, and their steps. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/recording.h"
#include "cli/show.h"
#include "trace/reader.h"

enum { VALUE_COLUMN = 13, FIRST_STEPS = 12, LAST_STEPS = 6, MOST_LOSSES = 4 };

typedef FD_VECTOR(double) numbers;

static const struct {
    const char *name;
    const char *text;
} fates[] = {
    [FD_KILLED] = {"killed", "the trace stops short: killed, out of disk, or still running"},
    [FD_FINISHED] = {"finished", "finished"},
    [FD_RAISED] = {"raised", "ended by an uncaught error"},
    [FD_CORRUPT] = {"damaged", "the rest of its trace is damaged"},
};

static const char *last_fact(const fd_facts *facts, const char *key) {
    return fd_fact_at(facts, key, INT64_MAX);
}

/* The losses that are single numbers. They live as long as `cli->step`. */
static fd_status load_losses(fd_cli *cli, const fd_process *process, const fd_step_entry *entry,
                             numbers *losses, fd_error *error) {
    if (entry->summary.ending != FD_CUT && !(entry->summary.roles & (1U << FD_LOSS))) {
        return FD_OK;
    }
    FD_TRY(fd_listing_load(cli, process, entry, error));
    for (size_t i = 0; i < cli->step.op_count; i++) {
        const fd_op *op = &cli->step.ops[i];
        double values[FD_EXACT_BYTES];
        if (op->site->role == FD_LOSS && op->access_count > 0 &&
            fd_listing_values(op->accesses, values) == 1) {
            FD_PUSH(&cli->step.arena, *losses, values[0]);
        }
    }
    return FD_OK;
}

static void write_row(fd_printer *printer, const char *label, const char *value) {
    if (value) {
        fd_write(printer, FD_BOLD, "%s", label);
        fd_pad(printer, VALUE_COLUMN);
        fd_write(printer, FD_PLAIN, "%s", value);
        fd_end_line(printer);
    }
}

static void write_header(const fd_listing *listing) {
    fd_printer *printer = &listing->cli->out;
    const fd_facts *launch = &listing->cli->run.facts;
    const fd_facts *first =
        listing->selected.count ? &listing->selected.items[0].process->facts : launch;
    const char *command = last_fact(launch, "launch.command");
    write_row(printer, "run", listing->request->words[0]);
    write_row(printer, "command",
              command && *command ? command : last_fact(first, "process.command"));
    write_row(printer, "directory", last_fact(launch, "launch.directory"));
    write_row(printer, "exit status", last_fact(launch, "launch.status"));
    write_row(printer, "ranks in full", last_fact(first, "record.ranks"));
    write_row(printer, "level",
              last_fact(first, "record.level") && !last_fact(first, "record.ranks")
                  ? "light: module boundaries, gradients, parameters and collectives"
                  : NULL);
    write_row(printer, "python", last_fact(first, "python.version"));
    write_row(printer, "torch", last_fact(first, "torch.version"));
    write_row(printer, "cpu", last_fact(first, "cpu.model"));
    write_row(printer, "threads", last_fact(first, "setting.threads"));
    fd_end_line(printer);
}

/* Those before it have only their summaries. NULL if none is dropped, or all are. */
static const fd_step_entry *first_kept_step(const fd_process *process) {
    size_t at = process->steps.count;
    while (at && !process->steps.items[at - 1].is_dropped) {
        at--;
    }
    return at && at < process->steps.count ? &process->steps.items[at] : NULL;
}

static void write_process(fd_printer *printer, const fd_rank_status *rank_status) {
    const fd_process *process = rank_status->process;
    const fd_last_position *position = rank_status->position;
    const fd_step_entry *first_kept = first_kept_step(process);
    const fd_totals totals = fd_process_totals(process);
    const char *host = last_fact(&process->facts, "process.host");
    const char *pid = last_fact(&process->facts, "process.pid");
    fd_write_process_name(printer, FD_BOLD, process);
    fd_pad(printer, VALUE_COLUMN);
    fd_write_totals(printer, &totals);
    if (first_kept) {
        fd_write(printer, FD_PLAIN, "; in full from step %" PRId64, first_kept->number);
    }
    if (host && pid) {
        fd_write(printer, FD_PLAIN, "; pid %s on %s", pid, host);
    }
    fd_write(printer, FD_PLAIN, "; ");
    fd_write(printer, process->fate == FD_FINISHED ? FD_PLAIN : FD_YELLOW, "%s",
             position && position->stopped_because ? "the trace is incomplete"
                                                   : fates[process->fate].text);
    fd_end_line(printer);
    if (position) {
        fd_write_position(printer, position, VALUE_COLUMN);
    }
}

static fd_status write_step(const fd_listing *listing, const fd_process *process,
                            const fd_step_entry *entry, fd_error *error) {
    fd_cli *cli = listing->cli;
    fd_printer *printer = &cli->out;
    numbers losses = {0};
    FD_TRY(load_losses(cli, process, entry, &losses, error));
    fd_write(printer, FD_PLAIN, "%6" PRId64 " %9" PRIu64 "  ", entry->number, fd_step_total(entry));
    for (size_t i = 0; i < losses.count && i < MOST_LOSSES; i++) {
        fd_write(printer, FD_PLAIN, "%.7g ", losses.items[i]);
    }
    if (losses.count > MOST_LOSSES) {
        fd_write(printer, FD_DIM, "and %zu more ", losses.count - MOST_LOSSES);
    }
    if (entry->is_dropped) {
        fd_write(printer, FD_DIM, "(summary only) ");
    }
    if (entry->summary.ending != FD_STEPPED) {
        fd_write(printer, FD_DIM, "(%s) ",
                 entry->summary.ending == FD_CUT ? "cut short" : "no optimizer step ends it");
    }
    if (entry->summary.not_finite > 0) {
        fd_write_count(printer, FD_YELLOW, entry->summary.not_finite, "tensor");
        fd_write(printer, FD_YELLOW, " with NaN or Inf");
    }
    fd_write_flags(listing, entry->number);
    fd_end_line(printer);
    return FD_OK;
}

/* The first steps and the last, and those that are flagged with one on either side. */
static bool is_listed(const fd_listing *listing, const fd_process *process, size_t index) {
    const int64_t step = process->steps.items[index].number;
    return index < FIRST_STEPS || index + LAST_STEPS >= process->steps.count ||
           fd_is_flagged(listing, step - 1) || fd_is_flagged(listing, step) ||
           fd_is_flagged(listing, step + 1);
}

static fd_status write_steps(const fd_listing *listing, const fd_process *process,
                             fd_error *error) {
    fd_printer *printer = &listing->cli->out;
    fd_end_line(printer);
    fd_write(printer, FD_BOLD, "  step       ops  loss");
    if (listing->selected.count > 1) {
        fd_write(printer, FD_PLAIN, ", on ");
        fd_write_process_name(printer, FD_PLAIN, process);
    }
    fd_end_line(printer);
    const size_t count = process->steps.count;
    for (size_t i = 0; i < count; i++) {
        size_t next = i;
        while (!is_listed(listing, process, next)) {
            next++;
        }
        if (next > i + 1) {
            fd_write(printer, FD_DIM, "   ... %zu more, which --json lists", next - i);
            fd_end_line(printer);
            i = next;
        }
        FD_TRY(write_step(listing, process, &process->steps.items[i], error));
    }
    return FD_OK;
}

static fd_status write_text(const fd_listing *listing, fd_error *error) {
    fd_printer *printer = &listing->cli->out;
    write_header(listing);
    for (size_t i = 0; i < listing->selected.count; i++) {
        write_process(printer, &listing->selected.items[i]);
    }
    if (listing->cli->run.helper_processes > 0) {
        fd_write_count(printer, FD_DIM, listing->cli->run.helper_processes, "other process");
        fd_write(printer, FD_DIM, " ran ops and did not train");
        fd_end_line(printer);
    }
    if (listing->selected.count == 0) {
        fd_write(printer, FD_YELLOW,
                 "Nothing was recorded. `firstdiff doctor` checks an environment.");
        fd_end_line(printer);
        return FD_OK;
    }
    for (size_t i = 0; i < listing->selected.count; i++) {
        if (listing->selected.items[i].process->steps.count) {
            FD_TRY(write_steps(listing, listing->selected.items[i].process, error));
            break;
        }
    }
    fd_write_spikes(listing);
    fd_write_hangs(listing);
    return FD_OK;
}

static fd_status add_step(const fd_listing *listing, const fd_process *process,
                          const fd_step_entry *entry, fd_error *error) {
    fd_json *json = listing->json;
    numbers losses = {0};
    FD_TRY(load_losses(listing->cli, process, entry, &losses, error));
    fd_json_object(json, NULL, FD_JSON_ONE_LINE);
    fd_json_integer(json, "step", entry->number);
    fd_json_count(json, "ops", fd_step_total(entry));
    fd_json_flag(json, "stepped", entry->summary.ending == FD_STEPPED);
    fd_json_flag(json, "summary_only", entry->is_dropped);
    fd_json_count(json, "not_finite", entry->summary.not_finite);
    fd_json_array(json, "losses", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < losses.count; i++) {
        fd_json_real(json, NULL, losses.items[i]);
    }
    fd_json_close(json);
    fd_json_close(json);
    return FD_OK;
}

static fd_status add_process(const fd_listing *listing, const fd_rank_status *rank_status,
                             fd_error *error) {
    const fd_process *process = rank_status->process;
    fd_json *json = listing->json;
    const fd_totals totals = fd_process_totals(process);
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_integer(json, "rank", process->rank);
    fd_json_integer(json, "world_size", process->world_size);
    fd_json_integer(json, "attempt", process->attempt);
    fd_json_string(json, "host", last_fact(&process->facts, "process.host"));
    fd_json_integer(json, "pid", fd_number_fact(&process->facts, "process.pid", 0));
    fd_json_string(json, "file",
                   *process->path ? process->path + strlen(process->run->folder) + 1 : NULL);
    fd_json_string(json, "python", last_fact(&process->facts, "python.version"));
    fd_json_string(json, "torch", last_fact(&process->facts, "torch.version"));
    fd_json_string(json, "ending", fates[process->fate].name);
    fd_json_string(json, "level", last_fact(&process->facts, "record.level") ? "light" : "full");
    fd_add_position(json, rank_status->position);
    fd_json_count(json, "ops", totals.ops);
    fd_json_count(json, "unfingerprinted", totals.unfingerprinted);
    fd_json_count(json, "bytes", totals.bytes);
    fd_json_array(json, "steps", FD_JSON_LINES);
    for (size_t i = 0; i < process->steps.count && !ferror(stdout); i++) {
        FD_TRY(add_step(listing, process, &process->steps.items[i], error));
        fd_draw_progress(listing->cli, i, process->steps.count);
    }
    fd_json_close(json);
    fd_json_close(json);
    return FD_OK;
}

fd_status fd_list_overview(const fd_listing *listing, fd_error *error) {
    fd_json *json = listing->json;
    if (!json) {
        return write_text(listing, error);
    }
    const fd_facts *launch = &listing->cli->run.facts;
    const char *status = last_fact(launch, "launch.status");
    fd_json_string(json, "command", last_fact(launch, "launch.command"));
    fd_json_real(json, "exit_status", status ? strtod(status, NULL) : NAN);
    fd_json_array(json, "processes", FD_JSON_LINES);
    for (size_t i = 0; i < listing->selected.count; i++) {
        FD_TRY(add_process(listing, &listing->selected.items[i], error));
    }
    fd_json_close(json);
    fd_add_spikes(listing);
    fd_add_hangs(listing);
    return FD_OK;
}
