/* The one loop over attempts and steps. It pairs the ranks, counts what was compared, frees each
 * step's memory, shows progress, and says what an attempt lacks: ranks, an ending, readable steps.
 */
#include "driver/loop.h"

#include <inttypes.h>

#include "align/steps.h"
#include "analysis/ops/walk.h"
#include "model/env_diff.h"
#include "trace/reader.h"

enum { MOST_RANKS_NAMED = 4 };

const char *fd_run_title(const fd_analysis *analysis, int side) {
    return analysis->report->question == FD_ASKED_DIFF ? (side ? "Run B" : "Run A") : "The run";
}

static void note_missing_ranks(fd_analysis *analysis, int side) {
    const fd_run_view *run_view = &analysis->run_views[side];
    int64_t expected = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const int64_t world_size = run_view->traces.items[i]->process->world_size;
        expected = world_size > expected ? world_size : expected;
    }
    fd_text ranks = {.arena = &analysis->arena};
    size_t next = 0;
    for (int64_t rank = 0, named = 0; rank < expected && named <= MOST_RANKS_NAMED; rank++) {
        if (next < run_view->traces.count && run_view->traces.items[next]->process->rank == rank) {
            next++;
        } else if (named++ < MOST_RANKS_NAMED) {
            fd_append(&ranks, "%s%" PRId64, named > 1 ? ", " : "", rank);
        } else {
            fd_append(&ranks, " and more");
        }
    }
    if (ranks.chars.count) {
        fd_add_message(analysis->report, &analysis->report->lacking,
                       "%s has %" PRId64
                       " ranks, and no trace of rank %s. Copy every node's files into its folder.",
                       fd_run_title(analysis, side), expected, fd_text_string(&ranks));
    }
}

static bool was_cut_short(const fd_process *process) {
    const fd_facts *launch = process->launch ? process->launch : &process->run->facts;
    const char *status = fd_fact_at(launch, "launch.status", INT64_MAX);
    return process->fate != FD_FINISHED ||
           (status && !fd_equal(status, "0") &&
            !fd_fact_at(&process->facts, "record.reached_end", INT64_MAX));
}

static void note_gaps(fd_analysis *analysis, int side, bool is_last_attempt) {
    static const char *const endings[] = {"its trace stops, so it was killed, or still runs",
                                          "its command failed", "it ended with an error",
                                          "the rest of its trace is damaged"};
    fd_report *report = analysis->report;
    const fd_run_view *run_view = &analysis->run_views[side];
    note_missing_ranks(analysis, side);
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_process *process = run_view->traces.items[i]->process;
        if (was_cut_short(process)) {
            const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
            /* A job that was restarted is whole if its last attempt is. */
            fd_add_message(report, is_last_attempt ? &report->lacking : &report->warnings,
                           "%s was cut short in step %" PRId64 " on rank %" PRId64 ": %s.",
                           fd_run_title(analysis, side),
                           last->number + (last->summary.ending == FD_STEPPED), process->rank,
                           endings[process->fate]);
            break;
        }
    }
    for (size_t i = 0; i < run_view->damage.count && i < MOST_RANKS_NAMED; i++) {
        fd_add_message(report, &report->lacking, "%s: %s.", fd_run_title(analysis, side),
                       run_view->damage.items[i]);
    }
}

static void pair_ranks(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    const fd_run_view *a = &analysis->run_views[0];
    const fd_run_view *b = &analysis->run_views[1];
    uint64_t paired = 0;
    for (size_t i = 0, k = 0; i < a->traces.count && k < b->traces.count;) {
        fd_rank_trace *x = a->traces.items[i];
        fd_rank_trace *y = b->traces.items[k];
        if (x->process->rank == y->process->rank) {
            fd_pair_ranks(x, y);
            /* Ranks are mostly alike, and comparing a thousand environments would take long. */
            if (!paired++) {
                fd_add_env_diffs(report, x->process, y->process);
            }
        }
        i += x->process->rank <= y->process->rank;
        k += y->process->rank <= x->process->rank;
    }
    report->ranks = paired > report->ranks ? paired : report->ranks;
    if (paired < a->traces.count || paired < b->traces.count) {
        fd_add_message(report, &report->lacking,
                       "Run A has traces of %zu ranks and run B of %zu, and only the %" PRIu64
                       " that both have were compared.",
                       a->traces.count, b->traces.count, paired);
    }
}

