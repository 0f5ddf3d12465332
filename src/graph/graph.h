/* Runs as the analysis holds them: a run view has a rank trace for each process, which has a step
 * graph for each loaded step, with a node for each op and a value for each access.
 *
 * A step is loaded when something first asks for it, and dropped when memory is wanted, so a long
 * run costs no more than a few of its steps. */
#ifndef FD_GRAPH_GRAPH_H
#define FD_GRAPH_GRAPH_H

#include <pthread.h>

#include "base/assert.h"
#include "base/map.h"
#include "trace/model.h"
#include "trace/op_classes.h"

/* One op's use of one tensor. */
typedef struct fd_value {
    const fd_access *access;
    struct fd_node *node;
    struct fd_value *previous_write; /* to its storage, within the step */
    uint32_t position;               /* among the op's tensors of this slot and use */
    uint32_t siblings;               /* how many of those there are */
} fd_value;

/* What the walk in analysis/ops notes about a value. */
typedef struct fd_link {
    fd_value *downstream; /* the next on the way to training state */
    double error;
} fd_link;

typedef FD_VECTOR(fd_value *) fd_values;

typedef struct fd_node {
    const fd_op *op;
    struct fd_step_graph *graph;
    fd_value *values;        /* one for each access */
    struct fd_node *partner; /* read it with fd_partner */

    uint32_t call_number; /* read it with fd_call_number */
    uint32_t stamp : 31;
    bool is_blamed : 1;
} fd_node;

/* The races that an op is in, by serials. */
typedef struct fd_race_marks {
    uint64_t raced_launch;   /* a launch in flight whose buffer it uses */
    uint64_t first_racer;    /* for a launch, the first such op */
    uint64_t stream_race[2]; /* the two ops that show a wait which it lacks */
} fd_race_marks;

/* One step of one process. */
typedef struct fd_step_graph {
    fd_step step;
    struct fd_rank_trace *trace;
    const fd_step_entry *entry;
    struct fd_cache_slot *cache_slot;
    int64_t number; /* in run A's count */
    fd_node *nodes;
    fd_value *values;
    size_t value_count;
    fd_values marked[FD_ROLE_COUNT];
    FD_VECTOR(fd_node *) launch_nodes;
    /* Indices into `values`, from 1. Storages are numbered as they are made, so an array has the
     * latest, down from the step's highest, and a map the others. */
    uint32_t *last_new_writes;
    fd_map last_old_writes;
    fd_map contents;         /* every value that it holds, filled on demand */
    fd_map results;          /* by content: their storage from 1, or all ones; filled on demand */
    fd_map launches;         /* filled on demand */
    fd_map indexed_storages; /* these two: see write_index.c */
    FD_VECTOR(struct fd_write_index) write_indexes;
    uint8_t *plain; /* one for each value, or NULL; see analysis/ops/plain.c */
    /* These three are NULL until one of their items is set. */
    fd_link *links;                  /* one for each value */
    struct fd_ancestry **ancestries; /* one for each value; see analysis/ops/code_path.c */
    fd_race_marks *race_marks;       /* one for each node */
    uint8_t uses;                    /* its arena grows with each */
    bool may_link_outside;           /* to a value of another graph */
    bool is_aligned;
    bool races_are_marked;
    bool was_used; /* since the end of the last step */
    bool stays;    /* while graphs are being dropped */
} fd_step_graph;

typedef struct fd_cache_slot {
    fd_step_graph *graph;
    struct fd_early_load *early_load; /* if one is planned; see early_load.h */
    uint8_t *seen;                    /* a bit for each value; it outlives the graph */
    bool is_unreadable;
} fd_cache_slot;

typedef struct fd_rank_trace {
    struct fd_run_view *run_view;
    const fd_process *process;
    struct fd_rank_trace *partner;
    fd_cache_slot *cache_slots; /* one for each of the process's steps */
    struct fd_key_table *key_table;
    fd_map listed_names;               /* see fd_rename_listed_state */
    struct fd_carried_writes *carried; /* see analysis/ops/plain.c */

    bool is_pinned; /* its graphs stay loaded when its batch of ranks is done */
} fd_rank_trace;

