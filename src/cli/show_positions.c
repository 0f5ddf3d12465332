/* Where the processes that did not finish were last, and whom they wait for. */
#include <inttypes.h>

#include "base/text.h"
#include "cli/show.h"
#include "trace/describe.h"
#include "trace/format.h"

enum { MOST_IN_FLIGHT = 3, MOST_RANGES = 8, MOST_ODD_RANKS = 4 };

static bool is_waiting(const fd_position_op *position_op) {
    return position_op && position_op->is_running && position_op->site.kind == FD_WAIT;
}

static void write_collective(fd_printer *printer, const fd_position_op *position_op) {
    const fd_collective *collective = &position_op->collective;
    fd_write(printer, FD_BOLD, "%s", position_op->site.name);
    fd_write(printer, FD_PLAIN, ", %s %" PRIu64,
             fd_is_message(collective->pattern) ? "message" : "collective", collective->sequence);
    if (fd_is_message(collective->pattern) && collective->peer >= 0) {
        fd_write(printer, FD_PLAIN, " %s member %" PRId32,
                 collective->pattern == FD_SEND ? "to" : "from", collective->peer);
    }
    if (*collective->group) {
        fd_write(printer, FD_PLAIN, " of group %s", collective->group);
    }
}

static void write_place(fd_printer *printer, const fd_position_op *position_op) {
    const fd_site *site = &position_op->site;
    fd_write(printer, FD_PLAIN, "; step %" PRId64 ", %s%s%s", position_op->step,
             fd_phase_name(site->phase), *site->module ? ", module " : "", site->module);
    fd_write_user_line(printer, site);
    fd_end_line(printer);
}

static void write_last_op(fd_printer *printer, const fd_position_op *op) {
    fd_write(printer, is_waiting(op) ? FD_YELLOW : FD_PLAIN,
             is_waiting(op) ? "waiting in " : "last op: ");
    if (!is_waiting(op)) {
        fd_write_kind(printer, &op->site);
    }
    if (op->collective.group_size) {
        write_collective(printer, op);
    } else {
        fd_write(printer, FD_BOLD, "%s", op->site.name);
    }
    if (!is_waiting(op)) {
        fd_write(printer, op->is_running ? FD_YELLOW : FD_PLAIN,
                 op->is_running ? ", begun and not ended" : ", ended");
    }
    write_place(printer, op);
}

static bool is_awaited(const fd_position_op *launch, const fd_position_op *op) {
    return is_waiting(op) && fd_equal(op->collective.group, launch->collective.group) &&
           op->collective.pattern == launch->collective.pattern &&
           op->collective.peer == launch->collective.peer &&
           op->collective.sequence == launch->collective.sequence;
}

void fd_write_position(fd_printer *printer, const fd_last_position *position, size_t column) {
    if (position->stopped_because) {
        fd_pad(printer, column);
        fd_write(printer, FD_YELLOW, "recording stopped at step %" PRId64 ": %s",
                 position->stopped_step, position->stopped_because);
        fd_end_line(printer);
    }
    if (position->op) {
        fd_pad(printer, column);
        write_last_op(printer, position->op);
    }
    size_t count = 0;
    for (size_t i = 0; i < position->in_flight.count; i++) {
        const fd_position_op *launch = &position->in_flight.items[i];
        if (!is_awaited(launch, position->op) && count++ < MOST_IN_FLIGHT) {
            fd_pad(printer, column);
            fd_write(printer, FD_PLAIN, "in flight: ");
            write_collective(printer, launch);
            write_place(printer, launch);
        }
    }
    if (count > MOST_IN_FLIGHT) {
        fd_pad(printer, column);
        fd_write(printer, FD_DIM, "and %zu more, which --json lists", count - MOST_IN_FLIGHT);
        fd_end_line(printer);
    }
}

/* "rank 3", or "ranks 0-2, 4". */
static void write_ranks(fd_printer *printer, fd_style style, const fd_rank_list *ranks) {
    fd_write(printer, style, ranks->count > 1 ? "ranks" : "rank");
    size_t first = 0;
    for (int ranges = 0; first < ranks->count && ranges < MOST_RANGES; ranges++) {
        size_t last = first;
        while (last + 1 < ranks->count &&
               (uint64_t)ranks->items[last + 1] == (uint64_t)ranks->items[last] + 1) {
            last++;
        }
        fd_write(printer, style, "%s %" PRId64, first ? "," : "", ranks->items[first]);
        if (last > first) {
            fd_write(printer, style, "-%" PRId64, ranks->items[last]);
        }
        first = last + 1;
    }
    if (first < ranks->count) {
        fd_write(printer, style, " and %zu more", ranks->count - first);
    }
}

