/* Compares the same tokens, however they were batched. Side 0 is the sampler and side 1 the
 * trainer or, for `diff`, they are the two runs.
 *
 *   passes.c       finds each pass of a model over some tokens: its cache, weights and temperature
 *   sequences.c    joins passes into sequences, and lines up those of the two sides
 *   served.c       finds a sequence among the passes of a server, which cannot be joined alone
 *   layers.c       finds which module's output on one side is which on the other
 *   weights.c      finds of which step each of the sampler's weights is
 *   judge.c        measures each token at each layer, and finds the first that jumps
 *   causes.c       says why it does
 *   token_map.c    samples what the page draws
 *
 * comparer.c takes one run through these, and by_token.c a step of two. */
#ifndef FD_ANALYSIS_ROLLOUTS_ROLLOUTS_H
#define FD_ANALYSIS_ROLLOUTS_ROLLOUTS_H

#include <math.h>

#include "analysis/analysis.h"
#include "base/text.h"
#include "graph/dataflow.h"
#include "model/location.h"
#include "model/tokens.h"
#include "trace/describe.h"
#include "trace/reader.h"
#include "trace/rows.h"

/* Passes and sequences outlive the loaded steps, so they name ops by serial number; 0 is none. */

enum { FD_WEIGHT_KEYS = 5, FD_MOST_TEMPERATURES = 3 };

/* A tensor that a pass reads, and that was computed from no token. */
typedef struct fd_weight {
    const fd_site *reader;
    uint64_t storage;
    uint64_t read;
    uint64_t write;
    uint64_t keys[FD_WEIGHT_KEYS]; /* of its value, and of what that was copied or cast from */
    uint64_t replaced_key;         /* of what a copy had put there before the last write */
    int64_t elements;
    fd_dtype dtype;
    bool is_part;               /* of a fused weight, into which it was copied */
    fd_fingerprint fingerprint; /* of the write; without statistics if there is none */
} fd_weight;

typedef FD_VECTOR(const fd_weight *) fd_weights;

/* What a pass's logits are multiplied by before a softmax. */
typedef struct fd_temperature {
    double factor;
    double inner; /* a further one, by which the model itself has scaled its head's output */
    uint64_t op;  /* the one that scales them, or else the softmax */
} fd_temperature;

/* One that is not known may be any. A fused loss applies both factors at once. */
static inline bool fd_is_other_temperature(const fd_temperature *a, const fd_temperature *b) {
    const double ratio = a->factor / b->factor;
    return fabs(ratio - 1) > FD_SAME_TEMPERATURE &&
           fabs(ratio * a->inner / b->inner - 1) > FD_SAME_TEMPERATURE;
}

typedef struct fd_temperatures {
    fd_temperature items[FD_MOST_TEMPERATURES];
    size_t count;
} fd_temperatures;

/* One call of a model on some tokens. */
typedef struct fd_pass {
    struct fd_pass_finder *finder;
    const fd_site *lookup;
    size_t number; /* within its process */
    int64_t step;
    int64_t time;
    uint64_t first; /* the lookup */
    uint64_t first_output;
    uint64_t last; /* the last output that has rows */
    fd_rows tokens;
    uint64_t model; /* counts its process's embedding tables */
    size_t output_count;
    const fd_weights *weights;
    uint64_t dropout;
    bool samples; /* a token was drawn from its logits, or fed to another pass */
    bool has_logits;
    fd_temperatures drawn;  /* on the way to a draw */
    fd_temperatures scored; /* on the way to a loss */

    struct fd_pass *cached; /* the latest pass whose results it reads */
    bool joins_cache;       /* it appends to them, so they are no reused buffer */
    uint64_t cache_edit;    /* an op between the two that changed them */
    bool cache_was_moved;
    uint32_t continuations;
    FD_VECTOR(struct fd_segment *) segments;

    struct fd_pass_rows *rows; /* for one comparison; see layers.c */
    uint64_t rows_stamp;
} fd_pass;

typedef FD_VECTOR(fd_pass *) fd_passes;

static inline bool fd_has_gradients(const fd_pass *pass) {
    return pass->lookup->traits & FD_GRAD_ENABLED;
}

