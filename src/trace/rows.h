/* What a trace holds of single tokens. A sketch is keyed by an element's index, so it changes when
 * a token moves to another place in a batch. A summary of the token's own row does not.
 *
 * An embedding lookup begins a pass and lists its tokens. The module outputs that follow have a
 * summary for each token, or for a sample of them. Any op may lack these. */
#ifndef FD_TRACE_ROWS_H
#define FD_TRACE_ROWS_H

#include "base/hash.h"
#include "trace/model.h"

/* This fact is equal in processes that hash their tokens under one key. */
#define FD_TOKEN_CHECK_FACT "process.hash_check"

typedef enum fd_rows_kind {
    FD_NO_ROWS = 0,
    FD_TOKENS = 1,
    FD_SAMPLED_ROWS = 2, /* one for each token that is FD_TOKEN_SAMPLED */
    FD_LAST_ROWS = 3,    /* one for each token in the last `columns` */
    FD_SAME_ROWS = 4,    /* the tensor is the one that the thread summarised last */
    FD_CHOICES = 5       /* for each token, a hash of the set of indices that a top-k chose */
} fd_rows_kind;

enum { FD_ROW_LANES = 4, FD_ROW_BLOCK = 256, FD_MOST_TOKENS = 1 << 19 };
enum { FD_TOKEN_PADDING = 1, FD_TOKEN_SAMPLED = 2 };
enum { FD_HAS_MASK = 1, FD_HAS_POSITIONS = 2, FD_IS_FLAT = 4 };

typedef struct __attribute__((packed, may_alias)) fd_token {
    uint32_t hash; /* of its id, under a key */
    uint32_t position;
    uint8_t flags;
} fd_token;

typedef struct __attribute__((packed, may_alias)) fd_row {
    float lanes[FD_ROW_LANES]; /* the squares of two rows' differences add up to about |a - b|^2 */
    float norm;
    float sum;
} fd_row;

/* The sign with which a value goes into its lane is the product of these two. */
static inline float fd_sign_in_block(uint64_t index) { return fd_mix(1, index) >> 63 ? -1 : 1; }
static inline float fd_sign_of_block(uint64_t block) { return fd_mix(2, block) >> 63 ? -1 : 1; }

typedef struct __attribute__((packed, may_alias)) fd_choice {
    uint32_t hash;
} fd_choice;

typedef struct fd_rows {
    fd_rows_kind kind;
    uint32_t width;   /* the elements of a row; for tokens, the rows of the embedding's table */
    uint32_t columns; /* tokens in each row of the batch */
    uint32_t flags;   /* FD_HAS_MASK and so on */
    size_t count;
    union {
        const fd_token *tokens;
        const fd_row *rows;
        const fd_choice *choices;
    };
} fd_rows;

/* FD_NO_ROWS if the op has none, or they are malformed or of a kind that is not known. */
fd_rows fd_rows_of(const fd_op *op);

#endif
