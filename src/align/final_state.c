/* Which tensor of a model, as one run last left it, is which of the other run.
 *
 * A module's tensors are marked when Python frees it, which is up to the garbage collector. So the
 * two marks of a tensor may lie in any two steps, and the whole run is searched. Each mark is noted
 * in a few words, and its step need not stay loaded.
 *
 * Either run may have more models than the other: a copy that is only saved, or the model from
 * before a resume. Those are no results, so equal values are taken out first. What is then left in
 * both runs under one name differs. A trained model is paired only with a trained one if it can be,
 * or else an untouched copy of it would hide a change. */
#include "align/align.h"

#include "base/occurrence.h"
#include "graph/dataflow.h"
#include "graph/step_cache.h"

enum {
    BY_NAME = 1 << 0,
    BY_LAST_NAME = 1 << 1, /* "weight", and the shape */
    BY_VALUE = 1 << 2,
    BY_TRAINING = 1 << 3,
    BY_LAST_WRITE = 1 << 4, /* its step */
    ONLY_TRAINED = 1 << 5,
    IF_EQUALLY_MANY = 1 << 6,
    ONLY_LATEST = 1 << 7, /* of its name; not the model from before a resume */
    ONLY_AVERAGED = 1 << 8
};

typedef struct final_mark {
    fd_value_address address;
    uint64_t name;
    uint64_t last_name;
    uint64_t value;
    int64_t written_step;
    bool is_trained;
    bool is_averaged;
    bool is_latest;
    bool is_readable;
    bool is_paired;
} final_mark;

typedef FD_VECTOR(final_mark) final_marks;

/* In a run that ends no step, nothing marks what is trained. It shows in the last write, which
 * computes from weights. */
static bool is_updated_by_hand(const fd_value *value) {
    const fd_step_graph *graph = value->node->graph;
    const fd_op *write = value->previous_write ? value->previous_write->node->op : NULL;
    return graph->trace->process->steps.count == 1 && graph->marked[FD_LOSS].count && write &&
           write->serial > graph->marked[FD_LOSS].items[0]->node->op->serial &&
           write->reads_weights && !(write->site->traits & FD_COPIES);
}

/* Whether no optimizer trains it, and yet its last write, in some later step than the first,
 * computes from weights. A mere copy of a model does not. */
static bool is_averaged(fd_arena *arena, fd_value *value, int64_t written_step) {
    const fd_rank_trace *trace = fd_trace_of(value->node);
    if ((value->node->op->site->traits & FD_TRAINED) ||
        written_step <= trace->process->steps.items[0].number + trace->run_view->shift) {
        return false;
    }
    const fd_values writes = fd_sources_of(&(fd_flow){.arena = arena}, value).writes;
    const fd_op *write = writes.count ? writes.items[0]->node->op : NULL;
    return write && write->reads_weights && !(write->site->traits & FD_COPIES);
}

static final_mark note_mark(fd_arena *arena, fd_value *value) {
    const fd_site *site = value->node->op->site;
    const fd_access *access = value->access;
    const fd_step_graph *graph = value->node->graph;
    const char *dot = strrchr(site->name, '.');
    const bool is_written_earlier = !value->previous_write && access->steps_back;
    /* A model may be left with its shards gathered in one run, and not in the other. */
    const uint64_t form = fd_mix(value->position, access->layout->global_shape != NULL);
    const int64_t written_step =
        is_written_earlier ? graph->number - access->steps_back : graph->number;
    return (final_mark){
        .address = {graph->number, (size_t)(value - graph->values)},
        .name = fd_mix(fd_mix(fd_state_name(value->node), fd_state_owner(value->node)), form),
        .last_name = fd_mix(fd_hash_string(dot ? dot + 1 : site->name), access->layout->type_key),
        .value = fd_mix(access->layout->type_key, access->digest),
        .written_step = written_step,
        .is_averaged = is_averaged(arena, value, written_step),
        .is_trained = (site->traits & FD_TRAINED) || is_updated_by_hand(value),
        .is_readable = fd_has_digest(access)};
}

static uint64_t latest_key(const final_mark *mark) { return fd_mix(mark->name, mark->is_averaged); }

static void find_latest(fd_arena *arena, const final_marks *marks) {
    fd_map latest = {0};
    for (size_t i = 0; i < marks->count; i++) {
        const final_mark *mark = &marks->items[i];
        const uint64_t known = fd_map_get(&latest, latest_key(mark));
        if ((mark->is_trained || mark->is_averaged) &&
            (!known || marks->items[known - 1].written_step <= mark->written_step)) {
            fd_map_put(arena, &latest, latest_key(mark), i + 1);
        }
    }
    for (size_t i = 0; i < marks->count; i++) {
        final_mark *mark = &marks->items[i];
        const uint64_t known = fd_map_get(&latest, latest_key(mark));
        mark->is_latest = known && marks->items[known - 1].written_step == mark->written_step;
    }
}