static void count_ranks(fd_analysis *analysis, int sides) {
    for (int side = 0; side < sides; side++) {
        const size_t ranks = analysis->run_views[side].traces.count;
        analysis->report->ranks = ranks > analysis->report->ranks ? ranks : analysis->report->ranks;
    }
}

typedef struct work {
    uint64_t ops;
    uint64_t unreadable;
    bool has_stepped;
} work;

static work work_in(const fd_step_entry *entry) {
    return (work){entry->summary.computed, entry->summary.unreadable,
                  entry->summary.ending == FD_STEPPED};
}

static work sum_of(work a, work b) {
    return (work){a.ops + b.ops, a.unreadable + b.unreadable, a.has_stepped || b.has_stepped};
}

/* An op counts as compared only if both sides have one for it. */
static work shared_by(work a, work b) {
    return (work){a.ops < b.ops ? a.ops : b.ops, a.unreadable + b.unreadable,
                  a.has_stepped && b.has_stepped};
}

static work work_of_run(const fd_run_view *run_view, int64_t step, fd_pairing pairing) {
    work total = {0};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_rank_trace *trace = run_view->traces.items[i];
        const fd_step_entry *entry = fd_step_entry_of(trace, step);
        const fd_step_entry *other = fd_step_entry_of(trace->partner, step);
        if (entry && pairing == FD_RANK_BY_RANK) {
            total = other ? sum_of(total, shared_by(work_in(entry), work_in(other))) : total;
        } else if (entry && (pairing == FD_WHOLE_RUNS || !entry->is_dropped)) {
            total = sum_of(total, work_in(entry));
        }
    }
    return total;
}

static void count_step(fd_analysis *analysis, int64_t step, fd_pairing pairing) {
    work done = work_of_run(&analysis->run_views[0], step, pairing);
    if (pairing == FD_WHOLE_RUNS) {
        done = shared_by(done, work_of_run(&analysis->run_views[1], step, pairing));
    }
    analysis->report->ops += done.ops;
    analysis->report->unfingerprinted += done.unreadable;
    analysis->report->steps += done.has_stepped;
}

/* The process that stands for a side. */
static const fd_process *first_process(const fd_run_view *run_view) {
    const fd_rank_trace *paired = fd_first_paired(run_view);
    return (paired ? paired : run_view->traces.items[0])->process;
}

/* How many steps it has completed, in run A's count. */
static int64_t end_of(const fd_run_view *run_view) {
    const fd_process *process = first_process(run_view);
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    return last->number + (last->summary.ending == FD_STEPPED) + run_view->shift;
}

/* Runs that end no step are measured in backward passes or, with none, in model outputs. */
static void note_passes(fd_analysis *analysis, fd_rank_trace *trace, int64_t step) {
    const fd_step_entry *a = fd_step_entry_of(trace, step);
    const fd_step_entry *b = fd_step_entry_of(trace->partner, step);
    const uint64_t roles = a && b ? a->summary.roles & b->summary.roles : 0;
    const fd_role role = roles >> FD_LOSS & 1 ? FD_LOSS : FD_MODEL_OUTPUT;
    if (!(roles >> role & 1) || a->summary.digests[role] == b->summary.digests[role]) {
        return;
    }
    const fd_step_graph *graphs[] = {fd_load_step(trace, step), fd_load_step(trace->partner, step)};
    if (!graphs[0] || !graphs[1]) {
        return;
    }
    analysis->has_passes_in_one_step = graphs[0]->marked[FD_LOSS].count > 1;
    for (int side = 0; side < 2 && role == FD_LOSS; side++) {
        if (fd_resumes_within(&analysis->scratch, graphs[side], graphs[!side])) {
            analysis->unaligned = fd_report_format(
                analysis->report,
                "%s resumes from within the other run, and no optimizer marks their steps. Call "
                "firstdiff.step() after each update.",
                fd_run_title(analysis, side));
        }
    }
    if (graphs[0]->marked[role].count == graphs[1]->marked[role].count ||
        (role == FD_MODEL_OUTPUT && analysis->report->tokens)) {
        return;
    }
    fd_report *report = analysis->report;
    report->lengths = (fd_lengths){
        .unit = role == FD_LOSS ? FD_IN_BACKWARD_PASSES : FD_IN_MODEL_OUTPUTS,
        .end = {(int64_t)graphs[0]->marked[role].count, (int64_t)graphs[1]->marked[role].count}};
    const int longer = report->lengths.end[1] > report->lengths.end[0];
    if (role == FD_LOSS && fd_marks_begin_alike(graphs[!longer], graphs[longer], role)) {
        analysis->unaligned = "No optimizer marks the runs' steps, and one goes on for longer. "
                              "Call firstdiff.step() after each update.";
        fd_add_message(report, &report->lacking,
                       "The losses agree over the %" PRId64 " backward passes that both runs have.",
                       report->lengths.end[!longer]);
    }
}