typedef FD_VECTOR(fd_rank_trace *) fd_rank_traces;

/* The ranks that ran together in one run. */
typedef struct fd_run_view {
    fd_arena *arena;
    int side;
    int64_t shift; /* added to a step's own number */
    size_t budget; /* of bytes, for its graphs and their partners */

    fd_rank_traces traces;  /* by rank */
    fd_rank_traces helpers; /* processes that run a model for the ranks; see align/helpers.c */
    FD_VECTOR(fd_step_graph *) loaded;
    /* Or NULL. Its owner keeps there the longest step that was last dropped, since a run that is
     * one long step is asked for again, also after the run view has been opened anew. */
    fd_step_graph **spare;
    uint64_t verified_bytes;
    fd_strings damage;  /* why steps could not be loaded */
    fd_map key_numbers; /* ranks have most sites in common, and so their keys */
    FD_VECTOR(const struct fd_site_keys *) keys;
    fd_map key_table_numbers; /* often they have all in common */
    FD_VECTOR(struct fd_key_table *) key_tables;
    fd_map module_names; /* these two: see fd_rename_modules */
    fd_map wrapped_classes;
    fd_map group_numbers;
    FD_VECTOR(const struct fd_group *) groups;
} fd_run_view;

/* Fills a run view whose `arena` and `side` are set. */
void fd_run_view_open(fd_run_view *run_view, const fd_run *run, int64_t attempt);
/* The run view holds its loaded steps, but does not list it. */
fd_rank_trace *fd_new_trace(fd_run_view *run_view, const fd_process *process);
/* Among traces that are sorted by rank; NULL if none has it. */
fd_rank_trace *fd_find_rank(const fd_rank_traces *traces, int64_t rank);

static inline fd_cache_slot *fd_cache_slot_of(const fd_rank_trace *trace,
                                              const fd_step_entry *entry) {
    return &trace->cache_slots[entry - trace->process->steps.items];
}

/* Both also apply to the partners. */
void fd_pin(fd_rank_trace *trace);
void fd_unpin_all(fd_run_view *run_view);

/* Makes two traces partners, unless either has another. Returns whether they are. */
bool fd_pair_ranks(fd_rank_trace *a, fd_rank_trace *b);

/* These give NULL where the process has no such step, or it is damaged or dropped. */
const fd_step_entry *fd_step_entry_of(const fd_rank_trace *trace, int64_t number);
fd_step_graph *fd_load_step(fd_rank_trace *trace, int64_t number);
fd_node *fd_load_node(fd_rank_trace *trace, uint64_t serial);

/* Makes a graph that its run view does not list, and so touches nothing that threads share. `*out`
 * is NULL after a failure. `known` is as for fd_step_load_beside. */
struct fd_unpacked_parts;
fd_status fd_read_graph(fd_rank_trace *trace, const fd_step_entry *entry,
                        struct fd_unpacked_parts *known, fd_step_graph **out, fd_error *error);
/* It may be NULL. */
void fd_free_graph(fd_step_graph *graph);
/* Before a step is read: loads it from the spare graph if that has it, and else frees that if it is
 * in the way. */
void fd_use_spare(fd_rank_trace *trace, const fd_step_entry *entry);

/* Tests a step's checksums, until the run view has read enough for that to take a while. */
void fd_verify_step(fd_rank_trace *trace, int64_t number);

/* The step's last write to a storage, or NULL. */
fd_value *fd_last_write(const fd_step_graph *graph, uint64_t storage);

/* The last step before the value's own that wrote its storage, in the run's own count; -1 if none
 * did. */
static inline int64_t fd_earlier_step(const fd_value *value) {
    const uint32_t steps_back = value->access->steps_back;
    return steps_back ? value->node->graph->step.number - steps_back : -1;
}

static inline fd_link fd_link_of(const fd_value *value) {
    const fd_step_graph *graph = value->node->graph;
    return graph->links ? graph->links[value - graph->values] : (fd_link){0};
}

static inline fd_value *fd_downstream(const fd_value *value) {
    return fd_link_of(value).downstream;
}

