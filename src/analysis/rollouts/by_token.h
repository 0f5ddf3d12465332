/* `diff` for runs that put the same tokens through their models in other batches: decoded with a
 * cache, padded, packed, or split over microbatches and ranks. */
#ifndef FD_ANALYSIS_ROLLOUTS_BY_TOKEN_H
#define FD_ANALYSIS_ROLLOUTS_BY_TOKEN_H

#include "analysis/boundaries/comparison.h"

typedef struct fd_token_step {
    bool is_rebatched; /* by more than a split into whole rows, so that ops cannot be paired */
    bool has_compared; /* results: the runs have no loss, and their outputs were judged */
    bool has_fault;    /* a finding says so */
    double error;      /* of those outputs, or what a tolerance allows them */
} fd_token_step;

/* Gives the measured boundaries of forward the errors of their tokens, and removes those that only
 * differ by their batches. Does nothing if the batches are the same, or hold other tokens. */
fd_token_step fd_compare_by_token(fd_layout_comparison *comparison, int64_t step,
                                  fd_boundaries *all);

/* Whether the runs have no loss, and only a comparison by token can measure their outputs. */
bool fd_only_tokens_compare(fd_analysis *analysis);

#endif
