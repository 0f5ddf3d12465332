/* The walk: the search for the origins of a difference.
 *
 * It starts from the training state that differs, and goes back through both sides at once, along
 * the values that differ. So a difference that reaches no state is never met. It alternates between
 * two questions: why two reads differ (reads.c), and why two writes do (writes.c). Where the answer
 * is not just "because something earlier differs", a rule files a candidate. origins.c groups the
 * candidates, and the earliest of each group becomes a finding.
 *
 * Take two runs of this step, with p = 0.1 in one and 0.2 in the other:
 *
 *     h = linear(x, w)
 *     d = dropout(h, p)
 *     loss = mean(d)
 *
 * 1. The marks of `loss` differ. They read what the two `mean` ops wrote, which differs, so that
 *    pair of writes is queued.
 * 2. The `mean` ops have the same arguments, and an input that differs: they only pass the
 *    difference on. Their reads of `d` lead to the writes of `dropout`.
 * 3. `dropout` reads the same `h` on both sides, so the walk never gets to `linear`. Its `p`
 *    differs, which makes a candidate of type FD_OTHER_ARGUMENT. As its inputs agree, that is
 *    FD_INDEPENDENT.
 * 4. The next step finds `p` again. That candidate has the same source line among its keys, and so
 *    counts as a repeat of the same origin.
 *
 * A new cause takes a rule (see rules.h), a row in model/finding_types.def and its wording. */
#ifndef FD_ANALYSIS_OPS_WALK_H
#define FD_ANALYSIS_OPS_WALK_H

#include <math.h>

#include "align/align.h"
#include "base/hash.h"
#include "base/text.h"
#include "graph/dataflow.h"
#include "graph/relative_error.h"
#include "model/location.h"
#include "model/report.h"
#include "trace/describe.h"

typedef enum fd_candidate_status {
    FD_INDEPENDENT, /* an origin, whatever else differs */
    FD_DEPENDENT,   /* its inputs differ, which may be all that there is to it */
    FD_DERIVED,     /* it follows from another difference, such as one that went through Python */
    FD_UNTRACEABLE  /* the traces do not show what lies behind it */
} fd_candidate_status;

typedef FD_VECTOR(uint64_t) fd_keys;
typedef struct fd_walk fd_walk;
typedef struct fd_candidate fd_candidate;
typedef FD_VECTOR(fd_candidate *) fd_candidates;

/* Copies what the wording of the candidate's type needs into the finding: its details, notes and
 * related ops. It runs only for the few candidates that become findings, so it may be slow. */
typedef void fd_details_copier(fd_walk *walk, const fd_candidate *candidate, fd_finding *finding);

/* A place where a difference may be born. A rule that has more to hand over makes this the first
 * member of a struct of its own. */
struct fd_candidate {
    fd_finding_type type;
    fd_cause cause;                 /* that of its type */
    fd_details_copier *add_details; /* or NULL */
    fd_candidate_status status;
    fd_confidence confidence;
    bool is_certain;    /* no value that went through Python can explain it away */
    bool selects_ops;   /* a flag, such as `training`, that also decides which ops a module runs */
    bool rests_on_size; /* its inputs differ too, by much less */
    bool is_behind_doubtful_pair;
    fd_node *nodes[2];    /* one of them may be NULL */
    fd_value *values[2];  /* what differs there, if it is a tensor */
    fd_value *downstream; /* the next value on the way to training state */
    double error;
    int64_t step;
    fd_keys keys; /* candidates that share a key are one origin */
    /* Some of those keys. If this candidate is derived, so is any later one that has one of them.
     */
    fd_keys derived_keys;
    /* Python reads of differing values; see feedback.c. */
    const fd_node *comes_after;  /* one that it follows from, if it is derived, or else may */
    const fd_node *goes_through; /* one that is its only way to training state */

    /* These mean what the type's rule says. */
    int side;
    uint32_t slot; /* of the parameter that differs */
    const fd_argument *arguments[2];
    const fd_value *evidence[2];
    fd_node *racing_op;
    uint64_t settings_key; /* of the names of the optimizer's settings that differ */
};