/* All its links. */
static inline fd_link *fd_edit_links(fd_step_graph *graph) {
    graph->may_link_outside = true;
    if (!graph->links) {
        graph->links = FD_NEW(&graph->step.arena, fd_link, graph->value_count);
    }
    return graph->links;
}

static inline fd_link *fd_edit_link(const fd_value *value) {
    return &fd_edit_links(value->node->graph)[value - value->node->graph->values];
}

/* These two do not touch the value, which may not be in the cache. */
static inline bool fd_was_seen_in(const fd_step_graph *graph, const fd_value *value) {
    const uint8_t *seen = graph->cache_slot->seen;
    const size_t index = (size_t)(value - graph->values);
    return seen && (seen[index / 8] >> (index % 8) & 1);
}

static inline void fd_set_seen_in(const fd_step_graph *graph, const fd_value *value) {
    fd_cache_slot *cache_slot = graph->cache_slot;
    if (!cache_slot->seen) {
        cache_slot->seen =
            FD_NEW(graph->trace->run_view->arena, uint8_t, graph->value_count / 8 + 1);
    }
    const size_t index = (size_t)(value - graph->values);
    FD_ASSERT(index < graph->value_count);
    cache_slot->seen[index / 8] |= 1U << (index % 8);
}

static inline bool fd_was_seen(const fd_value *value) {
    return fd_was_seen_in(value->node->graph, value);
}
static inline void fd_set_seen(const fd_value *value) { fd_set_seen_in(value->node->graph, value); }

/* A hash of dtype, size and digest. Equal for equal values, however they are reshaped. */
uint64_t fd_content_key(const fd_access *access);
bool fd_graph_holds(fd_step_graph *graph, const fd_access *access);

static inline bool fd_has_digest(const fd_access *access) { return access->evidence >= FD_DIGEST; }

static inline bool fd_same_value(const fd_access *a, const fd_access *b) {
    return fd_has_digest(a) && fd_has_digest(b) && a->digest == b->digest &&
           a->layout->type_key == b->layout->type_key;
}

static inline bool fd_table_rows_differ(const fd_access *a, const fd_access *b) {
    const fd_table_rows *first = (const fd_table_rows *)a->values;
    const fd_table_rows *second = (const fd_table_rows *)b->values;
    return a->has_table_rows && b->has_table_rows && first->indices == second->indices &&
           first->digest != second->digest;
}

/* Not the opposite of fd_same_value: a tensor that was not fingerprinted is neither. */
static inline bool fd_values_differ(const fd_access *a, const fd_access *b) {
    return a->layout->type_key != b->layout->type_key ||
           (fd_has_digest(a) && fd_has_digest(b) ? a->digest != b->digest
                                                 : fd_table_rows_differ(a, b));
}

static inline fd_kind fd_kind_of(const fd_node *node) { return node->op->site->kind; }
static inline const char *fd_name_of(const fd_node *node) { return node->op->site->name; }
static inline fd_rank_trace *fd_trace_of(const fd_node *node) { return node->graph->trace; }
static inline int fd_side_of(const fd_node *node) { return fd_trace_of(node)->run_view->side; }
static inline int64_t fd_rank_of(const fd_node *node) { return fd_trace_of(node)->process->rank; }
static inline bool fd_is_in_helper(const fd_node *node) {
    return fd_trace_of(node)->process->attempt == FD_HELPER_ATTEMPT;
}
static inline size_t fd_index_of(const fd_node *node) {
    return (size_t)(node - node->graph->nodes);
}

static inline fd_race_marks fd_race_marks_of(const fd_node *node) {
    return node->graph->race_marks ? node->graph->race_marks[fd_index_of(node)]
                                   : (fd_race_marks){0};
}

fd_race_marks *fd_edit_race_marks(const fd_node *node);

static inline bool fd_node_is(const fd_node *node, fd_op_class op_class) {
    return fd_has_class(&node->op->site->classes, op_class);
}

static inline bool fd_is_entry(const fd_node *node) {
    return fd_kind_of(node) == FD_ENTRY || fd_kind_of(node) == FD_FIRST_SEEN;
}

/* The op before or after it in its process, across steps; NULL at either end. */
fd_node *fd_previous_node(const fd_node *node);
fd_node *fd_next_node(const fd_node *node);

#endif