/* A server puts the tokens of all its requests in one row. */
static inline bool fd_is_flat_batch(const fd_pass *pass) {
    return (pass->tokens.flags & FD_IS_FLAT) && (pass->tokens.flags & FD_HAS_POSITIONS) &&
           !fd_has_gradients(pass);
}

/* passes.c. Start one as `{.arena = ..., .trace = ...}`, and give it the steps in order. */

typedef struct fd_pass_finder {
    fd_arena *arena;
    fd_rank_trace *trace;
    fd_passes passes;
    fd_map sources; /* by storage: the latest pass that it was computed from, from 1 */
    fd_map edits;   /* by storage: twice the op that changed it between passes, plus 1 if moved */
    fd_map tables;
    fd_map names; /* by storage: indices into `name_list`, from 1 */
    fd_strings name_list;
    fd_map known_weights; /* indices into `weights`, from 1 */
    fd_weights weights;
    bool has_lookup_without_tokens;
} fd_pass_finder;

void fd_find_passes(fd_pass_finder *finder, fd_arena *scratch, fd_step_graph *graph);
/* NULL if no mark has named it. */
const char *fd_weight_name(const fd_pass *pass, const fd_weight *weight);

static inline fd_node *fd_node_in(const fd_pass *pass, uint64_t serial) {
    return serial ? fd_load_node(pass->finder->trace, serial) : NULL;
}

/* sequences.c */

typedef struct fd_token_place {
    fd_pass *pass;
    uint32_t index;
    uint32_t position; /* as given, or else its column after the cache */
    bool is_padding;   /* by its looks, in a pass that was given no mask */
    bool is_doubtful;  /* it may be another request's */
    bool is_matched;
} fd_token_place;

#define FD_SHARE_TOKEN_KEY \
    "Give FIRSTDIFF_TOKEN_KEY the same secret value on every machine, and record again."

/* If so, their equal tokens cannot be recognised. */
static inline bool fd_have_other_token_keys(const fd_rank_trace *a, const fd_rank_trace *b) {
    const char *checks[] = {fd_fact_at(&a->process->facts, FD_TOKEN_CHECK_FACT, INT64_MAX),
                            fd_fact_at(&b->process->facts, FD_TOKEN_CHECK_FACT, INT64_MAX)};
    return checks[0] && checks[1] && !fd_equal(checks[0], checks[1]);
}

static inline uint32_t fd_token_hash(const fd_token_place *place) {
    return place->pass->tokens.tokens[place->index].hash;
}

/* The tokens of one text in their order, without those that a mask hides. */
typedef struct fd_sequence {
    fd_token_place *tokens;
    size_t count;
    size_t prompt;   /* how many of them went through its first pass */
    size_t row;      /* in that pass's batch */
    size_t hidden;   /* masked tokens in front of it */
    size_t preceded; /* other tokens in front of it in its row, as when documents are packed */
    bool is_guessed; /* its passes have other batches, and might be joined wrongly */
    bool is_sampled;
    bool is_served; /* served.c has put it together */
    uint32_t uses;
} fd_sequence;

typedef FD_VECTOR(fd_sequence *) fd_sequences;

static inline fd_pass *fd_first_pass(const fd_sequence *sequence) {
    return sequence->tokens[0].pass;
}

/* A stretch of equal tokens. */
typedef struct fd_match {
    fd_sequence *sides[2];
    size_t starts[2];
    size_t count;
    bool is_partial; /* both go on, with other tokens */
    const struct fd_layers *layers;
    double weight_error; /* the relative error that other weights explain; see weights.c */
    int64_t lag;
    bool is_explained; /* a finding about its weights says why it differs */
} fd_match;

typedef FD_VECTOR(fd_match) fd_matches;

static inline fd_token_place *fd_matched_token(const fd_match *match, int side, size_t offset) {
    return &match->sides[side]->tokens[match->starts[side] + offset];
}

/* The first pass that has logits, or else the first. A server's prompts have only the last token's.
 */
