/* The search for origins.
 *
 * It starts from the training state that differs, and walks back through both runs at once, along
 * the values that differ. So a difference that reaches nothing is never met. Where the walk finds
 * something that a difference could be born of, a rule files a candidate. origins.c groups the
 * candidates into findings, and the rule that filed a finding's earliest candidate puts it into
 * words. */
#ifndef FD_ANALYSIS_OPS_WALK_H
#define FD_ANALYSIS_OPS_WALK_H

#include <math.h>

#include "align/keys.h"
#include "align/pair.h"
#include "base/hash.h"
#include "base/text.h"
#include "graph/dataflow.h"
#include "graph/relative_error.h"
#include "model/location.h"
#include "model/parts/details_ops.h"
#include "model/report.h"
#include "trace/describe.h"

typedef enum fd_candidate_status {
    FD_INDEPENDENT, /* an origin, whatever else differs */
    FD_DEPENDENT,   /* what flows into it differs, and may be all that there is to it */
    FD_DERIVED,     /* it was traced through Python to another difference */
    FD_BLIND        /* the walk can see no further */
} fd_candidate_status;

typedef FD_VECTOR(uint64_t) fd_keys;
typedef struct fd_walk fd_walk;
typedef struct fd_candidate fd_candidate;

typedef FD_VECTOR(fd_candidate *) fd_candidates;

/* Copies what the wording of the candidate's type needs into the finding: its details, notes and
 * related ops. It runs only for the few candidates that become findings, and decides nothing. */
typedef void fd_details_copier(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);

/* A rule that has more to hand over makes this the first member of a struct of its own. */
struct fd_candidate {
    fd_finding_type type;
    fd_cause cause;                 /* that of its type */
    fd_details_copier *add_details; /* or NULL */
    fd_candidate_status status;
    fd_confidence confidence;
    bool is_certain;     /* it is not to be explained away by a value that passed through Python */
    bool steers_call;    /* a flag, such as `training`, that also decides which ops a module runs */
    bool rests_on_size;  /* what flows in differs too, by much less */
    fd_node *nodes[2];   /* either may be NULL */
    fd_value *values[2]; /* what differs there, if it is a tensor */
    fd_value *downstream;
    double error;
    int64_t step;
    fd_keys keys; /* candidates that share a key are one origin */
    fd_keys
        lasting_keys; /* those by which later candidates follow from what this one follows from */
    /* For `add_details`. */
    int side;
    uint32_t slot;
    const fd_value *evidence[2];
    fd_node *launch;
    const fd_argument *arguments[2];
};

typedef struct fd_query fd_query;

struct fd_walk {
    fd_arena *arena;  /* lasts as long as the comparison */
    fd_arena scratch; /* lasts for one step */
    fd_report *report;
    fd_flow flow;
    fd_pairs queue;
    fd_candidates candidates;
    fd_map memo;                 /* what this step has already worked out, or been through */
    FD_VECTOR(fd_pairs) escapes; /* those that differ, for each step that was asked about */
    fd_map amplification; /* by site: the most that it has magnified an error, and how often */
    fd_map past_state[2]; /* the contents of state that differed: the latest, and those before */
    fd_map reordered;     /* sites */
    struct fd_postponed *postponed; /* while ranks take turns */
    fd_pair measured;
    double measured_error;
    uint64_t stamp;
    /* The first step that differs has more losses in one run, which changes sizes and divisors
     * alike. */
    bool splits_batches_otherwise;
    /* If it is set, the walk does not look behind values for which it returns true. */
    bool (*stops_at)(void *context, fd_value *const values[2], const fd_query *why);
    void *stops_context;
};

/* Why two reads are being explained. */
struct fd_query {
    fd_value *downstream; /* the write, or the state, that they feed */
    double effect;        /* its relative error */
    bool is_sole;         /* no other input of it differs */
};

typedef struct fd_answer {
    bool differs;
    double error;            /* of the reads */
    bool error_is_whole;     /* it was measured on the very elements that were read */
    fd_candidate *unwritten; /* not filed yet: many ops take a buffer that they only partly read */
} fd_answer;

/* walk.c */
void fd_walk_from(fd_walk *walk, const fd_pair *state);
/* Follows all the writes that have been found to differ. */
void fd_walk_on(fd_walk *walk);
/* Both free the scratch memory, and the candidates with it. */
void fd_walk_end_turn(fd_walk *walk);
void fd_walk_end_step(fd_walk *walk);
/* fd_relative_error for two writes, of which the walk asks it several times in a row. */
double fd_error_between(fd_walk *walk, fd_value *a, fd_value *b);
void fd_follow(fd_walk *walk, fd_value *a, fd_value *b, fd_value *downstream);

/* Either node may be NULL. The candidate is not filed yet. */
fd_candidate *fd_make_candidate(fd_walk *walk, fd_finding_type type, fd_node *a, fd_node *b,
                                const fd_query *why);
/* Looks for a better explanation, in kernels, the optimizer's settings and Python, and files it. */
void fd_add_candidate(fd_walk *walk, fd_candidate *candidate);
/* Files a candidate whose explanation is final. */
void fd_add_final_candidate(fd_walk *walk, fd_candidate *candidate);

/* To judge a part of the walk by itself, take the earlier candidates out, walk, take the new ones
 * out, and restore the earlier ones and then those of the new that are to stay. */
