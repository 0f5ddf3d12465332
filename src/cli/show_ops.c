/* One line, or one JSON object, for each op that passes the filters. */
#include <fnmatch.h>
#include <inttypes.h>

#include "align/steps.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/show.h"
#include "trace/describe.h"

/* An optimizer's op can have thousands; the JSON has them all. */
enum { MOST_TENSORS = 6 };

typedef struct row {
    fd_arena *arena;
    const fd_process *process;
    int64_t step;
    const fd_op *op;
} row;

static bool matches_op(const char *pattern, const char *name) {
    const char *separator = strstr(name, "::");
    return fnmatch(pattern, name, 0) == 0 || (separator && fnmatch(pattern, separator + 2, 0) == 0);
}

static bool matches_module(fd_arena *arena, const char *pattern, const char *module) {
    return fnmatch(pattern, module, 0) == 0 ||
           fnmatch(fd_format(arena, "%s.*", pattern), module, 0) == 0;
}

static bool is_wanted(fd_arena *arena, const fd_request *request, const fd_site *site) {
    const bool moves_no_data =
        site->kind == FD_VIEW || site->kind == FD_ALLOCATE || site->kind == FD_MARK;
    return (request->all || !moves_no_data) &&
           (!request->op || matches_op(request->op, site->name)) &&
           (!request->module || matches_module(arena, request->module, site->module));
}

static bool is_input(const fd_access *access) {
    return access->use == FD_READS || access->use == FD_VIEW_BASE;
}

/* A list is several arguments in one slot. */
static bool starts_slot(const fd_op *op, uint32_t index) {
    return index == 0 || op->arguments[index].slot != op->arguments[index - 1].slot;
}

static void write_fingerprint(fd_printer *printer, fd_arena *arena, const fd_access *access) {
    fd_fingerprint fingerprint;
    if (!fd_access_fingerprint(access, &fingerprint)) {
        fd_write(printer, FD_YELLOW, "%s",
                 access->evidence == FD_UNREADABLE ? " unfingerprinted" : "");
        return;
    }
    fd_write(printer, FD_DIM, " #%016" PRIx64, fingerprint.digest);
    double values[FD_EXACT_BYTES];
    const size_t count = fd_listing_values(access, values);
    const bool single =
        access->layout->dtype != FD_FLOAT64 && fd_dtype_is_float(access->layout->dtype);
    for (size_t i = 0; i < count; i++) {
        fd_write(printer, FD_PLAIN, " %s%s", i ? "" : "= ",
                 fd_number_text(arena, values[i], single));
    }
    if (count == 0 && (fingerprint.flags & FD_HAS_STATISTICS)) {
        fd_write(printer, FD_PLAIN, " norm %.6g", fingerprint.norm);
        fd_write(printer, FD_YELLOW, "%s%s", fingerprint.flags & FD_HAS_NAN ? " NaN" : "",
                 fingerprint.flags & FD_HAS_INF ? " Inf" : "");
    }
}

/* Returns whether there were any. */
static bool write_tensors(fd_printer *printer, const row *item, bool inputs, const char *lead) {
    /* What a mark or an escape reads is all that it has to show. */
    const fd_kind kind = item->op->site->kind;
    const bool with_values = !inputs || kind == FD_MARK || kind == FD_ESCAPE;
    size_t count = 0;
    for (uint32_t i = 0; i < item->op->access_count; i++) {
        const fd_access *access = &item->op->accesses[i];
        if (is_input(access) == inputs && count++ < MOST_TENSORS) {
            fd_write(printer, FD_PLAIN, "%s%s", count > 1 ? ", " : lead,
                     fd_layout_text(item->arena, access->layout));
            if (with_values) {
                write_fingerprint(printer, item->arena, access);
            }
        }
    }
    if (count > MOST_TENSORS) {
        fd_write(printer, FD_DIM, " and %zu more", count - MOST_TENSORS);
    }
    return count > 0;
}

void fd_write_kind(fd_printer *printer, const fd_site *site) {
    if (site->kind == FD_MARK) {
        fd_write(printer, FD_BLUE, "[%s] ", fd_role_name(site->role));
    } else if (site->kind != FD_COMPUTE) {
        fd_write(printer, FD_BLUE, "[%s] ", fd_kind_name(site->kind));
    }
}

