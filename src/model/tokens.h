/* The parts of a report that come from a comparison by token. None holds a token's id. */
#ifndef FD_MODEL_TOKENS_H
#define FD_MODEL_TOKENS_H

#include "model/report.h"

/* Why an op rounds otherwise. */
typedef enum fd_rounding_source { FD_FROM_BATCH, FD_FROM_CACHE, FD_FROM_DTYPE } fd_rounding_source;

/* The type of the finding says which of these it uses. Arrays of two are by side. */
typedef struct fd_token_details {
    int side;          /* the one that does what the finding says */
    size_t token;      /* the first that differs, counted in its sequence without padding */
    size_t row;        /* of that sequence, in side 1's batch */
    bool is_decoded;   /* a side read it behind a cache */
    bool is_of_sample; /* the layer has rows for only some tokens */
    size_t differing;  /* tokens; 0 if the finding is about none */
    size_t compared;
    const char *name;   /* of a weight or an argument */
    const char *agrees; /* the last module that does, or NULL */
    double numbers[2];
    int64_t steps[2];
    fd_rounding_source source;
} fd_token_details;

/* One sequence, for the page. NaN stands for what was not compared. */
typedef struct fd_token_map {
    int64_t step;
    size_t row;
    size_t tokens;
    size_t prompt;
    size_t tokens_in_cell;
    size_t cells; /* for each layer */
    fd_strings layers;
    double *errors; /* the largest in each cell, layer by layer */
    double *gaps;   /* in log-probability, by cell */
    double limit;   /* the error from which a token differs; NaN if none does */
    double worst;
    bool shows_fault;
} fd_token_map;

typedef struct fd_token_scope {
    uint64_t sequences;
    uint64_t tokens;
    uint64_t generated; /* those of them that the sampler read behind a cache */
    uint64_t unjudged;  /* those that other weights or other experts keep from being judged */
    uint64_t layers;
    uint64_t lagging; /* sequences that the sampler made with the weights of an earlier step */
    int64_t largest_lag;
    /* The gap in log-probability, estimated from the logits. */
    uint64_t gap_count;
    double gap_sum;
    double largest_gap;
    fd_token_map map;
} fd_token_scope;

#endif
