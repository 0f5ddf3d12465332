/* Steps and attempts pair by their numbers. These are the ways in which the numbers mislead:
 *
 * - Workers that train side by side are numbered in the order in which they happened to start. They
 *   are paired by what they compute instead.
 * - A rate finder takes some steps, and then training starts again from the first weights.
 * - One run leaves out an update. Its step then runs on, and holds the next backward pass too:
 *
 *       run A:  loss 0.9, update | loss 0.7, update | loss 0.6, update
 *       run B:  loss 0.9, update | loss 0.7,          loss 0.8, update
 *
 *   From there on each of its steps would meet another batch, so the missed update is all that can
 *   be said. */
#include "align/steps.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/occurrence.h"
#include "trace/reader.h"

static bool has_role(const fd_step_entry *entry, fd_role role) {
    return entry->summary.roles >> role & 1;
}

static bool agree_on(const fd_step_entry *a, const fd_step_entry *b, fd_role role) {
    return a && b && has_role(a, role) && has_role(b, role) &&
           a->summary.digests[role] == b->summary.digests[role];
}

static int64_t steps_taken(const fd_process *process) {
    const fd_step_entry *last = &process->steps.items[process->steps.count - 1];
    return last->number + (last->summary.ending == FD_STEPPED);
}

/* For a fact whose value is the number of the step in which something last happened. */
static bool happens_in(const fd_process *process, const char *key, int64_t step) {
    const char *last = fd_fact_at(&process->facts, key, step);
    return last && strtoll(last, NULL, 10) == step;
}

bool fd_was_skipped(const fd_step_graph *graph) {
    return happens_in(graph->trace->process, "record.skipped", graph->entry->number);
}

bool fd_entry_ended_late(const fd_process *process, const fd_step_entry *entry) {
    return entry && happens_in(process, "record.ended_late", entry->number);
}

bool fd_ended_late(const fd_rank_trace *trace, int64_t step) {
    return fd_entry_ended_late(trace->process, fd_step_entry_of(trace, step));
}

size_t fd_end_of_update(const fd_process *process, const fd_step_entry *entry,
                        const fd_step *step) {
    size_t end = fd_entry_ended_late(process, entry) ? step->op_count : 0;
    while (end && !(step->ops[end - 1].site->phase == FD_OPTIMIZER &&
                    step->ops[end - 1].site->kind == FD_COMPUTE)) {
        end--;
    }
    return end ? end : step->op_count;
}

int64_t fd_updates_before(const fd_node *node) {
    const fd_step_graph *graph = node->graph;
    const size_t end = fd_end_of_update(graph->trace->process, graph->entry, &graph->step);
    return graph->number + fd_follows_update(&graph->step, fd_index_of(node), end);
}

bool fd_bounds_differ(const fd_rank_trace *trace, int64_t step) {
    return fd_ended_late(trace, step) != fd_ended_late(trace->partner, step) ||
           fd_ended_late(trace, step - 1) != fd_ended_late(trace->partner, step - 1);
}

bool fd_is_near_late_end(const fd_rank_trace *trace, int64_t step) {
    return fd_ended_late(trace, step) || fd_ended_late(trace, step - 1) ||
           fd_bounds_differ(trace, step);
}

/* Attempts. */

typedef struct attempt_key {
    size_t steps; /* how many of the first it takes in */
    uint64_t roles;
    bool must_be_unique;
} attempt_key;

static uint64_t key_of(const fd_process *process, const attempt_key *kind) {
    uint64_t key = 0;
    for (size_t i = 0; i < process->steps.count && i < kind->steps; i++) {
        const fd_step_entry *entry = &process->steps.items[i];
        for (int role = 0; role < FD_ROLE_COUNT; role++) {
            if ((kind->roles & entry->summary.roles) >> role & 1) {
                key = fd_mix(key, entry->summary.digests[role]) | 1;
            }
        }
    }
    return key;
}