/* What the two values that are being explained lead to. */
typedef struct fd_query {
    fd_value *downstream; /* the write, or the state, that they feed */
    double effect;        /* its relative error */
    bool is_sole;         /* no other input of it differs */
} fd_query;

/* Two writes that only the alignment pairs, and of which only one feeds `downstream`. */
typedef struct fd_doubtful_pair {
    fd_pair writes;
    fd_value *downstream;
} fd_doubtful_pair;

struct fd_walk {
    /* These last as long as the comparison. */
    fd_arena *arena;
    fd_report *report;
    fd_map amplification;   /* by site: the most that it has magnified an error, and how often */
    fd_map past_state[2];   /* the contents of state that differed: the latest, and those before */
    fd_map reordered;       /* the sites whose lists or operands were seen in another order */
    fd_map lent;            /* the arguments of kernels that have proved to be no inputs */
    fd_map feedback_places; /* see feedback.c */
    uint32_t stamp : 31;    /* the last that a search has marked nodes with */

    /* These last for a step. */
    struct fd_deferred_collectives *deferred; /* NULL unless its ranks are searched in batches */
    /* In the first step that differs, one run has more losses: it accumulates over other
     * micro-batches, which changes sizes and divisors alike. */
    bool accumulation_differs;
    bool met_light_rank; /* a difference came from a rank that has no ops */

    /* These last for a step, or for one batch of its ranks. */
    fd_arena *scratch;
    fd_flow flow;
    fd_pairs queue; /* of writes that differ, and are yet to be explained */
    fd_candidates candidates;
    bool defers_doubtful_pairs; /* else they are followed like any other */
    FD_VECTOR(fd_doubtful_pair) doubtful_pairs;
    fd_map memo;                      /* what has already been worked out, or visited */
    FD_VECTOR(fd_pairs) python_reads; /* see python_values.c; `memo` has each step's index */
    struct fd_feedback *feedback;     /* see feedback.c */
    fd_pair measured;                 /* the last two writes whose error was measured */
    double measured_error;
    /* If it is set, the walk does not look behind values for which it returns true. */
    bool (*stops_at)(void *context, fd_value *const values[2], const fd_query *query);
    void *stops_context;
};

fd_walk fd_new_walk(fd_arena *arena, fd_arena *scratch, fd_report *report);
/* Walks back from two values that differ, and files the candidates that it finds. */
void fd_walk_from(fd_walk *walk, const fd_pair *state);
/* Frees the scratch memory, and the candidates with it. */
void fd_walk_end_step(fd_walk *walk);

/* One of the nodes may be NULL. The candidate is not filed yet. */
fd_candidate *fd_new_candidate(fd_walk *walk, fd_finding_type type, fd_node *a, fd_node *b,
                               const fd_query *query);
/* Looks for a better explanation, in kernels, the optimizer's settings and Python, and files it. */
void fd_add_candidate(fd_walk *walk, fd_candidate *candidate);
/* Files a candidate whose explanation is final. */
void fd_add_final_candidate(fd_walk *walk, fd_candidate *candidate);
/* Files a candidate which says only that the two values cannot be followed further. */
void fd_add_dead_end(fd_walk *walk, fd_value *const values[2], const fd_query *query);

/* To judge a part of the walk by itself, take the earlier candidates out, walk, take the new ones
 * out, and restore the earlier ones and then those of the new that are to stay. */
fd_candidates fd_take_candidates(fd_walk *walk);
/* Appends them, as they are, to the walk's. */
void fd_restore_candidates(fd_walk *walk, const fd_candidates *candidates);

static inline bool fd_walk_has_candidates(const fd_walk *walk) { return walk->candidates.count; }

static inline fd_node *fd_candidate_node(const fd_candidate *candidate) {
    return candidate->nodes[0] ? candidate->nodes[0] : candidate->nodes[1];
}

#endif
