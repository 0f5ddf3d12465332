/* `firstdiff replicas` looks for copies of a parameter that drift apart within one run.
 *
 * One pass over the steps scans each rank's parameters (param_scan.c), groups the copies that must
 * agree (replica_groups.c) and compares them (drift.c). That gives drift events: the steps in which
 * two copies first differ. Only those steps are then loaded again and searched for the origin
 * (diagnose.c). summary.c lists every parameter, whether it drifts or not. */

#include "analysis/replicas/diagnose.h"
#include "trace/reader.h"

static fd_param_table new_param_table(fd_analysis *analysis, const fd_run_view *run_view) {
    fd_param_table table = {.analysis = analysis, .arena = &analysis->arena};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        fd_rank_params *rank_params = FD_NEW(table.arena, fd_rank_params, 1);
        *rank_params = (fd_rank_params){.process = run_view->traces.items[i]->process, .index = i};
        FD_PUSH(table.arena, table.ranks, rank_params);
    }
    table.began_late = fd_next_step(run_view, 0) > 0 && fd_next_step(run_view, 0) != INT64_MAX;
    table.uses_join = fd_uses_join(run_view);
    return table;
}

static bool hold_the_same(const fd_summary *a, const fd_summary *b) {
    return a->digests[FD_PARAMETER] == b->digests[FD_PARAMETER] &&
           a->digests[FD_OPTIMIZER_STATE] == b->digests[FD_OPTIMIZER_STATE];
}

/* Under plain data parallelism all ranks hold the same, and their summaries show it. A step is read
 * all the same if it may bring a new parameter or is the last, or after drift, which may end. */
static bool needs_no_reading(const fd_param_table *table, const fd_run_view *run_view,
                             int64_t step) {
    const fd_step_entry *first = fd_step_entry_of(run_view->traces.items[0], step);
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_rank_trace *trace = run_view->traces.items[i];
        const fd_step_entry *entry = fd_step_entry_of(trace, step);
        const fd_step_entry *before = fd_step_entry_of(trace, step - 1);
        const fd_step_entry *after = fd_step_entry_of(trace, step + 1);
        if (!first || !entry || !before || before->is_dropped || !after ||
            after->summary.ending != FD_STEPPED || entry->op_count != before->op_count ||
            !hold_the_same(&entry->summary, &first->summary)) {
            return false;
        }
    }
    return !table->events.count && !table->uses_join;
}

static void note_unreadable_state(fd_report *report, const fd_run_view *run_view, int64_t step) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_entry *entry = fd_step_entry_of(run_view->traces.items[i], step);
        if (entry && !entry->is_dropped &&
            entry->summary.unreadable_roles & (1U << FD_PARAMETER | 1U << FD_OPTIMIZER_STATE)) {
            fd_add_message(report, &report->lacking,
                           "Some parameters or optimizer state could not be fingerprinted.");
        }
    }
}

static void read_step(fd_param_table *table, fd_run_view *run_view, int64_t step) {
    fd_param_copies new_copies = {0};
    if (table->uses_join) {
        fd_line_up_joined(table, run_view, step);
    }
    for (size_t i = 0; i < table->ranks.count; i++) {
        fd_rank_params *rank_params = table->ranks.items[i];
        rank_params->step = table->uses_join ? rank_params->step : step;
        fd_step_graph *graph = fd_load_step(run_view->traces.items[i], rank_params->step);
        rank_params->has_stepped = graph && graph->entry->summary.ending == FD_STEPPED;
        if (graph) {
            /* At the end FSDP may hold a parameter gathered, and that is no new one. */
            const bool may_add_copies = rank_params->has_stepped || !rank_params->copies.count;
            fd_scan_params(table, rank_params, graph, may_add_copies ? &new_copies : NULL);
        }
        /* No graph is kept, so that a thousand ranks take no more memory than a few. */
        fd_run_view_close(run_view);
    }
    if (new_copies.count) {
        const size_t known = table->groups.count;
        fd_form_replica_groups(table, &new_copies);
        fd_compare_starts(table, known, step);
    }
    fd_compare_step(table, step);
}

/* Where each rank has sat out some updates, the job has more of them than any rank has steps. */
static void read_remaining_updates(fd_param_table *table, fd_run_view *run_view, int64_t update) {
    for (size_t i = 0; i < table->ranks.count; i++) {
        while (fd_step_entry_of(run_view->traces.items[i], update - table->ranks.items[i]->lag)) {
            read_step(table, run_view, update++);
        }
    }
}

static bool all_finished(const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->process->fate != FD_FINISHED) {
            return false;
        }
    }
    return !run_view->damage.count;
}

