/* `firstdiff replicas` looks for copies of a parameter that drift apart within one run.
 *
 * One pass over the steps scans each rank's parameters (param_scan.c), groups the copies that must
 * agree (replica_groups.c) and compares them (drift.c). That gives drift events: the steps in which
 * two copies first differ. Only those steps are then loaded again and searched for the origin
 * (diagnose.c). summary.c lists every parameter, whether it drifts or not. */
#include "firstdiff/replicas.h"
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
    return !table->events.count;
}

static void count_step(fd_report *report, const fd_run_view *run_view, int64_t step) {
    bool has_stepped = false;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_entry *entry = fd_step_entry_of(run_view->traces.items[i], step);
        if (!entry || entry->is_dropped) {
            continue;
        }
        report->ops += entry->summary.computed;
        report->unfingerprinted += entry->summary.unreadable;
        has_stepped |= entry->summary.ending == FD_STEPPED;
        if (entry->summary.unreadable_roles & (1U << FD_PARAMETER | 1U << FD_OPTIMIZER_STATE)) {
            fd_add_message(report, &report->lacking,
                           "Some parameters or optimizer state could not be fingerprinted.");
        }
    }
    report->steps += has_stepped;
}

static void read_step(fd_param_table *table, fd_run_view *run_view, int64_t step) {
    fd_param_copies new_copies = {0};
    for (size_t i = 0; i < table->ranks.count; i++) {
        fd_rank_params *rank_params = table->ranks.items[i];
        fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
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

static bool all_finished(const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->process->fate != FD_FINISHED) {
            return false;
        }
    }
    return !run_view->damage.count;
}

static void read_run(fd_param_table *table, fd_run_view *run_view) {
    fd_analysis *analysis = table->analysis;
    uint64_t done = 0;
    for (int64_t step = fd_next_step(run_view, 0); step != INT64_MAX;
         step = fd_next_step(run_view, step + 1)) {
        count_step(analysis->report, run_view, step);
        if (!needs_no_reading(table, run_view, step)) {
            read_step(table, run_view, step);
        }
        fd_walk_end_step(&analysis->walk);
        fd_show_progress(analysis->options, ++done,
                         run_view->traces.items[0]->process->steps.count);
    }
    if (all_finished(run_view)) {
        fd_compare_ends(table);
    }
}

static void note_majority(fd_report *report, const fd_param_table *table, fd_finding *finding) {
    for (size_t i = 0; i < table->events.count; i++) {
        const fd_drift_event *event = &table->events.items[i];
        const fd_process *outlier = event->sides[0]->rank_params->process;
        if (event->majority && outlier->rank == finding->ranks[0] && event->step >= finding->step &&
            fd_rank_of_copy(event->sides[1]) == finding->ranks[1]) {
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

static void conclude(const fd_param_table *table, fd_origins *origins) {
    fd_report *report = table->analysis->report;
    const size_t ignored = fd_list_findings(origins, &table->analysis->walk);
    for (size_t i = 0; i < report->findings.count; i++) {
        note_majority(report, table, &report->findings.items[i]);
    }
    if (ignored) {
        fd_add_message(report, report->findings.count ? &report->warnings : &report->lacking,
                       "Replicas differ because of %zu origin%s that --ignore leaves out.", ignored,
                       ignored > 1 ? "s" : "");
    } else if (table->events.count && !report->findings.count) {
        fd_add_message(report, &report->lacking,
                       "Replicas differ, and the step in which they part could not be read.");
    }
    note_what_is_lacking(table);
    fd_warn_of_unused_rules(table);
    fd_summarize_params(table);
}

static void search_run(fd_analysis *analysis) {
    const int64_t attempts = fd_attempt_count(&analysis->runs[0]);
    fd_origins origins = {.options = analysis->options};
    fd_report *report = analysis->report;
    /* A job that was restarted has the origins of all its attempts, and the state of its last. */
    for (int64_t attempt = 0; attempt < attempts; attempt++) {
        fd_run_view *run_view = fd_open_attempt(analysis, 0, attempt);
        fd_param_table table = new_param_table(analysis, run_view);
        report->ranks =
            run_view->traces.count > report->ranks ? run_view->traces.count : report->ranks;
        read_run(&table, run_view);
        fd_note_gaps(analysis, 0, attempt + 1 == attempts);
        fd_diagnose_drift(&table, attempt, &origins);
        if (attempt + 1 == attempts) {
            conclude(&table, &origins);
        }
    }
}

fd_status fd_replicas(const char *run, const fd_options *options, fd_report **out,
                      fd_error *error) {
    return fd_run_analysis((const char *const[]){run, NULL}, FD_ASKED_REPLICAS, options, search_run,
                           out, error);
}