static void write_side(fd_printer *printer, fd_style style, const char *label,
                       const fd_rank_list *ranks) {
    if (ranks->count) {
        fd_write(printer, FD_PLAIN, "  %s ", label);
        write_ranks(printer, style, ranks);
        fd_end_line(printer);
    }
}

static void write_absent_rank(fd_printer *printer, const fd_rank_statuses *statuses,
                              int64_t attempt, int64_t rank) {
    for (const fd_rank_status *one = statuses->items; one < statuses->items + statuses->count;
         one++) {
        if (one->process->attempt == attempt && one->process->rank == rank) {
            fd_write(printer, FD_PLAIN, "    rank %" PRId64 ", ", rank);
            if (one->position) {
                write_last_op(printer, one->position->op);
            } else {
                fd_write(printer, FD_PLAIN, "finished");
                fd_end_line(printer);
            }
        }
    }
}

void fd_write_hangs(const fd_listing *listing) {
    fd_printer *printer = &listing->cli->out;
    fd_arena *arena = &listing->cli->arena;
    const fd_hangs hangs = fd_find_hangs(arena, &listing->statuses);
    for (size_t i = 0; i < hangs.count; i++) {
        const fd_hang *hang = &hangs.items[i];
        fd_end_line(printer);
        write_collective(printer, hang->launch);
        if (hang->attempt) {
            fd_write(printer, FD_PLAIN, " in attempt %" PRId64, hang->attempt);
        }
        write_place(printer, hang->launch);
        write_side(printer, FD_PLAIN, "launched by", &hang->launched);
        write_side(printer, FD_RED, "not launched by", &hang->absent);
        for (size_t r = 0; r < hang->absent.count && r < MOST_ODD_RANKS; r++) {
            write_absent_rank(printer, &listing->statuses, hang->attempt, hang->absent.items[r]);
        }
        write_side(printer, FD_RED, "another op in its place on", &hang->otherwise);
        if (hang->other_launch) {
            fd_write(printer, FD_PLAIN, "    rank %" PRId64 ", ", hang->otherwise.items[0]);
            fd_write(printer, FD_BOLD, "%s", hang->other_launch->site.name);
            write_place(printer, hang->other_launch);
        }
        write_side(printer, FD_YELLOW, "not known of", &hang->unknown);
    }
}

static void add_position_op(fd_json *json, const char *key, const fd_position_op *position_op) {
    if (!position_op) {
        fd_json_null(json, key);
        return;
    }
    const fd_collective *collective = &position_op->collective;
    fd_json_object(json, key, FD_JSON_ONE_LINE);
    fd_json_integer(json, "step", position_op->step);
    fd_add_site(json, &position_op->site);
    fd_json_flag(json, "running", position_op->is_running);
    if (collective->group_size) {
        fd_json_string(json, "group", collective->group);
        fd_json_count(json, "sequence", collective->sequence);
        fd_json_integer(json, "peer", collective->peer);
    }
    fd_add_user_line(json, &position_op->site);
    fd_json_close(json);
}

void fd_add_position(fd_json *json, const fd_last_position *position) {
    const fd_last_position known = position ? *position : (fd_last_position){0};
    fd_json_string(json, "stopped_because", known.stopped_because);
    add_position_op(json, "last_op", known.op);
    add_position_op(json, "waiting_in", is_waiting(known.op) ? known.op : NULL);
    fd_json_array(json, "in_flight", FD_JSON_LINES);
    for (size_t i = 0; i < known.in_flight.count; i++) {
        add_position_op(json, NULL, &known.in_flight.items[i]);
    }
    fd_json_close(json);
}

static void add_ranks(fd_json *json, const char *key, const fd_rank_list *ranks) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < ranks->count; i++) {
        fd_json_integer(json, NULL, ranks->items[i]);
    }
    fd_json_close(json);
}

void fd_add_hangs(const fd_listing *listing) {
    fd_json *json = listing->json;
    const fd_hangs hangs = fd_find_hangs(&listing->cli->arena, &listing->statuses);
    fd_json_array(json, "standoffs", FD_JSON_LINES);
    for (size_t i = 0; i < hangs.count; i++) {
        const fd_hang *hang = &hangs.items[i];
        fd_json_object(json, NULL, FD_JSON_LINES);
        fd_json_integer(json, "attempt", hang->attempt);
        add_position_op(json, "collective", hang->launch);
        add_ranks(json, "launched", &hang->launched);
        add_ranks(json, "not_launched", &hang->absent);
        add_ranks(json, "launched_another", &hang->otherwise);
        add_ranks(json, "unknown", &hang->unknown);
        fd_json_close(json);
    }
    fd_json_close(json);
}