static void note_lengths(fd_analysis *analysis, const int64_t ends[2], bool is_only_round) {
    fd_report *report = analysis->report;
    fd_lengths lengths = {.unit = FD_IN_STEPS, .end = {ends[0], ends[1]}};
    for (int side = 0; side < 2; side++) {
        const fd_run_view *run_view = &analysis->run_views[side];
        lengths.first[side] = first_process(run_view)->steps.items[0].number + run_view->shift;
    }
    /* The last attempt of a restarted job starts late, and its earlier ones have the rest. */
    if (ends[0] != ends[1] || (is_only_round && lengths.first[0] != lengths.first[1])) {
        report->lengths = lengths;
    }
    fd_rank_trace *paired = fd_first_paired(&analysis->run_views[0]);
    if (ends[0] != ends[1]) {
        fd_add_message(report, analysis->unaligned ? &report->lacking : &report->warnings,
                       "Run A ends after step %" PRId64 " and run B after step %" PRId64
                       "; only the steps that both have were compared.",
                       ends[0] - 1, ends[1] - 1);
    } else if (paired && ends[0] == 0) {
        note_passes(analysis, paired, 0);
    }
}

static void note_unaligned_steps(fd_analysis *analysis) {
    const fd_process *processes[] = {first_process(&analysis->run_views[0]),
                                     first_process(&analysis->run_views[1])};
    for (int side = 0; side < 2; side++) {
        const int64_t trial = fd_trial_steps(processes[side], processes[!side]);
        if (fd_fact_at(&processes[side]->facts, "record.concurrent_threads", 0)) {
            analysis->unaligned = fd_report_format(
                analysis->report,
                "%s trains on several threads at once, whose steps come in no fixed order. Record "
                "each thread's work by itself.",
                fd_run_title(analysis, side));
        } else if (trial && !analysis->options->has_offset) {
            analysis->unaligned = fd_report_format(
                analysis->report,
                "%s starts its training again after a trial, as a rate finder does. Record it "
                "without the trial, or pass --offset %" PRId64 " to see what differs after it.",
                fd_run_title(analysis, side), side ? -trial : trial);
        }
    }
    if (fd_count_steps_differently(processes[0], processes[1])) {
        analysis->unaligned = "One run was recorded by an earlier firstdiff, in which each call of "
                              "an optimizer ended a step. Record it again.";
    }
}

/* What differs between steps that may not correspond shows nothing. */
static void withdraw_findings(fd_analysis *analysis) {
    fd_report *report = analysis->report;
    if (analysis->unaligned && (report->findings.count || report->lacking.count)) {
        report->findings.count = report->finding_warnings.count = 0;
        report->loss_differs = report->loss_was_compared = false;
        report->steps_are_unaligned = true;
        fd_add_message(report, &report->lacking, "%s", analysis->unaligned);
    }
    /* In one long step, ops that differ are paired by counting, which an earlier origin or more
     * passes may upset. */
    const bool is_uneven = report->lengths.unit == FD_IN_BACKWARD_PASSES;
    for (size_t i = 0; i < report->findings.count; i++) {
        fd_finding *finding = &report->findings.items[i];
        const bool is_path = finding->cause == FD_CAUSE_CODE_PATH;
        if (finding->confidence == FD_HIGH &&
            (is_uneven ? i || is_path : i && is_path && analysis->has_passes_in_one_step)) {
            finding->confidence = FD_MEDIUM;
        }
    }
}

typedef struct step_loop {
    fd_analysis *analysis;
    const fd_comparer *comparer;
    void *state;
    fd_run_view *views[2]; /* one run may stand for both */
    int64_t first;
    int64_t end;
    int64_t step;
    fd_step_outcome outcome;
    int64_t last_taken; /* up to `end` */
    int64_t last_shown;
    pthread_t caller;
} step_loop;

static bool has_step(const step_loop *loop) {
    return loop->step != INT64_MAX && fd_next_step(loop->views[1], loop->step) != INT64_MAX &&
           loop->outcome != FD_STEP_LAST;
}