static inline fd_pass *fd_fullest_pass(const fd_match *match, int side) {
    for (size_t i = 0; i < match->count; i++) {
        if (fd_matched_token(match, side, i)->pass->has_logits) {
            return fd_matched_token(match, side, i)->pass;
        }
    }
    return fd_matched_token(match, side, 0)->pass;
}

/* Sequences by each of their beginnings. All zeros is an empty one. */
typedef struct fd_sequence_index {
    fd_map latest; /* indices into `entries`, from 1 */
    FD_VECTOR(struct fd_index_entry) entries;
} fd_sequence_index;

/* The passes are those of one process, in order. */
void fd_add_sequences(fd_arena *arena, const fd_passes *passes, fd_sequences *out);
void fd_index_sequence(fd_arena *arena, fd_sequence_index *index, fd_sequence *sequence);
/* The indexed sequence that begins most like this one, which is of `side`; or a count of 0. */
fd_match fd_match_beginning(const fd_sequence_index *index, fd_sequence *sequence, int side);
/* Finds sequences of `side` that lie within one of the other side's, behind its beginning. */
void fd_match_within(fd_arena *arena, const fd_sequences *parts, int side,
                     const fd_sequences *wholes, fd_matches *out);
void fd_accept_match(fd_arena *arena, fd_match match, fd_matches *out);
/* Tokens that are neither matched nor padding. */
size_t fd_count_unmatched(const fd_sequence *sequence);

/* served.c */

/* The tokens of flat batches, by hash and position. All zeros is an empty one. */
typedef struct fd_served_index {
    fd_map latest; /* indices into `tokens`, from 1 */
    FD_VECTOR(struct fd_served_token) tokens;
} fd_served_index;

void fd_index_served(fd_arena *arena, fd_served_index *index, const fd_passes *passes);
/* For a sequence of the trainer's. The count is 0 unless the server has read all of it. */
fd_match fd_match_served(fd_arena *arena, const fd_served_index *index, fd_sequence *text);

/* layers.c */

/* A module's output, or a choice of experts, that both sides have. */
typedef struct fd_layer {
    uint64_t keys[2];
    const fd_site *sites[2];
    uint32_t width;
    bool is_choice;
    bool is_positional; /* it was computed from no token, as a rotary embedding is */
} fd_layer;

typedef struct fd_layers {
    FD_VECTOR(fd_layer) list; /* in side 1's order */
    fd_map modules;           /* by the hash of side 0's module: indices into `list`, from 1 */
    size_t first_late;        /* the first at FD_LEAST_COMPARED_DEPTH of side 1's pass */
} fd_layers;

/* What the stages share. `scratch` lasts for one step. */
typedef struct fd_token_search {
    fd_analysis *analysis;
    fd_arena *arena;
    fd_arena *scratch;
    int64_t step;   /* side 1's */
    uint64_t stamp; /* counts the comparisons */
    fd_map known_layers;
    FD_VECTOR(fd_layers *) layers;
    fd_map findings; /* by what makes two the same: indices into the report's, from 1 */
    size_t origin;   /* the finding that fd_explain_origin added last, from 1 */

    /* weights.c */
    FD_VECTOR(struct fd_weight_version) versions;
    fd_map versions_by_key;
    fd_map versions_by_module; /* the latest; both hold indices from 1 */
} fd_token_search;

/* NULL if the passes' steps cannot be loaded. */
const fd_layers *fd_pair_layers(fd_token_search *search, const fd_match *match);
/* Makes a pass ready for the next three, until `stamp` changes. False if it cannot be loaded. */
bool fd_load_rows(fd_token_search *search, const fd_layers *layers, fd_pass *pass, int side);
/* Each gives NULL where the trace has none. */
const fd_row *fd_row_at(const fd_token_place *place, size_t layer);
const fd_choice *fd_choice_at(const fd_token_place *place, size_t layer);
fd_node *fd_layer_node(const fd_pass *pass, size_t layer);
/* The error of one rounding in the shortest dtype of a loaded pass. */
double fd_rounding_floor(const fd_pass *pass);
/* |a - b| */
double fd_row_distance(const fd_row *a, const fd_row *b);

/* weights.c */

