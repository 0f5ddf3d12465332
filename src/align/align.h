/* Which op, state and step of one side is which of the other. */
#ifndef FD_ALIGN_ALIGN_H
#define FD_ALIGN_ALIGN_H

#include "base/hash.h"
#include "graph/graph.h"

/* Hashes that say where in a program an op is, and are equal in two runs. They use the text of
 * source lines and never their numbers or paths, since the two runs are often two commits. */

typedef struct fd_site_keys {
    uint64_t name;   /* the op's */
    uint64_t line;   /* the innermost line outside PyTorch; a backward op's is its forward op's */
    uint64_t module; /* name, module and backward function */
    uint64_t near;   /* those and the line */
    uint64_t stack;  /* the whole stack alone */
    uint64_t full;   /* all of those, and the phase */
} fd_site_keys;

/* A wrapper or a new name gives one run's modules other paths. This gives them the keys, and their
 * state the names, that the other run has. Call it with run A's view, before any key is asked for.
 */
void fd_rename_modules(fd_arena *scratch, const fd_run_view *run_view);

/* Without the word that a wrapper puts before every name, as in "module.head.bias". */
static inline const char *fd_inner_path(const char *path) {
    const char *dot = strchr(path, '.');
    return dot ? dot + 1 : "";
}

static inline uint64_t fd_module_key(const fd_site *site) {
    return fd_mix(fd_hash_string(site->module), site->class_hash);
}

/* Ranks with the same sites and source files share one. */
typedef struct fd_key_table {
    uint64_t sources_key; /* a hash of those files */
    bool is_complete;     /* see fd_find_all_keys */
    const fd_site_keys *by_site[];
} fd_key_table;

/* The slow path of fd_keys_of. */
const fd_site_keys *fd_find_keys(fd_rank_trace *trace, const fd_site *site);
/* Afterwards, any thread may ask for the keys of the trace's ops that can have partners. */
void fd_find_all_keys(fd_rank_trace *trace);

static inline const fd_site_keys *fd_keys_of(const fd_node *node) {
    fd_rank_trace *trace = fd_trace_of(node);
    const fd_site_keys *keys =
        trace->key_table ? trace->key_table->by_site[node->op->site->index] : NULL;
    return keys ? keys : fd_find_keys(trace, node->op->site);
}

static inline bool fd_can_have_partner(const fd_site *site) {
    return site->kind != FD_MARK && site->kind != FD_VIEW && site->kind != FD_ALLOCATE;
}

/* Mixes an op's scalar arguments into a key. */
uint64_t fd_mix_arguments(uint64_t key, const fd_op *op);

/* Which op of one run is which op of the other. */

/* Of the same step in run A and run B, unless they are aligned already. */
void fd_align(fd_step_graph *const graphs[2]);

/* NULL if it ran on one side only. Views, allocations and marks have no partners.
 * It aligns the op's step the first time that it is asked about. */
fd_node *fd_partner(fd_node *node);

/* The same, but NULL too if the two are on different source lines. */
fd_node *fd_sure_partner(fd_node *node);

/* Which of its step's calls at its place the op is, from 1. */
uint32_t fd_call_number(fd_node *node);

/* How often the op's step runs that op on that line and in that module: in its own run, or in the
 * other. */
size_t fd_count_calls(const fd_node *node, bool in_other_run);

/* The partner's use of the same tensor, or NULL. */
fd_value *fd_counterpart(const fd_value *value);

/* The same step of the other run, or NULL. */
fd_step_graph *fd_partner_graph(const fd_step_graph *graph);

/* Which loss, gradient, parameter, buffer or optimizer state of one run is which of the other. */

typedef struct fd_pair {
    fd_value *sides[2];
} fd_pair;

typedef FD_VECTOR(fd_pair) fd_pairs;

typedef struct fd_state {
    fd_pairs pairs;
    bool has_unpaired_gradients; /* no optimizer names them, and each run has some that the other
                                    lacks */
    fd_values alone;             /* named state that the other run does not have */
} fd_state;

/* A bit for each role that counts as training state between these two processes. */
uint64_t fd_state_roles(const fd_process *a, const fd_process *b);

/* A tensor outside any module is named after its place in an optimizer's list, and run B may list
 * them in another order. This gives run B's the names of run A's that start from the same values.
 * Call it for a trace of run A, before any step is aligned. It may load a step of both. */
void fd_rename_listed_state(fd_arena *scratch, fd_rank_trace *trace);
/* Hashes of the name of marked state, and of its model's class, which are the same in both runs. */
uint64_t fd_state_name(const fd_node *mark);
uint64_t fd_state_owner(const fd_node *mark);

/* Losses come first. */
fd_state fd_pair_state(fd_arena *arena, fd_step_graph *const graphs[2], uint64_t roles);

/* The tensors that a step marks with a role. */
fd_values fd_marked(fd_arena *arena, const fd_step_graph *graph, fd_role role);

/* Moves the values that have equal keys from `unpaired` to `pairs`, each in its order. */
void fd_take_pairs(fd_arena *arena, fd_values unpaired[2], uint64_t *const keys[2],
                   fd_pairs *pairs);

/* For a parameter that only its own run has marked: the other run's last use of the same tensor in
 * that step, if that run leaves it alone and this one changes it. Else NULL. */
fd_value *fd_untrained_counterpart(const fd_value *parameter);

/* Which saved, read-out, watched or final tensor of one run is which of the other. */

typedef struct fd_results {
    fd_pairs pairs;
    fd_pairs guessed; /* they differ, and one run has more of their kind than the other */
    fd_values lone_watched;
} fd_results;

fd_results fd_pair_results(fd_arena *arena, fd_step_graph *const graphs[2]);

/* Finds a value again after its step was dropped from memory. */
typedef struct fd_value_address {
    int64_t step;
    size_t index;
} fd_value_address;

typedef struct fd_address_pair {
    fd_value_address sides[2];
} fd_address_pair;

typedef struct fd_final_state {
    FD_VECTOR(fd_address_pair) doubtful; /* they differ, or have no fingerprint */
    bool is_complete;                    /* every step that has final state could be loaded */
} fd_final_state;

/* Of a trace of run A and its partner, from `first_step` on. It drops graphs as it goes. */
fd_final_state fd_pair_final_state(fd_arena *arena, fd_rank_trace *trace, int64_t first_step);

/* A process that resumes from a checkpoint counts its steps from 0 again. */

/* The step that marks initial parameters first, or NULL. */
const fd_step_entry *fd_first_optimizer_step(const fd_process *process);

typedef struct fd_offset {
    int64_t steps;
    bool is_guess; /* several steps start from those parameters, and no value tells them apart */
} fd_offset;

/* The step of `whole` that starts from the parameters that `resumed` starts from, less the first
 * step of `resumed`; 0 if there is none. Neither run view may be shifted yet. */
fd_offset fd_find_offset(fd_arena *scratch, fd_rank_trace *whole, fd_rank_trace *resumed);
/* For runs that end no step: whether `resumed` starts by loading what `whole` computes in training.
 */
bool fd_resumes_within(fd_arena *scratch, const fd_step_graph *resumed, const fd_step_graph *whole);

/* The names of the optimizer state, or the buffers, that its partner had before `step` and that
 * `resumed` did not start with. */
fd_strings fd_unrestored_state(fd_arena *arena, fd_rank_trace *resumed, int64_t step, fd_role role);

#endif
