/* Tells rounding from a fault, with no tolerance to choose.
 *
 * Two runs that compute the same mathematics in another order differ everywhere, but in a telling
 * way: the error grows slowly from one boundary to the next, and has no direction. A fault makes it
 * jump, or moves a norm by more than an error of that size can. So each boundary is judged against
 * the errors before it, and never against a fixed number. Each step goes through:
 *
 *   liveness.c   leaves out what reaches no result, such as an evaluation
 *   boundaries/  names, gathers and measures the boundaries
 *   arguments.c  finds ops that take matching tensors and another scalar, however small the effect
 *   attention.c  does so for the scale of a fused attention against a written one
 *   flips.c      finds where rounding has flipped a ReLU or a top-k, which explains a jump
 *   judge.c      tests each boundary with deviation.c
 *   origins.c    has those that fail diagnosed, unless spread.c shows them to follow from another
 *   updates.c    tests what the optimizer added to each parameter
 *   results.c    tests what is saved, read out or watched
 *
 * kinds.c then combines that with what the op walk has found. */
#ifndef FD_ANALYSIS_ROUNDING_ROUNDING_H
#define FD_ANALYSIS_ROUNDING_ROUNDING_H

#include "align/align.h"
#include "analysis/boundaries/producers.h"

typedef FD_VECTOR(fd_node *) fd_nodes;

/* The largest deviations that rounding has been seen to cause. */
typedef struct fd_noise_level {
    double error;
    double gain; /* the magnitude of the log of the ratio of two norms */
} fd_noise_level;

/* Rounding has changed what a discontinuous op chose. */
typedef struct fd_flip {
    const fd_node *node; /* the first, in either run; NULL if none has */
    double error;        /* the most that this explains */
} fd_flip;

/* A site has run in a step that passed: on one side alone, or with its like on the other. */
enum { FD_CLEARED_ALONE = 1, FD_CLEARED_IN_BOTH = 2 };

/* What a parameter's updates are made of. */
typedef struct fd_update_input {
    double error; /* the largest so far of its gradient and its moments; NaN if it has had none */
    bool is_adaptive;
} fd_update_input;

typedef struct fd_rounding_judge {
    fd_layout_comparison *comparison;
    fd_noise_level forward; /* in the steps so far */
    fd_noise_level backward;
    double weight_error; /* the largest of any matrix after the last step */
    double vector_gap;   /* the largest root mean square of the difference of any bias */
    fd_map vector_gaps;  /* the same by module; indices into `gaps`, from 1 */
    FD_VECTOR(double) gaps;
    fd_map known_parameters; /* by name; indices into `parameters`, from 1 */
    FD_VECTOR(struct fd_parameter_sketches) parameters;
    fd_map known_inputs; /* likewise, into `update_inputs` */
    FD_VECTOR(fd_update_input) update_inputs;
    fd_map origin_keys;   /* the lines and constants of faults: indices of findings, from 1 */
    fd_map cleared_sites; /* by fd_site_key, and by fd_known_op_key */
    fd_map faulty_ops;    /* by fd_op_key: indices of findings, from 1 */
    /* Of the last two steps, the latest first: the digests of state that has passed, in pairs. */
    fd_map state_pairs[2];
    size_t result_finding;     /* the index, from 1, of the finding about a result; or 0 */
    bool results_differ;       /* in their bits */
    size_t points_before_step; /* how many of the report's */
    bool keeps_points;         /* those of the last step */
    bool has_compared;
    bool has_fault;
    int64_t fault_step;    /* of the first; INT64_MAX until then */
    double rounding_error; /* the largest in forward up to there, and at least the floor */
    bool starts_apart;     /* in their weights or their data, so that anything may follow */
    bool python_has_read;  /* a value that a fault may have reached */
    int jumps_tried;
    bool has_rounding;      /* a boundary has passed with an error, before any fault */
    bool has_doubt;         /* a finding is undecided */
    bool has_split_batches; /* otherwise, in any step */
    bool settings_differ;
    bool has_odd_losses;   /* they have differed in a step whose gradients agree */
    int64_t cleared_until; /* the last step in which every boundary passed */

    /* These last for one step. */
    int64_t step;
    fd_nodes live[2]; /* the ops that reach a result, of all ranks, in order */
    double floor;     /* the error of one rounding in the step's shortest dtype */
    bool splits_batch_otherwise;
    fd_flip forward_flip;
    fd_flip backward_flip;
    const fd_node *seen_flip; /* the first op whose indices or mask differ, or NULL */
    double flipped_choices;   /* how many of them */
    double all_choices;
    FD_VECTOR(double) rescalings; /* see fd_find_rescalings */
    fd_nodes other_arguments;     /* pairs of ops, side 0 first */
} fd_rounding_judge;

