/* The walk of `diff` and `replicas`. */

/* A tensor that is only rounding noise, such as the gradient of a key's bias, differs by 100%. So
 * state is measured against at least this share of the typical size of its kind. Chosen. */
#define FD_NOISE_FLOOR 1e-2

/* An op is blamed for magnifying an error only if it does so this many times, and this many times
 * more than it ever did, in at least so many earlier calls. On few elements the error is too
 * erratic to tell. All chosen, to lie well above what smooth ops do to rounding. */
#define FD_LEAST_MAGNIFICATION 300.0
#define FD_LEAST_MAGNIFICATION_RISE 50.0
#define FD_FEWEST_CALLS_BEFORE_JUMP 2
#define FD_FEWEST_ELEMENTS_OF_JUMP 16

/* A number that went into Python explains one that came out if their relative errors are within
 * this factor. A square doubles a small relative error, and a root halves it. */
#define FD_PYTHON_ERROR_FACTOR 2.5
/* Errors of the size of float32 rounding scatter more, and get a wider factor. Both chosen. */
#define FD_PYTHON_ROUNDING_ERROR 1e-5
#define FD_PYTHON_ROUNDING_FACTOR 30.0
/* A larger tensor is not taken to have been built from one number. Chosen. */
#define FD_MOST_ELEMENTS_FROM_A_NUMBER 64
/* A tensor that is used as an index is read at most so many ops before its use. Chosen. */
#define FD_MOST_OPS_SINCE_INDEX_READ 16

/* Noise of relative size e changes a norm by about e * e / 2, and a permutation leaves it alone.
 * Values look permuted if the norm changes by less than this share of e * e, or FD_ERROR_FLOOR.
 * Below the least error, noise too would stay under that floor. Both chosen. */
#define FD_PERMUTATION_NORM_SHARE 1e-2
#define FD_LEAST_PERMUTATION_ERROR 1e-3

/* Two candidates are one origin if they have the same pair of sizes. Integers up to this one are
 * mostly dimensions and modes, which unrelated ops have in common. Chosen. */
#define FD_LARGEST_COMMON_INTEGER 2

/* Workers prefetch, so a loader's draw may come so many steps before its batch. Chosen. */
#define FD_MOST_PREFETCHED_STEPS 4

/* A concatenation may be padding if an exchange follows within so many writes. Chosen. */
#define FD_MOST_HOPS_FROM_PADDING 4
