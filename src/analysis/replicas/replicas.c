/* `firstdiff replicas`: one pass over the run finds who must agree and when they first do not, and
 * then each such step is searched for the origin. */
#include "firstdiff/replicas.h"

#include <inttypes.h>

#include "analysis/replicas/agreement.h"
#include "analysis/replicas/drift.h"
#include "analysis/replicas/inquest.h"
#include "analysis/replicas/table.h"
#include "analysis/replicas/words.h"
#include "trace/reader.h"

static fd_roster new_roster(fd_analysis *analysis, const fd_run_view *run_view) {
    fd_roster roster = {.analysis = analysis, .arena = &analysis->arena};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        fd_member *member = FD_NEW(roster.arena, fd_member, 1);
        *member = (fd_member){.process = run_view->traces.items[i]->process, .index = i};
        FD_PUSH(roster.arena, roster.members, member);
    }
    roster.began_late = fd_next_step(run_view, 0) > 0 && fd_next_step(run_view, 0) != INT64_MAX;
    return roster;
}

static bool hold_the_same(const fd_summary *a, const fd_summary *b) {
    return a->digests[FD_PARAMETER] == b->digests[FD_PARAMETER] &&
           a->digests[FD_OPTIMIZER_STATE] == b->digests[FD_OPTIMIZER_STATE];
}

/* Under plain data parallelism all ranks hold the same, and their summaries show it. A step is read
 * all the same if it may bring a new parameter or is the last, or if something is to be healed. */
static bool needs_no_reading(const fd_roster *roster, const fd_run_view *run_view, int64_t step) {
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
    return !roster->births.count;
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

static void read_step(fd_roster *roster, fd_run_view *run_view, int64_t step) {
    fd_holdings newcomers = {0};
    for (size_t i = 0; i < roster->members.count; i++) {
        fd_member *member = roster->members.items[i];
        fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        member->has_stepped = graph && graph->entry->summary.ending == FD_STEPPED;
        if (graph) {
            /* At the end FSDP may hold a parameter gathered, and that is no new one. */
            const bool may_enrol = member->has_stepped || !member->holdings.count;
            fd_take_census(roster, member, graph, may_enrol ? &newcomers : NULL);
        }
        /* No graph is kept, so that a thousand ranks take no more memory than a few. */
        fd_run_view_close(run_view);
    }
    if (newcomers.count) {
        const size_t known = roster->families.count;
        fd_form_families(roster, &newcomers);
        fd_compare_starts(roster, known, step);
    }
    fd_compare_step(roster, step);
}

static bool all_finished(const fd_run_view *run_view) {
    for (size_t i = 0; i < run_view->traces.count; i++) {
        if (run_view->traces.items[i]->process->fate != FD_FINISHED) {
            return false;
        }
    }
    return !run_view->damage.count;
}

static void read_run(fd_roster *roster, fd_run_view *run_view) {
    fd_analysis *analysis = roster->analysis;
    uint64_t done = 0;
    for (int64_t step = fd_next_step(run_view, 0); step != INT64_MAX;
         step = fd_next_step(run_view, step + 1)) {
        count_step(analysis->report, run_view, step);
        if (!needs_no_reading(roster, run_view, step)) {
            read_step(roster, run_view, step);
        }
        fd_walk_end_step(&analysis->walk);
        fd_show_progress(analysis->options, ++done,
                         run_view->traces.items[0]->process->steps.count);
    }
    if (all_finished(run_view)) {
        fd_compare_ends(roster);
    }
}

static void note_majority(fd_report *report, const fd_roster *roster, fd_finding *finding) {
    for (size_t i = 0; i < roster->births.count; i++) {
        const fd_birth *birth = &roster->births.items[i];
        const fd_process *odd = birth->sides[0]->member->process;
        if (birth->majority && odd->rank == finding->ranks[0] && birth->step >= finding->step &&
            fd_holder(birth->sides[1]) == finding->ranks[1]) {
            const char *host = fd_fact_at(&odd->facts, "process.host", INT64_MAX);
            fd_add_quoted_note(
                report, finding,
                "%zu replicas agree with each other, and not with rank %" PRId64 "%s%s.",
                birth->majority, odd->rank, host ? " on host " : "", host ? host : "");
            return;
        }
    }
}

static void note_what_is_lacking(const fd_roster *roster) {
    fd_report *report = roster->analysis->report;
    size_t holders = 0;
    for (size_t i = 0; i < roster->members.count; i++) {
        holders += roster->members.items[i]->holdings.count > 0;
    }
    if (roster->members.count == 1) {
        fd_add_message(
            report, &report->lacking,
            "The run has the trace of one rank, so there are no replicas to compare. Record the "
            "launcher itself, as in `firstdiff record -o run -- torchrun ...`.");
    } else if (holders < roster->members.count) {
        fd_add_message(
            report, holders < 2 ? &report->lacking : &report->warnings,
            "Only %zu of the %zu ranks show any parameter. Record at least one whole step, and "
            "call "
            "firstdiff.step() where no torch.optim optimizer steps.",
            holders, roster->members.count);
    }
}

static void conclude(const fd_roster *roster, fd_origins *origins) {
    fd_report *report = roster->analysis->report;
    const size_t ignored = fd_list_findings(origins, &roster->analysis->walk);
    for (size_t i = 0; i < report->findings.count; i++) {

        note_majority(report, roster, &report->findings.items[i]);
    }
    if (ignored) {
        fd_add_message(report, report->findings.count ? &report->warnings : &report->lacking,
                       "Replicas differ because of %zu origin%s that --ignore leaves out.", ignored,
                       ignored > 1 ? "s" : "");
    } else if (roster->births.count && !report->findings.count) {
        fd_add_message(report, &report->lacking,
                       "Replicas differ, and the step in which they part could not be read.");
    }
    note_what_is_lacking(roster);
    fd_check_overrules(roster);
    fd_tabulate(roster);
}

static void search_run(fd_analysis *analysis) {
    const int64_t attempts = fd_attempt_count(&analysis->runs[0]);
    fd_origins origins = {.options = analysis->options};
    fd_report *report = analysis->report;
    /* A job that was restarted has the origins of all its attempts, and the state of its last. */
    for (int64_t attempt = 0; attempt < attempts; attempt++) {
        fd_run_view *run_view = fd_open_attempt(analysis, 0, attempt);
        fd_roster roster = new_roster(analysis, run_view);
        report->ranks =
            run_view->traces.count > report->ranks ? run_view->traces.count : report->ranks;
        read_run(&roster, run_view);
        fd_note_gaps(analysis, 0, attempt + 1 == attempts);
        fd_hold_inquests(&roster, attempt, &origins);
        if (attempt + 1 == attempts) {
            conclude(&roster, &origins);
        }
    }
}

fd_status fd_replicas(const char *run, const fd_options *options, fd_report **out,
                      fd_error *error) {
    return fd_run_analysis((const char *const[]){run, NULL}, FD_ASKED_REPLICAS, options, search_run,
                           out, error);
}
