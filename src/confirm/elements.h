/* Compares two real tensors, element by element. */
#ifndef FD_CONFIRM_ELEMENTS_H
#define FD_CONFIRM_ELEMENTS_H

#include "base/arena.h"
#include "firstdiff/fingerprint.h"

enum { FD_MOST_SAMPLES = 3, FD_MOST_INDICES = 8 };

/* The indices along one dimension at which something differs. */
typedef struct fd_differing_axis {
    uint64_t count;
    int64_t first[FD_MOST_INDICES];
    int64_t last;
} fd_differing_axis;

/* Elements are equal if their bits are, or, between two dtypes, their values. The errors are over
 * the elements that are finite in both, and NaN if there is none to measure. */
typedef struct fd_discrepancy {
    bool same_shape; /* if not, nothing else is filled */
    bool same_dtype;
    uint64_t elements;
    uint64_t differing;
    uint64_t not_finite;   /* of those: NaN or Inf in either */
    uint64_t signed_zeros; /* of those: 0 against -0 */
    fd_differing_axis *axes;
    uint64_t samples[FD_MOST_SAMPLES]; /* the first that differ, as row-major positions */
    uint64_t worst;                    /* the position of the largest absolute error */
    double absolute;
    double relative; /* |a - b| / |a|, where a is not 0 */
    double relative_l2;
    bool has_ulps;
    uint64_t ulps;
    int only_bit; /* the one bit in which all of them differ, from the lowest; or -1 */
    bool is_permutation;
    int permuted_axis; /* along which whole slices have changed places, or -1 */
} fd_discrepancy;

/* Both are row-major, with no gaps. */
fd_discrepancy fd_compare_elements(fd_arena *arena, const fd_tensor *a, const fd_tensor *b);

static inline bool fd_is_discrepant(const fd_discrepancy *found) {
    return !found->same_shape || !found->same_dtype || found->differing;
}

/* Exact: "0.1", "-7", "1+2j", "True". */
const char *fd_element_text(fd_arena *arena, const fd_tensor *tensor, uint64_t position);
void fd_element_index(const fd_tensor *tensor, uint64_t position, int64_t index[FD_MAX_DIMS]);
/* "sign", "exponent" or "mantissa"; "" for an integer's. */
const char *fd_bit_field(fd_dtype dtype, int bit);

#endif