void fd_write_user_line(fd_printer *printer, const fd_site *site) {
    const fd_frame *frame = fd_user_frame(fd_defining_stack(site));
    if (frame) {
        fd_write(printer, FD_BLUE, "  %s:%" PRIu32, fd_short_path(frame->file), frame->line);
    }
}

static void write_call(fd_printer *printer, const row *item) {
    const fd_op *op = item->op;
    fd_write_kind(printer, op->site);
    fd_write(printer, FD_BOLD, "%s", op->site->name);
    if (op->site->kind == FD_MARK) {
        write_tensors(printer, item, true, *op->site->name ? " " : "");
        return;
    }
    fd_write(printer, FD_PLAIN, "(");
    const bool has_inputs = write_tensors(printer, item, true, "");
    for (uint32_t i = 0; i < op->argument_count; i++) {
        if (starts_slot(op, i)) {
            const uint32_t slot = op->arguments[i].slot;
            fd_write(printer, FD_PLAIN, "%s%s=%s", has_inputs || i > 0 ? ", " : "",
                     fd_slot_name(item->arena, op->site, slot),
                     fd_argument_text(item->arena, op, slot));
        }
    }
    fd_write(printer, FD_PLAIN, ")");
    write_tensors(printer, item, false, " -> ");
    fd_write(printer, FD_YELLOW, "%s", op->threw ? " raised" : "");
}

static void write_op(fd_printer *printer, const row *item) {
    const fd_site *site = item->op->site;
    fd_write_process_name(printer, FD_DIM, item->process);
    fd_write(printer, FD_DIM, " step %" PRId64 " %-9s ", item->step, fd_phase_name(site->phase));
    if (*site->module) {
        fd_write(printer, FD_PLAIN, "%s: ", site->module);
    }
    write_call(printer, item);
    if (site->stream) {
        fd_write(printer, FD_DIM, " on stream %" PRIu32, site->stream);
    }
    fd_write_user_line(printer, site);
    fd_end_line(printer);
}

static void add_tensor(fd_json *json, const row *item, const fd_access *access) {
    fd_json_object(json, NULL, FD_JSON_ONE_LINE);
    fd_json_string(json, "name", fd_slot_name(item->arena, item->op->site, access->slot));
    fd_json_string(json, "dtype", fd_dtype_name(access->layout->dtype));
    fd_json_array(json, "shape", FD_JSON_ONE_LINE);
    for (int i = 0; i < access->layout->ndim; i++) {
        fd_json_integer(json, NULL, access->layout->shape[i]);
    }
    fd_json_close(json);
    fd_fingerprint fingerprint;
    const bool known = fd_access_fingerprint(access, &fingerprint);
    /* Text, since many JSON readers round integers of 64 bits. */
    fd_json_string(json, "digest",
                   known ? fd_format(item->arena, "%016" PRIx64, fingerprint.digest) : NULL);
    if (access->is_reused) {
        fd_json_flag(json, "reused", true);
    }
    if (known && (fingerprint.flags & FD_HAS_STATISTICS)) {
        fd_json_real(json, "norm", fingerprint.norm);
        fd_json_real(json, "max_abs", fingerprint.max_abs);
        fd_json_flag(json, "has_nan", fingerprint.flags & FD_HAS_NAN);
        fd_json_flag(json, "has_inf", fingerprint.flags & FD_HAS_INF);
    }
    double values[FD_EXACT_BYTES];
    const size_t count = fd_listing_values(access, values);
    if (count > 0) {
        fd_json_array(json, "values", FD_JSON_ONE_LINE);
        for (size_t i = 0; i < count; i++) {
            fd_json_real(json, NULL, values[i]);
        }
        fd_json_close(json);
    }
    fd_json_close(json);
}

static void add_tensors(fd_json *json, const row *item, bool inputs) {
    fd_json_array(json, inputs ? "inputs" : "outputs", FD_JSON_ONE_LINE);
    for (uint32_t i = 0; i < item->op->access_count; i++) {
        if (is_input(&item->op->accesses[i]) == inputs) {
            add_tensor(json, item, &item->op->accesses[i]);
        }
    }
    fd_json_close(json);
}