static void note_majority(fd_report *report, const fd_drift_events *events, fd_finding *finding) {
    const fd_location *location =
        finding->locations[0] ? finding->locations[0] : finding->locations[1];
    const int64_t attempt = location ? location->attempt : -1;
    for (size_t i = 0; i < events->count; i++) {
        const fd_drift_event *event = &events->items[i];
        const fd_process *outlier = event->sides[0]->rank_params->process;
        if (event->majority && outlier->attempt == attempt && outlier->rank == finding->ranks[0] &&
            event->step >= finding->step && fd_rank_of_copy(event->sides[1]) == finding->ranks[1]) {
            const char *host = fd_fact_at(&outlier->facts, "process.host", INT64_MAX);
            fd_add_note(report, finding,
                        (fd_remark){.type = FD_NOTE_MAJORITY_AGREES,
                                    .numbers = {(int64_t)event->majority, outlier->rank},
                                    .names = {host ? fd_report_format(report, "%s", host) : NULL}});
            return;
        }
    }
}

static void note_what_is_lacking(const fd_param_table *table) {
    fd_report *report = table->analysis->report;
    size_t ranks_with_params = 0;
    for (size_t i = 0; i < table->ranks.count; i++) {
        ranks_with_params += table->ranks.items[i]->copies.count > 0;
    }
    if (table->ranks.count == 1) {
        fd_add_message(
            report, &report->lacking,
            "The run has the trace of one rank, so there are no replicas to compare. Record the "
            "launcher itself, as in `firstdiff record -o run -- torchrun ...`.");
    } else if (ranks_with_params < table->ranks.count) {
        fd_add_message(report, ranks_with_params < 2 ? &report->lacking : &report->warnings,
                       "Only %zu of the %zu ranks show any parameter. Record at least one whole "
                       "step, and call firstdiff.step() where no torch.optim optimizer steps.",
                       ranks_with_params, table->ranks.count);
    }
}

/* A job that was restarted has the events and origins of all its attempts, and the table of its
 * last. */
typedef struct replica_search {
    fd_analysis *analysis;
    fd_param_table table;
    fd_drift_events events;
    fd_origins origins;
    int64_t next_step;
} replica_search;

static void *start(fd_analysis *analysis) {
    replica_search *search = FD_NEW(&analysis->arena, replica_search, 1);
    *search = (replica_search){.analysis = analysis, .origins.options = analysis->options};
    return search;
}

static bool begin_attempt(void *context, bool is_last) {
    (void)is_last;
    replica_search *search = context;
    search->table = new_param_table(search->analysis, &search->analysis->run_views[0]);
    return true;
}

static fd_step_outcome compare_step(void *context, int64_t step) {
    replica_search *search = context;
    fd_run_view *run_view = &search->analysis->run_views[0];
    note_unreadable_state(search->analysis->report, run_view, step);
    if (!needs_no_reading(&search->table, run_view, step)) {
        read_step(&search->table, run_view, step);
    }
    search->next_step = step + 1;
    return FD_STEP_DONE;
}

static void end_attempt(void *context, int64_t attempt) {
    replica_search *search = context;
    if (search->table.uses_join) {
        read_remaining_updates(&search->table, &search->analysis->run_views[0], search->next_step);
    }
    if (all_finished(&search->analysis->run_views[0])) {
        fd_compare_ends(&search->table);
    }
    fd_diagnose_drift(&search->table, attempt, &search->origins);
    for (size_t i = 0; i < search->table.events.count; i++) {
        FD_PUSH(&search->analysis->arena, search->events, search->table.events.items[i]);
    }
}

static void conclude(void *context) {
    replica_search *search = context;
    const fd_param_table *table = &search->table;
    if (!table->ranks.count) {
        return;
    }
    fd_report *report = table->analysis->report;
    const size_t ignored = fd_list_findings(&search->origins, table->analysis->walk);
    for (size_t i = 0; i < report->findings.count; i++) {
        note_majority(report, &search->events, &report->findings.items[i]);
    }
    if (ignored) {
        fd_add_message(report, report->findings.count ? &report->warnings : &report->lacking,
                       "Replicas differ because of %zu origin%s that --ignore leaves out.", ignored,
                       ignored > 1 ? "s" : "");
    } else if (search->events.count && !report->findings.count) {
        fd_add_message(report, &report->lacking,
                       "Replicas differ, and the step in which they part could not be read.");
    }
    note_what_is_lacking(table);
    fd_warn_of_unused_rules(table);
    fd_summarize_params(table);
}

const fd_comparer fd_replica_comparer = {.pairing = FD_ONE_RUN,
                                         .start = start,
                                         .begin_attempt = begin_attempt,
                                         .step = compare_step,
                                         .end_attempt = end_attempt,
                                         .conclude = conclude};