/* A restart follows a failure, and ranks of one job are told apart by their numbers. */
static bool has_separate_jobs(const fd_run *run) {
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_process *process = run->processes.items[i];
        if (process->fate != FD_FINISHED || process->attempt != (int64_t)i) {
            return false;
        }
    }
    return true;
}

/* Jobs that a script runs one after another come in the same order each time. */
static bool has_arbitrary_order(const fd_run *run) {
    for (size_t i = 1; i < run->processes.count; i++) {
        const fd_facts *earlier = &run->processes.items[i - 1]->facts;
        const fd_facts *later = &run->processes.items[i]->facts;
        const int64_t started = fd_number_fact(later, "process.started", 0);
        if (fd_number_fact(later, "process.forked", started) <
            fd_number_fact(earlier, "process.ended", 0)) {
            return true;
        }
    }
    return false;
}

static void keep_unique(fd_arena *arena, uint64_t *keys, size_t count) {
    fd_map uses = {0};
    for (size_t i = 0; i < count; i++) {
        fd_map_put(arena, &uses, keys[i] | 1, fd_map_get(&uses, keys[i] | 1) + 1);
    }
    for (size_t i = 0; i < count; i++) {
        keys[i] = fd_map_get(&uses, keys[i] | 1) == 1 ? keys[i] : 0;
    }
}

bool fd_pair_attempts(fd_arena *arena, fd_run runs[2]) {
    static const attempt_key kinds[] = {
        {SIZE_MAX, 1U << FD_LOSS | 1U << FD_PARAMETER | 1U << FD_MODEL_OUTPUT, false},
        {1, 1U << FD_LOSS | 1U << FD_PARAMETER, true},
        {1, 1U << FD_INITIAL_PARAMETER | 1U << FD_MODEL_INPUT, true},
        {1, 1U << FD_INITIAL_PARAMETER, true}};
    if (!has_separate_jobs(&runs[0]) || !has_separate_jobs(&runs[1])) {
        return true;
    }
    const size_t count = runs[0].processes.count;
    const bool is_ordered = !has_arbitrary_order(&runs[0]) && !has_arbitrary_order(&runs[1]);
    if (count != runs[1].processes.count || count < 2) {
        return is_ordered;
    }
    fd_process **partners = FD_NEW(arena, fd_process *, count);
    bool *is_taken = FD_NEW(arena, bool, count);
    const fd_occurrences lists = fd_occurrences_for(arena, count, count);
    for (const attempt_key *kind = kinds; kind < kinds + FD_COUNT(kinds); kind++) {
        for (size_t i = 0; i < count; i++) {
            lists.keys[0][i] = partners[i] ? 0 : key_of(runs[0].processes.items[i], kind);
            lists.keys[1][i] = is_taken[i] ? 0 : key_of(runs[1].processes.items[i], kind);
        }
        for (int side = 0; side < 2 && kind->must_be_unique; side++) {
            keep_unique(arena, lists.keys[side], count);
        }
        fd_pair_by_occurrence(&lists, count, count, false);
        for (size_t i = 0; i < count; i++) {
            if (lists.matches[i] != FD_NO_MATCH) {
                partners[i] = runs[1].processes.items[lists.matches[i]];
                is_taken[lists.matches[i]] = true;
            }
        }
    }
    size_t guesses = 0;
    for (size_t i = 0, next = 0; i < count; i++) {
        for (; !partners[i]; next++) {
            partners[i] = is_taken[next] ? NULL : runs[1].processes.items[next];
            guesses += !is_taken[next];
        }
    }
    for (size_t i = 0; i < count; i++) {
        runs[1].processes.items[i] = partners[i];
        partners[i]->attempt = (int64_t)i;
    }
    return is_ordered || guesses < 2;
}

/* Trials. */

/* The weights are still the first ones if a scaler has skipped every update so far. */
static bool has_updated_before(const fd_process *process, const fd_step_entry *entry) {
    int64_t step = 0;
    while (step < entry->number && happens_in(process, "record.skipped", step)) {
        step++;
    }
    return step < entry->number;
}