fd_candidates fd_take_candidates(fd_walk *walk);
/* Appends them, as they are, to the walk's. */
void fd_restore_candidates(fd_walk *walk, const fd_candidates *candidates);
static inline bool fd_walk_has_candidates(const fd_walk *walk) { return walk->candidates.count; }

void fd_add_key(fd_walk *walk, fd_candidate *candidate, const char *kind, uint64_t first,
                uint64_t second);
void fd_add_place_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node);
void fd_add_generator_key(fd_walk *walk, fd_candidate *candidate, const fd_node *draw);
void fd_add_dtype_key(fd_walk *walk, fd_candidate *candidate, fd_dtype a, fd_dtype b);
void fd_add_layout_keys(fd_walk *walk, fd_candidate *candidate, const fd_layout *a,
                        const fd_layout *b);
void fd_add_size_key(fd_walk *walk, fd_candidate *candidate, int64_t a, int64_t b);

static inline bool fd_stops_at(const fd_walk *walk, fd_value *const values[2],
                               const fd_query *why) {
    return walk->stops_at && walk->stops_at(walk->stops_context, values, why);
}

static inline fd_node *fd_candidate_node(const fd_candidate *candidate) {
    return candidate->nodes[0] ? candidate->nodes[0] : candidate->nodes[1];
}

/* Gives a candidate another explanation. */
void fd_retype(fd_candidate *candidate, fd_finding_type type, fd_details_copier *add_details);
/* Attaches details that hold the candidate's side and tensors, for a copier to fill further. */
fd_op_details *fd_new_op_details(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);
/* The copier of a type whose wording needs only the two tensors. */
void fd_add_compared_tensors(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);
/* Whether an op has NaN or Inf among the scalars of one parameter. */
bool fd_slot_is_not_finite(const fd_op *op, uint32_t slot);

fd_finding fd_finding_of(fd_walk *walk, const fd_candidate *candidate);

/* reads.c: why two reads differ. If either has no digest, whether they do. */
fd_answer fd_explain_reads(fd_walk *walk, fd_value *a, fd_value *b, const fd_query *why);

/* operator.c: corrects the type of a candidate that lies at a kernel, or behind unseen work. */
void fd_mind_kernels(fd_walk *walk, fd_candidate *candidate);

/* writes.c: why two ops that correspond wrote different values. */
void fd_explain_writes(fd_walk *walk, fd_value *a, fd_value *b);

/* arguments.c: NULL if the two ops were told the same. */
fd_candidate *fd_argument_candidate(fd_walk *walk, fd_value *const writes[2], const fd_query *why);

/* hyperparameters.c: if the candidate is in an optimizer whose settings differ, makes them its
 * cause. */
void fd_blame_hyperparameters(fd_walk *walk, fd_candidate *candidate);

/* lists.c: returns true if the two ops' inputs are in another order, and so cannot be paired. */
bool fd_blame_order(fd_walk *walk, fd_value *const writes[2], const fd_values inputs[2],
                    const fd_query *why);

/* operator.c */
void fd_blame_operator(fd_walk *walk, fd_value *const writes[2], const fd_query *why);
void fd_check_jump(fd_walk *walk, fd_value *const writes[2], const fd_answer *inputs,
                   const fd_query *why);

/* one_sided.c: `writes` feed the two reads, and have no counterparts that do. */
void fd_blame_code_path(fd_walk *walk, fd_value *const reads[2], const fd_values writes[2],
                        double error, const fd_query *why);

/* views.c: the two reads take different parts of data that agrees. */
void fd_blame_view(fd_walk *walk, fd_value *const reads[2], fd_value *const writes[2],
                   const fd_query *why);

/* memory.c */
fd_candidate *fd_unwritten_candidate(fd_walk *walk, fd_value *const reads[2],
                                     const fd_value *allocation, const fd_query *why);
/* `side` is the run whose memory changed, or -1 if that is not known yet. */
void fd_blame_unseen_write(fd_walk *walk, fd_value *const reads[2], fd_value *const writes[2],
                           int side, const fd_query *why);

/* entries.c */
void fd_blame_entry(fd_walk *walk, fd_value *const values[2], const fd_query *why);
void fd_blame_nothing(fd_walk *walk, fd_value *const values[2], const fd_query *why);
/* So that a checkpoint of this state, loaded much later, is not taken for another origin. */
void fd_remember_state(fd_walk *walk, const fd_pair *state);
/* An earlier value of the same run that an entry repeats, as a checkpoint does; or NULL. */
fd_value *fd_earlier_twin(const fd_value *entry);

/* escapes.c: follows a candidate back through Python, and returns whether that explains it. */
bool fd_trace_through_python(fd_walk *walk, fd_candidate *candidate);

/* random.c */
fd_candidate *fd_random_candidate(fd_walk *walk, fd_node *a, fd_node *b, const fd_query *why);
void fd_add_loader_keys(fd_walk *walk, fd_candidate *candidate, const fd_node *node);
/* Files the differing draw of the candidate's data loader instead, if there is one. */
bool fd_charge_to_loader(fd_walk *walk, const fd_candidate *candidate);

/* collectives.c: `parts` are reads of part of the waits' results, or NULL for all of them. */
void fd_cross_collective(fd_walk *walk, fd_value *const results[2], fd_value *const parts[2],
                         const fd_query *why);

/* race_candidate.c: files a candidate, and returns true, if the op or the launch is in a race. */
bool fd_blame_race(fd_walk *walk, fd_node *node, const fd_query *why);

#endif