/* Modules may share a tensor, and it counts as the last of them left it. */
static final_marks gather_marks(fd_arena *arena, fd_rank_trace *trace, int64_t first_step,
                                bool *is_complete) {
    final_marks marks = {0};
    fd_map by_memory = {0};
    FD_RESERVE(arena, marks, 1);
    for (size_t i = 0; i < trace->process->steps.count; i++) {
        const fd_step_entry *entry = &trace->process->steps.items[i];
        const int64_t step = entry->number + trace->run_view->shift;
        if (step < first_step || !(entry->summary.roles & 1U << FD_FINAL_STATE)) {
            continue;
        }
        const fd_step_graph *graph = fd_load_step(trace, step);
        *is_complete &= graph != NULL;
        for (size_t k = 0; graph && k < graph->marked[FD_FINAL_STATE].count; k++) {
            fd_value *value = graph->marked[FD_FINAL_STATE].items[k];
            const fd_access *access = value->access;
            const uint64_t memory =
                fd_mix(fd_mix(access->storage, (uint64_t)access->offset), access->layout->type_key);
            const uint64_t earlier = access->storage ? fd_map_get(&by_memory, memory) : 0;
            if (earlier) {
                marks.items[earlier - 1] = note_mark(arena, value);
            } else {
                FD_PUSH(arena, marks, note_mark(arena, value));
                fd_map_put(arena, &by_memory, memory, marks.count);
            }
        }
        fd_run_view_trim(trace->run_view, trace->partner->run_view, step);
    }
    find_latest(arena, &marks);
    return marks;
}

static uint64_t key_of(const final_mark *mark, int by) {
    if (mark->is_paired || ((by & ONLY_TRAINED) && !mark->is_trained) ||
        ((by & ONLY_AVERAGED) && !mark->is_averaged) || ((by & ONLY_LATEST) && !mark->is_latest)) {
        return 0;
    }
    uint64_t key = fd_mix(0, by & BY_NAME ? mark->name : 0);
    key = fd_mix(key, by & BY_LAST_NAME ? mark->last_name : 0);
    key = fd_mix(key, by & BY_VALUE ? mark->value : 0);
    key = fd_mix(key, (by & BY_TRAINING) && mark->is_trained);
    return fd_mix(key, by & BY_LAST_WRITE ? (uint64_t)mark->written_step : 0) | 1;
}

fd_final_state fd_pair_final_state(fd_arena *arena, fd_rank_trace *trace, int64_t first_step) {
    static const int passes[] = {BY_NAME | BY_TRAINING | BY_VALUE,
                                 BY_NAME | ONLY_TRAINED | BY_LAST_WRITE | IF_EQUALLY_MANY,
                                 BY_NAME | ONLY_TRAINED | IF_EQUALLY_MANY,
                                 BY_VALUE | ONLY_TRAINED,
                                 BY_NAME | BY_TRAINING | BY_LAST_WRITE | IF_EQUALLY_MANY,
                                 BY_NAME | BY_TRAINING | IF_EQUALLY_MANY,
                                 BY_VALUE,
                                 BY_NAME | IF_EQUALLY_MANY,
                                 BY_NAME | BY_TRAINING | BY_LAST_WRITE,
                                 BY_NAME | ONLY_TRAINED | ONLY_LATEST,
                                 BY_NAME | ONLY_AVERAGED | ONLY_LATEST,
                                 BY_NAME | ONLY_TRAINED,
                                 BY_LAST_NAME | BY_TRAINING | BY_LAST_WRITE,
                                 BY_LAST_NAME | ONLY_TRAINED};
    fd_final_state state = {.is_complete = true};
    const final_marks marks[] = {
        gather_marks(arena, trace, first_step, &state.is_complete),
        gather_marks(arena, trace->partner, first_step, &state.is_complete)};
    const fd_occurrences lists = fd_occurrences_for(arena, marks[0].count, marks[1].count);
    for (size_t pass = 0; pass < FD_COUNT(passes); pass++) {
        for (int side = 0; side < 2; side++) {
            for (size_t i = 0; i < marks[side].count; i++) {
                lists.keys[side][i] = key_of(&marks[side].items[i], passes[pass]);
            }
        }
        fd_pair_by_occurrence(&lists, marks[0].count, marks[1].count,
                              passes[pass] & IF_EQUALLY_MANY);
        for (size_t i = 0; i < marks[0].count; i++) {
            if (lists.matches[i] == FD_NO_MATCH) {
                continue;
            }
            final_mark *a = &marks[0].items[i];
            final_mark *b = &marks[1].items[lists.matches[i]];
            a->is_paired = b->is_paired = true;
            if (a->value != b->value || !a->is_readable || !b->is_readable) {
                FD_PUSH(arena, state.doubtful, (fd_address_pair){{a->address, b->address}});
            }
        }
    }
    return state;
}