static inline uint64_t fd_site_key(int side, const fd_site *site) {
    return fd_mix((uintptr_t)site, (uint64_t)side);
}

static inline uint64_t fd_known_op_key(const fd_node *node) {
    return fd_mix_arguments(fd_site_key(fd_side_of(node), node->op->site), node->op);
}

static inline uint64_t fd_op_key(int side, int64_t rank, uint64_t serial) {
    return fd_mix(fd_mix(serial, (uint64_t)rank), (uint64_t)side);
}

static inline uint64_t fd_constants_key(const char *const values[2]) {
    return fd_mix(fd_hash_string(values[0]), fd_hash_string(values[1]));
}

static inline void fd_note_fault(fd_rounding_judge *judge) {
    judge->fault_step = judge->has_fault ? judge->fault_step : judge->step;
    judge->has_fault = true;
}

/* If either key is an earlier fault's, counts one more place for it and returns its index, from 1.
 * Else 0. */
static inline size_t fd_count_repeat(const fd_rounding_judge *judge, const uint64_t keys[2]) {
    uint64_t number = fd_map_get(&judge->origin_keys, keys[0]);
    number = number ? number : fd_map_get(&judge->origin_keys, keys[1]);
    if (number) {
        judge->comparison->analysis->report->findings.items[number - 1].repeats++;
    }
    return number;
}

/* liveness.c: fills `live` and `floor`, and the comparison's `unused`. */
void fd_find_live_ops(fd_rounding_judge *judge);

/* arguments.c: fills `other_arguments`, and adds a finding for each new one. */
void fd_find_other_arguments(fd_rounding_judge *judge);

/* For another number in a step after the first fault's, which a scheduler may have chosen. */
void fd_doubt_if_read(const fd_rounding_judge *judge, fd_finding *finding);
void fd_add_argument_finding(fd_rounding_judge *judge, fd_finding_type type,
                             fd_node *const nodes[2], const char *name,
                             const char *const values[2]);
/* attention.c */
void fd_find_other_attention_scales(fd_rounding_judge *judge);

/* Fills `rescalings` with the gain, from side 0 to side 1, of each op that only scales a tensor by
 * a little, and that the other run lacks. */
void fd_find_rescalings(fd_rounding_judge *judge);

/* flips.c */
void fd_find_flips(fd_rounding_judge *judge);
/* Once the step has passed, so that no fault has changed the choices. */
void fd_report_flip(const fd_rounding_judge *judge);

/* updates.c */

/* Before the step is judged: notes the parameters that it starts from. */
void fd_note_initial_parameters(fd_rounding_judge *judge, const fd_boundaries *all);
/* How many times larger the difference of a parameter's updates is than rounding explains; 0 if
 * that cannot be told. `gradient_error` is the largest of its gradient and its optimizer state. */
double fd_update_score(const fd_rounding_judge *judge, const fd_boundary *parameter,
                       double gradient_error, bool is_adaptive);
/* After it is judged: notes the parameters that it leaves. */
void fd_note_parameters(fd_rounding_judge *judge, const fd_boundaries *all);
/* The root mean square of the difference of the module's biases, or 0. */
double fd_vector_gap(const fd_rounding_judge *judge, const char *module);

/* results.c */

/* After a step is judged: notes the state that a result may be a copy of. */
void fd_note_state_digests(fd_rounding_judge *judge, const fd_boundaries *all);
void fd_judge_results(fd_rounding_judge *judge, int64_t step);
void fd_judge_final_state(fd_rounding_judge *judge);

/* judge.c */
void fd_judge_rounding(fd_rounding_judge *judge, const fd_boundaries *all);

/* kinds.c: gives the op walk's findings their kinds, and merges them with the report's own. */
void fd_merge_op_findings(const fd_rounding_judge *judge, const fd_report *by_ops);

#endif