static void add_arguments(fd_json *json, const row *item) {
    fd_json_object(json, "arguments", FD_JSON_ONE_LINE);
    for (uint32_t i = 0; i < item->op->argument_count; i++) {
        if (starts_slot(item->op, i)) {
            const uint32_t slot = item->op->arguments[i].slot;
            fd_json_string(json, fd_slot_name(item->arena, item->op->site, slot),
                           fd_argument_text(item->arena, item->op, slot));
        }
    }
    fd_json_close(json);
}

void fd_add_user_line(fd_json *json, const fd_site *site) {
    const fd_frame *frame = fd_user_frame(fd_defining_stack(site));
    if (!frame) {
        fd_json_null(json, "user_line");
        return;
    }
    fd_json_object(json, "user_line", FD_JSON_ONE_LINE);
    fd_json_string(json, "file", frame->file);
    fd_json_count(json, "line", frame->line);
    fd_json_string(json, "function", frame->function);
    fd_json_close(json);
}

void fd_add_site(fd_json *json, const fd_site *site) {
    fd_json_string(json, "kind", fd_kind_name(site->kind));
    fd_json_string(json, "role", site->kind == FD_MARK ? fd_role_name(site->role) : NULL);
    fd_json_string(json, "phase", fd_phase_name(site->phase));
    fd_json_string(json, "module", site->module);
    fd_json_string(json, "op", site->name);
}

static void add_op(fd_json *json, const row *item) {
    const fd_site *site = item->op->site;
    fd_json_object(json, NULL, FD_JSON_ONE_LINE);
    fd_json_integer(json, "rank", item->process->rank);
    fd_json_integer(json, "attempt", item->process->attempt);
    fd_json_integer(json, "step", item->step);
    fd_json_count(json, "serial", item->op->serial);
    fd_add_site(json, site);
    fd_json_count(json, "stream", site->stream);
    fd_json_flag(json, "raised", item->op->threw);
    add_arguments(json, item);
    add_tensors(json, item, true);
    add_tensors(json, item, false);
    fd_add_user_line(json, site);
    fd_json_close(json);
}

static bool is_in_range(const fd_step_range *steps, int64_t step) {
    return step >= steps->first && step < steps->end;
}

static fd_status list_step(const fd_listing *listing, const fd_process *process,
                           const fd_step_entry *entry, uint64_t *listed, fd_error *error) {
    fd_cli *cli = listing->cli;
    FD_TRY(fd_listing_load(cli, process, entry, error));
    const size_t end = fd_end_of_update(process, entry, &cli->step);
    for (size_t i = 0; i < cli->step.op_count; i++) {
        const row item = {&cli->step.arena, process,
                          entry->number + fd_follows_update(&cli->step, i, end), &cli->step.ops[i]};
        if (!is_in_range(&listing->request->steps, item.step) ||
            !is_wanted(item.arena, listing->request, item.op->site)) {
            continue;
        }
        if (listing->json) {
            add_op(listing->json, &item);
        } else {
            write_op(&cli->out, &item);
        }
        ++*listed;
    }
    return FD_OK;
}

fd_status fd_list_ops(const fd_listing *listing, fd_error *error) {
    const fd_step_range *steps = &listing->request->steps;
    uint64_t listed = 0;
    bool lacks_ops = false;
    if (listing->json) {
        fd_json_array(listing->json, "ops", FD_JSON_LINES);
    }
    for (size_t p = 0; p < listing->selected.count; p++) {
        const fd_process *process = listing->selected.items[p].process;
        const size_t count = process->steps.count;
        for (size_t i = 0; i < count && !ferror(stdout); i++) {
            const fd_step_entry *entry = &process->steps.items[i];
            if (is_in_range(steps, entry->number) ||
                (is_in_range(steps, entry->number + 1) && fd_entry_ended_late(process, entry))) {
                FD_TRY(list_step(listing, process, entry, &listed, error));
                lacks_ops |= entry->is_dropped;
            }
            fd_draw_progress(listing->cli, (p * count) + i, listing->selected.count * count);
        }
    }
    if (lacks_ops) {
        fd_print_message(
            listing->cli, FD_NOTICE,
            "--last kept only a summary of some of these steps; record them with --steps");
    } else if (listed == 0) {
        fd_print_message(listing->cli, FD_NOTICE,
                         "no op matches; without filters, show lists the run's steps");
    }
    return FD_OK;
}
