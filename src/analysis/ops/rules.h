/* What the files of the walk offer one another. A function named fd_blame_... is a rule: it files a
 * candidate. In an array of two, the index is the side. */
#ifndef FD_ANALYSIS_OPS_RULES_H
#define FD_ANALYSIS_OPS_RULES_H

#include "analysis/ops/walk.h"
#include "base/assert.h"
#include "model/details.h"

/* walk.c */

/* Queues two writes that differ, unless the walk has been at both. */
void fd_follow(fd_walk *walk, fd_value *a, fd_value *b, fd_value *downstream);

/* The same, for a caller that knows their graphs and their error. */
static inline void fd_follow_measured(fd_walk *walk, fd_step_graph *const graphs[2], fd_pair writes,
                                      fd_value *downstream, double error) {
    if (fd_was_seen_in(graphs[0], writes.sides[0]) && fd_was_seen_in(graphs[1], writes.sides[1])) {
        return;
    }
    for (int side = 0; side < 2; side++) {
        __builtin_prefetch(writes.sides[side]);
        fd_set_seen_in(graphs[side], writes.sides[side]);
    }
    /* Keep the first path to this value: it is the shortest, and a second could close a loop. */
    fd_link *link = &fd_edit_links(graphs[0])[writes.sides[0] - graphs[0]->values];
    if (!link->downstream && writes.sides[0] != downstream) {
        link->downstream = downstream;
    }
    link->error = error;
    FD_PUSH(walk->scratch, walk->queue, writes);
}

/* Explains the queued writes, and those that they lead to. */
void fd_drain_queue(fd_walk *walk);
/* As fd_walk_end_step, but keeps what the step's other batches of ranks need. */
void fd_walk_end_batch(fd_walk *walk);
/* fd_relative_error, which the walk asks of the same two writes several times in a row. */
double fd_error_between(fd_walk *walk, fd_value *a, fd_value *b);

static inline bool fd_stops_at(const fd_walk *walk, fd_value *const values[2],
                               const fd_query *query) {
    return walk->stops_at && walk->stops_at(walk->stops_context, values, query);
}

/* Gives a candidate another explanation. */
void fd_retype(fd_candidate *candidate, fd_finding_type type, fd_details_copier *add_details);
/* A key is a hash of a kind and two numbers. See origins.c. */
void fd_add_key(fd_walk *walk, fd_candidate *candidate, const char *kind, uint64_t first,
                uint64_t second);
void fd_add_place_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node);
void fd_add_generator_key(fd_walk *walk, fd_candidate *candidate, const fd_node *draw);
/* These three add nothing where the two sides agree. */
void fd_add_dtype_key(fd_walk *walk, fd_candidate *candidate, fd_dtype a, fd_dtype b);
void fd_add_size_key(fd_walk *walk, fd_candidate *candidate, int64_t a, int64_t b);
void fd_add_layout_keys(fd_walk *walk, fd_candidate *candidate, const fd_layout *a,
                        const fd_layout *b);

/* The candidate in a form that outlives its graphs. */
fd_finding fd_finding_of(fd_walk *walk, const fd_candidate *candidate);
/* Attaches details that hold the candidate's side and tensors, for a copier to fill further. */
fd_op_details *fd_new_op_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);
/* The copier of a type whose wording needs only the two tensors. */
void fd_add_compared_tensors(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);

/* reads.c */

typedef struct fd_read_diff {
    bool differs;
    double error;            /* of the reads */
    bool error_is_whole;     /* it was measured on the very elements that were read */
    fd_candidate *unwritten; /* not filed yet: many ops take a buffer that they only partly read */
} fd_read_diff;

/* Finds why two reads differ, and if either has no digest, whether they do. */
fd_read_diff fd_explain_reads(fd_walk *walk, fd_value *a, fd_value *b, const fd_query *query);

typedef enum fd_descent { FD_DOES_NOT_DESCEND, FD_MAY_DESCEND, FD_DESCENDS } fd_descent;

/* Whether a value was computed from something that `ancestor` wrote. A long search gives up. */
fd_descent fd_descent_of(fd_walk *walk, fd_value *value, const fd_node *ancestor);

/* writes.c */

/* Finds why two ops that correspond wrote different values. */
void fd_explain_writes(fd_walk *walk, fd_value *a, fd_value *b);

static inline bool fd_generators_differ(const fd_op *a, const fd_op *b) {
    return a->extras->draw && b->extras->draw &&
           a->extras->draw->state_before != b->extras->draw->state_before;
}

/* An op with several results is blamed once, unless each has inputs of its own. */
static inline bool fd_take_turn_for_blame(fd_node *a, fd_node *b) {
    if (a->is_blamed && b->is_blamed) {
        return false;
    }
    a->is_blamed = b->is_blamed = !fd_is_list_op(a);
    return true;
}

/* plain.c */

/* For the nodes from `first` up to `end` of an aligned graph of run A that has its `plain`. Threads
 * may share a graph. */
void fd_find_plain_ops(fd_step_graph *graph, size_t first, size_t end);
/* If the two are plain, these do what fd_explain_reads and fd_explain_writes would, and return
 * true. */
bool fd_follow_plain_reads(fd_walk *walk, fd_value *a, fd_value *b, const fd_query *query,
                           fd_read_diff *diff);
bool fd_follow_plain_writes(fd_walk *walk, fd_value *const writes[2], const fd_query *query);
/* After the walk from two marks, keeps what the next step needs of the writes that they see. */
void fd_carry_writes(fd_walk *walk, const fd_pair *state);

/* arguments.c */

/* NULL if the two ops were given the same. It is not filed yet. */
fd_candidate *fd_argument_candidate(fd_walk *walk, fd_value *const writes[2],
                                    const fd_query *query);
