/* A tensor as OpGuard records it: a dtype, a shape, and the XOR of its 32-bit words, either all
 * together (old files) or in a few regions. XOR cancels, so equal signatures prove little. */
#ifndef FD_IMPORT_SIGNATURE_H
#define FD_IMPORT_SIGNATURE_H

#include "base/json_reader.h"
#include "model/imported_evidence.h"

enum { FD_MOST_REGIONS = 256 };

typedef struct fd_signature {
    const char *type;      /* "float32[8, 16]" */
    const uint32_t *words; /* one for each region */
    int64_t bytes;         /* -1 if the size, or how the regions divide it, is not known */
    uint32_t regions;      /* 0 if the contents were not hashed */
    fd_dtype dtype;
} fd_signature;

typedef FD_VECTOR(fd_signature) fd_signatures;

/* From FD_OTHER_VALUE on, the tensors certainly differ. */
typedef enum fd_agreement {
    FD_SAME_VALUE,     /* the signatures hold every byte */
    FD_SAME_SIGNATURE, /* likely, but not certainly, the same value */
    FD_BLIND,          /* no evidence: a signature is absent, or both have cancelled to 0 */
    FD_OTHER_VALUE,
    FD_OTHER_TYPE /* another dtype or shape */
} fd_agreement;

/* Appends the tensors of `list`, which is io.inputs or io.outputs and may be NULL. They keep no
 * pointer into it. `name` is the input's, for messages. */
fd_status fd_read_signatures(fd_arena *arena, const char *name, const fd_json_node *list,
                             fd_signatures *out, fd_error *error);

/* Whether the signature is the tensor's bytes themselves. */
bool fd_is_exact(const fd_signature *tensor);
/* Whether it says nothing of the contents: it is absent, or is 0 and not exact. */
bool fd_is_blind(const fd_signature *tensor);
/* Whether the tensor is one whole number from 0, as a count is. */
bool fd_is_count(const fd_signature *tensor, uint64_t *count);
/* Signatures with different numbers of regions are compared by the XOR of all their words. */
fd_agreement fd_compare_signatures(const fd_signature *a, const fd_signature *b);
/* The least alike pair's. Lists of different lengths are FD_OTHER_TYPE. */
fd_agreement fd_compare_lists(const fd_signatures *a, const fd_signatures *b);
fd_byte_range fd_region_bytes(const fd_signature *tensor, uint32_t region);

#endif
