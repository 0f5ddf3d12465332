/* Races with collectives.
 *
 * A collective is in flight from its launch until its wait. Each op in between that shares bytes
 * with one of its buffers races with it, unless both only read. Races are marked on the nodes, so
 * that the walk can ask about any op. stream_races.c finds the other kind, and this file offers
 * both together. */
#include "analysis/races/races.h"
#include "align/align.h"
#include "analysis/races/stream_races.h"
#include "base/assert.h"
#include "base/hash.h"
#include "graph/dataflow.h"
#include "model/location.h"

static bool is_in_flight(const fd_node *launch, const fd_node *node) {
    return node && node->graph->number - launch->graph->number <= FD_LONGEST_FLIGHT_STEPS &&
           !(fd_kind_of(node) == FD_WAIT && node->op->link == launch->op->serial);
}

/* NULL if nothing waits. `*is_cut` says that the trace ends too early to tell. */
static fd_node *find_wait(const fd_node *launch, bool *is_cut) {
    fd_node *node = fd_next_node(launch);
    while (is_in_flight(launch, node)) {
        node = fd_next_node(node);
    }
    *is_cut = !node && fd_trace_of(launch)->process->fate != FD_FINISHED;
    return node && node->op->link == launch->op->serial ? node : NULL;
}

static bool share_bytes(fd_arena *scratch, const fd_access *a, const fd_access *b) {
    if (!fd_span_overlaps(fd_access_hull(a), fd_access_hull(b))) {
        return false;
    }
    fd_spans x = {0};
    fd_spans y = {0};
    fd_access_spans(scratch, a, &x);
    fd_access_spans(scratch, b, &y);
    return fd_spans_overlap(&x, &y);
}

/* The access of `node` that conflicts with the launch, or NULL. */
static const fd_access *conflicting_access(fd_arena *scratch, const fd_node *launch,
                                           const fd_node *node) {
    const fd_kind kind = fd_kind_of(node);
    if (kind != FD_COMPUTE && kind != FD_ESCAPE && kind != FD_LAUNCH) {
        return NULL;
    }
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *access = &node->op->accesses[i];
        /* On a GPU, collectives queue behind one another on a stream. */
        if (!access->storage || access->use == FD_VIEW_BASE ||
            (kind == FD_LAUNCH && access->layout->device != FD_CPU)) {
            continue;
        }
        for (uint32_t k = 0; k < launch->op->access_count; k++) {
            const fd_access *buffer = &launch->op->accesses[k];
            if (buffer->storage == access->storage &&
                (buffer->use != FD_READS || fd_changes_memory(node->op, access)) &&
                share_bytes(scratch, buffer, access)) {
                return access;
            }
        }
    }
    return NULL;
}

/* Marks the ops that race with a launch, and returns how many there are. */
static uint64_t mark_racers(fd_arena *scratch, fd_node *launch, fd_race *first) {
    if (!launch->op->extras->collective || !launch->op->extras->collective->visible_wait ||
        launch->op->threw) {
        return 0;
    }
    bool is_cut = false;
    const fd_node *wait = find_wait(launch, &is_cut);
    if (is_cut || (wait && wait->op->inferred)) {
        return 0;
    }
    uint64_t count = 0;
    for (fd_node *node = fd_next_node(launch); is_in_flight(launch, node);
         node = fd_next_node(node)) {
        if (conflicting_access(scratch, launch, node)) {
            fd_race_marks *marks = fd_edit_race_marks(node);
            marks->raced_launch = marks->raced_launch ? marks->raced_launch : launch->op->serial;
            if (!count++) {
                fd_edit_race_marks(launch)->first_racer = node->op->serial;
                *first = (fd_race){launch, node, FD_COLLECTIVE_RACE};
            }
        }
    }
    return count;
}

static bool may_hold_races(const fd_step_entry *entry) {
    return entry && (entry->summary.visible_launches || entry->summary.ending == FD_CUT);
}

