/* What is known of an op from its name. No other file of the analysis names an op. */
#ifndef FD_TRACE_OP_CLASSES_H
#define FD_TRACE_OP_CLASSES_H

#include <stdbool.h>
#include <stdint.h>

typedef enum fd_op_class {
    /* Who implements it. */
    FD_OP_ATEN,
    FD_OP_GENERATED, /* by Inductor */
    FD_OP_GRAPH_REPLAY,

    /* What it computes. */
    FD_OP_PER_TENSOR, /* it does the same to each tensor of its lists */
    FD_OP_ADD,
    FD_OP_ADD_IN_PLACE,
    FD_OP_SUM, /* of tensors, or of the elements of one */
    FD_OP_MULTIPLY,
    FD_OP_SCALE,           /* a multiplication or a division */
    FD_OP_SCALES_IN_PLACE, /* by multiplying, as clipping does to gradients */
    FD_OP_AVERAGES,        /* it serves to average logged figures, each by itself */
    FD_OP_MATRIX_PRODUCT,
    FD_OP_WEIGHT_PRODUCT, /* any product with a weight, convolutions included */
    FD_OP_EMBEDDING,
    FD_OP_TOKEN_LOOKUP,
    FD_OP_PICKS_TOKEN,
    FD_OP_TOP_K,
    FD_OP_ATTENDS, /* it mixes the tokens of a sequence */
    FD_OP_FUSED_ATTENTION,
    FD_OP_BATCHED_PRODUCT,
    FD_OP_APPLIES_MASK,
    FD_OP_CASTS_OR_COPIES,
    FD_OP_SOFTMAX, /* it turns logits into probabilities, or their logarithms */
    FD_OP_EXP,
    FD_OP_DIVIDE,
    FD_OP_NORM,
    FD_OP_BATCH_NORM,
    FD_OP_COMPARES_TARGET,
    FD_OP_SMOOTH,        /* a small error in its inputs gives a small one in its result */
    FD_OP_PADS_WITH_INF, /* its second result, a logsumexp, is +inf where there is no row */
    FD_OP_DISCONTINUOUS, /* rounding in its inputs can flip its result */

    /* How it moves data. */
    FD_OP_CAT,
    FD_OP_CHUNK_CAT,      /* FSDP's interleaving of gradients by rank */
    FD_OP_JOINS,          /* its result is its inputs laid side by side */
    FD_OP_LAYOUT_ONLY,    /* one parallel layout needs it and another does not */
    FD_OP_KEEPS_GRADIENT, /* each element of its result stems from the same element of an input */
    FD_OP_SCALES_OUT_OF_PLACE,
    FD_OP_TAKES_SHAPE, /* it allocates in the shape of another tensor */
    FD_OP_FROM_WORKER, /* how a batch arrives from a loader's worker process */
    FD_OP_FROM_PYTHON, /* how a list or an array becomes a tensor */
    FD_OP_RESTORES_GENERATOR,

    /* For doing it again. */
    FD_OP_DEPENDS_ON_FORM, /* another dtype or other strides may rightly give another result */
    FD_OP_COMMUNICATES,
    FD_OP_QUANTIZES,
    FD_OP_HOLDS_PRODUCTS, /* of matrices, among other work */
    FD_OP_CONVERTS,       /* it may give an input, or a range of numbers, the dtype of its result */
    FD_OP_ALLOCATES,
    FD_OP_UNSCALES, /* a loss scaler's */

    /* Collectives. */
    FD_OP_REDUCTION,
    FD_OP_ALL_TO_ALL,
    FD_OP_SAME_ON_ALL_RANKS, /* every member gets the same result */

    /* Backward functions, which a site's `node` names. */
    FD_NODE_ACCUMULATES,
    FD_NODE_SCALES,

    /* Python functions, by the bare names that imported evidence gives them. */
    FD_CALL_COLLECTIVE,
    FD_CALL_DRAWS,
    FD_CALL_ALLOCATES,
    FD_CALL_LOADS,
    FD_CALL_KEEPS_VALUES,

    FD_OP_CLASS_COUNT
} fd_op_class;

bool fd_op_is(const char *name, fd_op_class op_class);

/* A bit for each class. */
typedef struct fd_op_classes {
    uint8_t bits[(FD_OP_CLASS_COUNT + 7) / 8];
} fd_op_classes;

fd_op_classes fd_classes_of(const char *name);

static inline bool fd_has_class(const fd_op_classes *classes, fd_op_class op_class) {
    return classes->bits[op_class / 8] >> (op_class % 8) & 1;
}

#endif