/* The user's callback is called only on the user's thread. */
static void show_progress(step_loop *loop) {
    if (loop->last_taken > loop->last_shown && pthread_equal(pthread_self(), loop->caller)) {
        loop->last_shown = loop->last_taken;
        fd_show_progress(loop->analysis->options, (uint64_t)(loop->last_shown - loop->first + 1),
                         (uint64_t)(loop->end - loop->first + 1));
    }
}

static bool take_step(void *context) {
    step_loop *loop = context;
    fd_analysis *analysis = loop->analysis;
    const int64_t step = loop->step;
    loop->outcome = loop->comparer->step(loop->state, step);
    if (loop->outcome != FD_STEP_SKIPPED) {
        count_step(analysis, step, loop->comparer->pairing);
    }
    fd_walk_end_step(analysis->walk);
    fd_run_view_trim(loop->views[0], loop->views[1] == loop->views[0] ? NULL : loop->views[1],
                     step);
    loop->last_taken = step <= loop->end ? step : loop->last_taken;
    show_progress(loop);
    loop->step = fd_next_step(loop->views[0], step + 1);
    return has_step(loop);
}

/* Returns false if the comparer wants no more. */
static bool run_steps(fd_analysis *analysis, const fd_comparer *comparer, void *state,
                      int64_t round, bool is_last) {
    fd_run_view *a = &analysis->run_views[0];
    fd_run_view *b = comparer->pairing == FD_ONE_RUN ? a : &analysis->run_views[1];
    const int64_t first = fd_next_step(b, fd_next_step(a, 0));
    const int64_t ends[] = {end_of(a), end_of(b)};
    step_loop loop = {.analysis = analysis,
                      .comparer = comparer,
                      .state = state,
                      .views = {a, b},
                      .first = first,
                      .end = ends[ends[1] < ends[0]],
                      .step = first,
                      .last_taken = INT64_MIN,
                      .last_shown = INT64_MIN,
                      .caller = pthread_self()};
    while (has_step(&loop)) {
        if (comparer->run_ahead && comparer->run_ahead(state, loop.step, take_step, &loop)) {
            show_progress(&loop);
        } else {
            take_step(&loop);
        }
    }
    if (comparer->end_steps) {
        comparer->end_steps(state);
    }
    if (is_last && b != a) {
        note_lengths(analysis, ends, round == 0);
    }
    return loop.outcome != FD_STEP_LAST;
}

/* Returns whether there are ranks to compare. */
static bool open_round(fd_analysis *analysis, fd_pairing pairing, int64_t round,
                       const int64_t attempts[2]) {
    const int sides = pairing == FD_ONE_RUN ? 1 : 2;
    for (int side = 0; side < sides; side++) {
        fd_open_attempt(analysis, side, round < attempts[side] ? round : attempts[side] - 1);
    }
    if (pairing != FD_RANK_BY_RANK) {
        count_ranks(analysis, sides);
        return analysis->run_views[0].traces.count;
    }
    pair_ranks(analysis);
    return fd_first_paired(&analysis->run_views[0]);
}

void fd_run_comparer(fd_analysis *analysis, const fd_comparer *comparer) {
    const int last_side = comparer->pairing != FD_ONE_RUN;
    const int64_t attempts[] = {fd_attempt_count(&analysis->runs[0]),
                                fd_attempt_count(&analysis->runs[last_side])};
    const int64_t rounds = attempts[attempts[1] > attempts[0]];
    if (last_side && !fd_pair_attempts(&analysis->arena, analysis->runs)) {
        analysis->unaligned = "The runs have worker processes that each train, and it cannot be "
                              "told which is which. Record each worker's job by itself.";
    }
    void *state = comparer->start(analysis);
    bool goes_on = attempts[0] && attempts[1];
    for (int64_t round = comparer->pairing == FD_WHOLE_RUNS ? rounds - 1 : 0;
         goes_on && round < rounds; round++) {
        const bool is_last = round + 1 == rounds;
        if (open_round(analysis, comparer->pairing, round, attempts) &&
            (!comparer->begin_attempt || comparer->begin_attempt(state, is_last))) {
            if (last_side) {
                note_unaligned_steps(analysis);
            }
            goes_on = run_steps(analysis, comparer, state, round, is_last);
        }
        for (int side = 0; side <= last_side; side++) {
            note_gaps(analysis, side, round + 1 >= attempts[side]);
        }
        if (comparer->end_attempt) {
            comparer->end_attempt(state, round);
        }
    }
    if (comparer->conclude) {
        comparer->conclude(state);
    }
    withdraw_findings(analysis);
}