typedef struct fd_weight_check {
    int64_t held_until; /* the last step in which the trainer had all the sampler's weights */
    double error;       /* the relative error of outputs that the steps since then explain */
    bool is_faulty;     /* a finding has been added */
    bool predates_recording;
    const fd_weight *oldest;
} fd_weight_check;

void fd_note_trainer_weights(fd_token_search *search, const fd_pass *pass);
fd_weight_check fd_check_weights(fd_token_search *search, const fd_layers *layers,
                                 const fd_pass *sampler, const fd_pass *trainer);
/* For two runs: the relative error of outputs that their weights explain. If they must be equal
 * and are not, it adds a finding. */
fd_weight_check fd_compare_weights(fd_token_search *search, const fd_layers *layers,
                                   const fd_pass *const passes[2], bool must_be_equal);

/* judge.c */

typedef struct fd_token_pair {
    const fd_match *match;
    const fd_token_place *sides[2];
    size_t offset;
    size_t flipped_at; /* the layer at which it, or a token before it, went to another expert */
    size_t differs_at; /* the first layer at which its rows are not equal */
} fd_token_pair;

typedef struct fd_layer_error {
    size_t tokens;
    double rms; /* of the tokens' relative errors */
    double worst;
    double gain;        /* the mean log of side 1's norm over side 0's */
    double token_limit; /* a token with a larger error differs */
    double score;       /* how many times larger a deviation is than rounding explains */
    double least_norm;  /* that an error is measured against */
    size_t flips;       /* tokens that choose other experts */
    bool fails_by_gain;
    bool is_harmless; /* it is not judged, whatever its error */
} fd_layer_error;

/* In a layer that fails, the error above which a token counts as one that differs. */
static inline double fd_differing_error(const fd_layer_error *layer) {
    return fmin(layer->token_limit, layer->worst / 2);
}

/* Matches that share two models and their weights. */
typedef struct fd_token_comparison {
    fd_token_search *search;
    const fd_layers *layers;
    FD_VECTOR(fd_token_pair) pairs; /* those of a match are together, in order */
    fd_layer_error *errors;
    double floor;
    double weight_error;
    size_t last;          /* the last layer that has rows on both sides */
    size_t origin;        /* the first that fails */
    fd_finding_kind kind; /* FD_KIND_UNSET if the values cannot be judged */
    size_t sequences;
    bool is_explained;
} fd_token_comparison;

#define FD_NO_LAYER SIZE_MAX

typedef void fd_comparison_visitor(fd_token_comparison *comparison, void *context);

/* Measures and judges the matches, and calls `visit` for each comparison while its rows last. */
void fd_compare_matches(fd_token_search *search, const fd_matches *matches,
                        fd_comparison_visitor *visit, void *context);
/* The relative error; NaN if a side has no row. */
double fd_token_error(const fd_token_comparison *comparison, const fd_token_pair *pair,
                      size_t layer);

/* causes.c */

/* Counts a finding that repeats an earlier one, and then gives NULL. The nodes are by side. */
fd_finding *fd_add_token_finding(fd_token_search *search, fd_finding_type type, uint64_t key,
                                 const fd_node *const nodes[2], const fd_token_details *details);
/* Adds the finding at the comparison's origin. With `only_if_known`, not one that lacks a cause. */
void fd_explain_origin(const fd_token_comparison *comparison, bool only_if_known);
/* For a comparison whose values cannot be judged: the faults that show without them. */
void fd_explain_without_values(const fd_token_comparison *comparison);
/* Another scalar is a fault, however small its effect. */
void fd_find_small_arguments(const fd_token_comparison *comparison);
/* Returns whether they differ. */
bool fd_check_temperature(fd_token_search *search, const fd_match *match);
/* For two runs: the same of the logits of two passes, on their ways to the losses. */
bool fd_check_scored_temperature(fd_token_search *search, const fd_pass *const passes[2]);
void fd_list_rounding_sources(const fd_token_comparison *comparison);

/* token_map.c: adds the comparison to the report's figures, and to the page. */
void fd_summarize_comparison(const fd_token_comparison *comparison);

#endif