/* The last later step in which `process` starts as `other` does in its first; 0 if there is none.
 * It takes a new optimizer to weights that are not where the step before left off. Or it is back at
 * the weights that both began with, and has as many steps to go: it repeats the other's first loss,
 * or its optimizer loads a state. */
static int64_t find_restart(const fd_process *process, const fd_process *other) {
    const fd_step_entry *first = &process->steps.items[0];
    const fd_step_entry *start = &other->steps.items[0];
    const int64_t surplus = steps_taken(process) - steps_taken(other);
    if (start->number || first->number || !has_role(first, FD_LOSS)) {
        return 0;
    }
    /* A run that starts with an optimizer's state, and from other weights, is a resumed one. */
    if (has_role(start, FD_INITIAL_OPTIMIZER_STATE) &&
        !agree_on(first, start, FD_INITIAL_PARAMETER)) {
        return 0;
    }
    for (size_t i = process->steps.count; i-- > 1;) {
        const fd_step_entry *entry = &process->steps.items[i];
        if (agree_on(entry, start, FD_INITIAL_PARAMETER) && has_updated_before(process, entry) &&
            entry[-1].summary.digests[FD_PARAMETER] !=
                start->summary.digests[FD_INITIAL_PARAMETER]) {
            return entry->number;
        }
        if (entry->number == surplus && agree_on(first, start, FD_INITIAL_PARAMETER) &&
            (agree_on(entry, start, FD_LOSS) || happens_in(process, "record.reloaded", surplus))) {
            return surplus;
        }
    }
    return 0;
}

int64_t fd_trial_steps(const fd_process *process, const fd_process *other) {
    const int64_t restart = find_restart(process, other);
    const int64_t other_restart = find_restart(other, process);
    if (restart <= other_restart) {
        return 0;
    }
    /* If the other run takes these steps too, they are part of the training. */
    for (int64_t step = 0; step < restart && step < steps_taken(other); step++) {
        if (!agree_on(fd_find_step(process, step), fd_find_step(other, step), FD_PARAMETER)) {
            return restart - other_restart;
        }
    }
    return 0;
}

/* Traces of earlier releases. */

static bool has_step_without_loss(const fd_process *process) {
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *entry = &process->steps.items[i];
        if (entry->summary.ending == FD_STEPPED && !has_role(entry, FD_LOSS)) {
            return true;
        }
    }
    return false;
}

bool fd_count_steps_differently(const fd_process *a, const fd_process *b) {
    const bool is_a_older = !fd_fact_at(&a->facts, "record.step_unit", 0);
    const bool is_b_older = !fd_fact_at(&b->facts, "record.step_unit", 0);
    return is_a_older != is_b_older && has_step_without_loss(is_a_older ? a : b) &&
           !has_step_without_loss(is_a_older ? b : a);
}

/* Missed updates. */

bool fd_marks_begin_alike(const fd_step_graph *shorter, const fd_step_graph *longer, fd_role role) {
    const fd_values *first = &shorter->marked[role];
    const fd_values *all = &longer->marked[role];
    bool is_alike = first->count && first->count <= all->count;
    for (size_t i = 0; is_alike && i < first->count; i++) {
        is_alike = fd_same_value(first->items[i]->access, all->items[i]->access);
    }
    return is_alike;
}

static bool is_forward_read(const fd_value *value) {
    const fd_site *site = value->node->op->site;
    return value->access->use == FD_READS && site->phase == FD_FORWARD && site->kind != FD_MARK;
}

/* The optimizer's last write to the first parameter that the forward pass reads. `weight` is set to
 * that read. */