static void find_collective_races(fd_arena *scratch, fd_rank_trace *trace, int64_t step,
                                  fd_race_found *found, void *context) {
    const fd_step_graph *graph =
        may_hold_races(fd_step_entry_of(trace, step)) ? fd_load_step(trace, step) : NULL;
    for (size_t i = 0; graph && i < graph->step.op_count; i++) {
        fd_race race;
        const uint64_t count = mark_racers(scratch, &graph->nodes[i], &race);
        if (count && found) {
            found(context, &race, count);
        }
    }
}

void fd_find_races(fd_arena *scratch, fd_rank_trace *trace, int64_t step, fd_race_found *found,
                   void *context) {
    const fd_step_entry *entry = fd_step_entry_of(trace, step);
    /* The search among streams needs the step before to be marked too, and it may have been dropped
     * and reloaded since. */
    if (entry && entry->summary.streams) {
        find_collective_races(scratch, trace, step - 1, NULL, NULL);
    }
    find_collective_races(scratch, trace, step, found, context);
    fd_find_stream_races(trace, step, found, context);
}

fd_race fd_race_of(fd_arena *scratch, fd_node *node) {
    fd_rank_trace *trace = fd_trace_of(node);
    const int64_t step = node->graph->number;
    if (!node->graph->races_are_marked) {
        node->graph->races_are_marked = true;
        find_collective_races(scratch, trace, step - 1, NULL, NULL);
        find_collective_races(scratch, trace, step, NULL, NULL);
        fd_find_stream_races(trace, step, NULL, NULL);
        fd_find_stream_races(trace, step + 1, NULL, NULL);
    }
    fd_race race = {0};
    const fd_race_marks marks = fd_race_marks_of(node);
    if (marks.raced_launch) {
        race = (fd_race){fd_load_node(trace, marks.raced_launch), node, FD_COLLECTIVE_RACE};
    } else if (marks.first_racer) {
        race = (fd_race){node, fd_load_node(trace, marks.first_racer), FD_COLLECTIVE_RACE};
    } else if (marks.stream_race[0]) {
        race = fd_stream_race_of(scratch, node);
    }
    return race.earlier && race.later ? race : (fd_race){0};
}

/* A race is known by the line that needs the fix. Between streams that is the later access, which
 * lacks a wait. For freed memory it is the earlier one, since which op is given that memory is
 * chance. */
uint64_t fd_race_key(const fd_race *race) {
    const fd_node *place = race->type == FD_STREAM_RACE ? race->later : race->earlier;
    return fd_mix(fd_mix(fd_hash_string("race"), race->type), fd_keys_of(place)->line);
}

void fd_add_race_details(fd_report *report, const fd_race *race, fd_finding *finding) {
    FD_ASSERT(finding->type == race->type && !finding->related.count);
    const bool is_collective = race->type == FD_COLLECTIVE_RACE;
    fd_race_details *details = FD_NEW(&report->arena, fd_race_details, 1);
    finding->details.race = details;
    fd_add_related(
        report, finding,
        (fd_remark){.type = is_collective ? FD_LABEL_RACING_LAUNCH : FD_LABEL_EARLIER_ACCESS},
        race->earlier);
    fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_RACING_ACCESS}, race->later);
    if (!is_collective) {
        *details = fd_stream_race_details(&report->arena, race);
        /* The record_stream() that would make it safe may have been called in C++. */
        finding->confidence = race->type == FD_FREED_MEMORY_RACE ? FD_MEDIUM : finding->confidence;
        return;
    }
    const fd_access *access = conflicting_access(&report->arena, race->earlier, race->later);
    bool is_cut = false;
    const fd_node *wait = find_wait(race->earlier, &is_cut);
    details->later.only_reads = access && access->use == FD_READS;
    details->has_wait = wait != NULL;
    if (wait) {
        fd_add_related(report, finding, (fd_remark){.type = FD_LABEL_LATE_WAIT}, wait);
    } else {
        /* It may have been waited for inside an extension. */
        finding->confidence = FD_MEDIUM;
    }
}