/* If the candidate is in an optimizer whose settings differ, makes them its cause. */
void fd_retype_for_hyperparameters(fd_walk *walk, fd_candidate *candidate);

/* Whether only the learning rate differs, as a scheduler that watches a metric leaves it: no
 * schedule is attached, and one run has just changed the rate while the other has kept it. */
bool fd_is_sudden_rate_change(fd_walk *walk, const fd_candidate *candidate);
/* A quick test for the usual case. False only means that a closer look is needed. */
bool fd_have_same_scalars(const fd_op *a, const fd_op *b);
bool fd_inputs_agree(const fd_op *a, const fd_op *b);

static inline double fd_argument_number(const fd_argument *argument) {
    return argument->type == FD_REAL ? argument->real : (double)argument->integer;
}

/* operator.c */

void fd_blame_operator(fd_walk *walk, fd_value *const writes[2], const fd_query *query);
/* Whether a large error of this write would be a sign of anything. */
bool fd_may_jump(const fd_value *write);
/* For such a write, whose inputs differ: blames the op if it magnifies their error as it never did
 * before. */
void fd_check_jump(fd_walk *walk, fd_value *const writes[2], const fd_read_diff *inputs,
                   const fd_query *query);
/* Corrects the type of a candidate that lies at a kernel, or behind unseen work. */
void fd_retype_for_kernels(fd_walk *walk, fd_candidate *candidate);

/* lent.c */

/* Whether two reads that differ are of memory whose contents their kernel does not use. */
bool fd_is_lent(fd_walk *walk, fd_value *a, fd_value *b);

/* code_path.c */

/* The reads that a write was computed from. For a wait, these include what its launch read. */
fd_values fd_feeding_reads(fd_walk *walk, const fd_value *write);
/* `writes` feed the two reads, and have no counterparts that do. `error` is that of the reads. */
void fd_blame_code_path(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                        double error, const fd_query *query);
/* For a read with no counterpart: whether a differing value flows into it. The walk goes on there.
 */
bool fd_has_differing_source(fd_walk *walk, fd_value *read, const fd_query *query);

/* Walks on from the pairs that were in doubt, for want of a better explanation. */
void fd_follow_doubtful_pairs(fd_walk *walk);

/* views.c */

/* The two reads take different parts of what `writes` wrote. */
void fd_blame_view(fd_walk *walk, fd_value *const reads[2], fd_value *const writes[2],
                   const fd_query *query);

/* memory.c */

fd_candidate *fd_unwritten_candidate(fd_walk *walk, fd_value *const reads[2],
                                     const fd_value *allocation, const fd_query *query);
/* `side` is the one whose memory changed, or -1 if that is not known yet. */
void fd_blame_unseen_write(fd_walk *walk, fd_value *const reads[2], fd_value *const writes[2],
                           int side, const fd_query *query);
/* Returns false, and files nothing, if the op is in no race. */
bool fd_blame_race(fd_walk *walk, fd_node *node, const fd_query *query);

/* entries.c */

void fd_blame_entry(fd_walk *walk, fd_value *const values[2], const fd_query *query);
/* So that a checkpoint of this state, loaded much later, is not taken for another origin. */
void fd_remember_state(fd_walk *walk, const fd_pair *state);
/* Says that this state will soon be remembered, so that its place can be fetched meanwhile. */
void fd_expect_state(const fd_walk *walk, const fd_pair *state);
/* An earlier value of the same side that an entry repeats, as a checkpoint does; or NULL. */
fd_value *fd_earlier_copy(const fd_value *entry);

/* python_values.c */

/* Follows a candidate back through Python, and returns whether that explains it. */
bool fd_trace_through_python(fd_walk *walk, fd_candidate *candidate);

/* feedback.c */

/* Once the walk from the state is done, finds the candidates that follow from differing values
 * which went to Python, and walks on from those values. */
void fd_link_feedback(fd_walk *walk);

/* random.c */

/* The first draw that only one side made, if such draws are what displaced the generator. */
const fd_node *fd_first_extra_draw(const fd_candidate *candidate);

fd_candidate *fd_random_candidate(fd_walk *walk, fd_node *a, fd_node *b, const fd_query *query);
/* For a candidate at two entries: returns whether they are the states of a generator. */
bool fd_retype_for_generator_state(fd_walk *walk, fd_candidate *candidate);
void fd_add_loader_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node);
/* If the candidate is in a data loader that made a differing draw, blames that and returns true. */
bool fd_blame_loader_draw(fd_walk *walk, const fd_candidate *candidate);

/* collectives.c */

/* `results` are what two waits wrote. `parts` are reads of a part of them, or NULL for all. */
void fd_explain_collective(fd_walk *walk, fd_value *const results[2], fd_value *const parts[2],
                           const fd_query *query);

/* The queries about collectives whose members are too many to load at once. */
typedef struct fd_deferred_collectives {
    fd_arena arena;
    size_t most_members; /* of a collective that is explained at once */
    fd_map known;        /* the keys of the queries */
    FD_VECTOR(struct fd_deferred_query *) queries;
} fd_deferred_collectives;

/* Whether a trace of run A may be a member in any query from number `first` on. */
bool fd_has_deferred_queries(const fd_deferred_collectives *deferred, size_t first,
                             const fd_rank_trace *trace);
/* Walks on into what that trace contributed to them, and to any that this adds. */
void fd_explain_deferred(fd_walk *walk, size_t first, fd_rank_trace *trace);
/* Once every trace has been seen, files what the collectives themselves are to blame for. */
void fd_judge_deferred(fd_walk *walk);

#endif