static const fd_value *first_update(const fd_step_graph *graph, const fd_value **weight) {
    const fd_values *parameters = &graph->marked[FD_PARAMETER];
    for (const fd_value *read = graph->values; read < graph->values + graph->value_count; read++) {
        const uint64_t storage = read->access->storage;
        const fd_value *write = is_forward_read(read) ? fd_last_write(graph, storage) : NULL;
        if (!write || write->node->op->site->phase != FD_OPTIMIZER) {
            continue;
        }
        for (size_t i = 0; i < parameters->count; i++) {
            if (parameters->items[i]->access->storage == storage) {
                *weight = read;
                return write;
            }
        }
    }
    return NULL;
}

/* Whether the forward pass after `loss` reads the weight as it was. With no `next_loss`, whether
 * the weight is left as it was. */
static bool keeps_weight(const fd_value *loss, const fd_value *next_loss, const fd_value *weight) {
    const fd_step_graph *graph = loss->node->graph;
    for (const fd_value *read = next_loss ? loss : graph->values;
         read < (next_loss ? next_loss : loss); read++) {
        if (is_forward_read(read) && fd_same_value(read->access, weight->access) &&
            read->node->op->site->name_hash == weight->node->op->site->name_hash) {
            const fd_value *last = fd_last_write(graph, read->access->storage);
            return next_loss || !last || last < loss;
        }
    }
    return false;
}

/* Whether the backward pass after `loss` is one more turn of the same loop, on the batch that the
 * other run takes next. Otherwise it is another loss, and part of this update. */
static bool takes_next_batch(const fd_value *loss, const fd_value *next_loss,
                             fd_step_graph *other_next) {
    const fd_values *inputs = &loss->node->graph->marked[FD_MODEL_INPUT];
    bool has_batch = !inputs->count;
    for (size_t i = 0; other_next && i < inputs->count; i++) {
        const fd_value *input = inputs->items[i];
        has_batch |= input > loss && input < next_loss && fd_graph_holds(other_next, input->access);
    }
    return has_batch &&
           next_loss->node->op->site == loss->node->graph->marked[FD_LOSS].items[0]->node->op->site;
}

fd_missed_update fd_find_missed_update(fd_rank_trace *trace, int64_t step) {
    const fd_step_entry *entry = fd_step_entry_of(trace, step);
    const fd_step_entry *other_entry = fd_step_entry_of(trace->partner, step);
    const bool other_steps = other_entry->summary.ending == FD_STEPPED;
    if (entry->summary.ending != FD_STEPPED ||
        (other_steps &&
         (agree_on(entry, other_entry, FD_LOSS) || agree_on(entry, other_entry, FD_PARAMETER)))) {
        return (fd_missed_update){0};
    }
    const fd_step_graph *graph = fd_load_step(trace, step);
    const fd_step_graph *other = fd_load_step(trace->partner, step);
    if (!graph || !other || !fd_marks_begin_alike(graph, other, FD_LOSS)) {
        return (fd_missed_update){0};
    }
    const size_t shared = graph->marked[FD_LOSS].count;
    const fd_values *losses = &other->marked[FD_LOSS];
    const fd_value *loss = losses->items[shared - 1];
    const fd_value *next_loss = shared < losses->count ? losses->items[shared] : NULL;
    /* A run that ends here is merely shorter, unless the other ends here too. */
    const bool both_end = entry->number + 1 == steps_taken(trace->process) &&
                          other_entry->summary.ending == FD_CLOSED &&
                          trace->partner->process->fate == FD_FINISHED;
    if (!next_loss && !both_end) {
        return (fd_missed_update){0};
    }
    if (other_steps && !takes_next_batch(loss, next_loss, fd_load_step(trace, step + 1))) {
        return (fd_missed_update){0};
    }
    const fd_value *weight = NULL;
    const fd_value *write = first_update(graph, &weight);
    /* Without a later forward pass, a run that has no optimizer may have replaced its weights. */
    const bool can_tell = next_loss || trace->partner->process->roles >> FD_GRADIENT & 1;
    if (!write || !can_tell || !keeps_weight(loss, next_loss, weight)) {
        return (fd_missed_update){.is_undecided = !other_steps};
    }
    return (fd_missed_update){write->node, loss->node, next_loss != NULL, false};
}
