/* Reads and compares OpGuard's signatures.
 *
 * A tensor's bytes are cut into 32-bit words, the words into regions of nearly equal length, and
 * each region is reduced by XOR. With no more words than regions, the signature is the tensor
 * itself: one float32 gives its own bits. Otherwise equal words cancel in pairs, so a tensor of 64
 * ones in 8 regions has the same signature as one of 64 zeros. We call such a signature blind. */
#include <inttypes.h>
#include <math.h>

#include "base/assert.h"
#include "fingerprint/dtype.h"
#include "import/signature.h"

/* Newer files may keep all but the shape under "stats". */
static const fd_json_node *field(const fd_json_node *tensor, const char *key) {
    const fd_json_node *found = fd_json_member(tensor, key);
    found = found ? found : fd_json_member(fd_json_member(tensor, "stats"), key);
    return found && found->type != FD_JSON_NULL ? found : NULL;
}

static const char *text_field(const fd_json_node *tensor, const char *key, const char *absent) {
    const fd_json_node *found = field(tensor, key);
    return found && found->type == FD_JSON_STRING ? found->text : absent;
}

static fd_dtype dtype_named(const char *name) {
    for (int dtype = FD_DTYPE_UNKNOWN + 1; dtype < FD_DTYPE_COUNT; dtype++) {
        if (fd_equal(name, fd_dtype_name((fd_dtype)dtype))) {
            return (fd_dtype)dtype;
        }
    }
    return FD_DTYPE_UNKNOWN;
}

static void read_type(fd_arena *arena, const fd_json_node *tensor, fd_signature *out) {
    const char *name = text_field(tensor, "dtype", "unknown");
    name += fd_starts_with(name, "torch.") ? strlen("torch.") : 0;
    out->dtype = dtype_named(name);
    const fd_json_node *shape = field(tensor, "shape");
    fd_text type = {.arena = arena};
    fd_append(&type, "%.40s[", name);
    int64_t elements = shape && shape->type == FD_JSON_ARRAY ? 1 : -1;
    FD_JSON_EACH(extent, shape) {
        const int64_t length = extent->is_integer ? extent->integer : -1;
        fd_append(&type, "%s%" PRId64, extent == shape->first ? "" : ", ", length);
        if (length < 0 || elements < 0 || __builtin_mul_overflow(elements, length, &elements)) {
            elements = -1;
        }
    }
    fd_append(&type, "%s", shape ? "]" : "?]");
    out->type = fd_text_string(&type);
    const fd_json_node *count = field(tensor, "numel");
    elements = !shape && count && count->is_integer ? count->integer : elements;
    const int64_t size = (int64_t)fd_dtype_size(out->dtype);
    if (elements < 0 || size == 0 || __builtin_mul_overflow(elements, size, &out->bytes)) {
        out->bytes = -1;
    }
}

static fd_status read_words(fd_arena *arena, const char *name, const fd_json_node *signature,
                            fd_signature *out, fd_error *error) {
    const bool is_list = signature->type == FD_JSON_ARRAY;
    const size_t count = is_list ? signature->count : 1;
    if (count > FD_MOST_REGIONS) {
        return fd_json_reject(name, signature, error,
                              "an xor_signature is over the limit of %d regions", FD_MOST_REGIONS);
    }
    uint32_t *words = FD_NEW(arena, uint32_t, count);
    const fd_json_node *word = is_list ? signature->first : signature;
    for (size_t i = 0; i < count; i++, word = word->next) {
        if (!word->is_integer || word->integer < INT32_MIN || word->integer > UINT32_MAX) {
            return fd_json_reject(name, word, error,
                                  "an xor_signature must hold 32-bit whole numbers; copy the "
                                  "evidence again");
        }
        words[i] = (uint32_t)word->integer;
    }
    out->words = words;
    out->regions = (uint32_t)count;
    return FD_OK;
}

static fd_status read_layout(const char *name, const fd_json_node *layout, fd_signature *out,
                             fd_error *error) {
    if (!fd_equal(fd_json_text_at(layout, "scheme", "flat-u32-le-v1"), "flat-u32-le-v1")) {
        out->bytes = -1;
        return FD_OK;
    }
    const int64_t regions = fd_json_integer_at(layout, "regions", out->regions);
    if (regions != out->regions) {
        return fd_json_reject(name, layout, error,
                              "the layout has %" PRId64
                              " regions, but the xor_signature has %" PRIu32
                              "; copy the evidence again",
                              regions, out->regions);
    }
    const int64_t bytes = fd_json_integer_at(layout, "logical_nbytes", out->bytes);
    if (bytes != out->bytes && out->bytes >= 0) {
        return fd_json_reject(name, layout, error,
                              "logical_nbytes is %" PRId64 ", but a %.80s has %" PRId64
                              " bytes; copy the evidence again",
                              bytes, out->type, out->bytes);
    }
    out->bytes = bytes < 0 ? -1 : bytes;
    return FD_OK;
}

static fd_status read_signature(fd_arena *arena, const char *name, const fd_json_node *tensor,
                                fd_signature *out, fd_error *error) {
    if (tensor->type != FD_JSON_OBJECT) {
        return fd_json_reject(name, tensor, error,
                              "a tensor must be an object with a shape, a dtype and an "
                              "xor_signature");
    }
    read_type(arena, tensor, out);
    const fd_json_node *signature = field(tensor, "xor_signature");
    /* Other modes hash a meta tensor's description, and NaN stands for a hash that failed. */
    if (!signature || !fd_equal(text_field(tensor, "xor_sig_mode", "bytes"), "bytes") ||
        (signature->type == FD_JSON_NUMBER && !isfinite(signature->number))) {
        return FD_OK;
    }
    FD_TRY(read_words(arena, name, signature, out, error));
    const fd_json_node *layout = field(tensor, "xor_sig_layout");
    return layout ? read_layout(name, layout, out, error) : FD_OK;
}

fd_status fd_read_signatures(fd_arena *arena, const char *name, const fd_json_node *list,
                             fd_signatures *out, fd_error *error) {
    if (list && list->type != FD_JSON_ARRAY && list->type != FD_JSON_NULL) {
        return fd_json_reject(name, list, error, "\"%.40s\" must be a list of tensors", list->key);
    }
    FD_JSON_EACH(tensor, list) {
        fd_signature signature = {0};
        FD_TRY(read_signature(arena, name, tensor, &signature, error));
        FD_PUSH(arena, *out, signature);
    }
    return FD_OK;
}

bool fd_is_exact(const fd_signature *tensor) {
    return tensor->regions > 0 && tensor->bytes >= 0 &&
           tensor->bytes <= (int64_t)tensor->regions * 4;
}

bool fd_is_blind(const fd_signature *tensor) {
    uint32_t bits = 0;
    for (uint32_t i = 0; i < tensor->regions; i++) {
        bits |= tensor->words[i];
    }
    return bits == 0 && !fd_is_exact(tensor);
}

bool fd_is_count(const fd_signature *tensor, uint64_t *count) {
    uint8_t bytes[sizeof(double)] = {0};
    if (!tensor->regions || !fd_dtype_is_known(tensor->dtype) ||
        tensor->bytes > (int64_t)sizeof bytes ||
        tensor->bytes != (int64_t)fd_dtype_size(fd_dtypes[tensor->dtype].part)) {
        return false;
    }
    /* One region does not determine an int64, but is its value if it is small. */
    if (!fd_is_exact(tensor) && fd_dtype_is_float(tensor->dtype)) {
        return false;
    }
    for (uint32_t i = 0; i < tensor->bytes && i / 4 < tensor->regions; i++) {
        bytes[i] = (uint8_t)(tensor->words[i / 4] >> 8 * (i % 4));
    }
    const double value = fd_dtype_value(tensor->dtype, bytes);
    const bool is_count = value >= 0 && value < 0x1p53 && value == floor(value);
    *count = is_count ? (uint64_t)value : 0;
    return is_count;
}

static uint32_t folded(const fd_signature *tensor) {
    uint32_t word = 0;
    for (uint32_t i = 0; i < tensor->regions; i++) {
        word ^= tensor->words[i];
    }
    return word;
}

fd_agreement fd_compare_signatures(const fd_signature *a, const fd_signature *b) {
    if (!fd_equal(a->type, b->type)) {
        return FD_OTHER_TYPE;
    }
    if (!a->regions || !b->regions) {
        return FD_BLIND;
    }
    if (a->regions == b->regions ? memcmp(a->words, b->words, a->regions * sizeof *a->words) != 0
                                 : folded(a) != folded(b)) {
        return FD_OTHER_VALUE;
    }
    if (fd_is_exact(a) && fd_is_exact(b)) {
        const size_t shared = a->regions < b->regions ? a->regions : b->regions;
        return memcmp(a->words, b->words, shared * sizeof *a->words) == 0 ? FD_SAME_VALUE
                                                                          : FD_OTHER_VALUE;
    }
    return fd_is_blind(a) || fd_is_blind(b) ? FD_BLIND : FD_SAME_SIGNATURE;
}

fd_agreement fd_compare_lists(const fd_signatures *a, const fd_signatures *b) {
    fd_agreement worst = a->count == b->count ? FD_SAME_VALUE : FD_OTHER_TYPE;
    for (size_t i = 0; i < a->count && i < b->count; i++) {
        const fd_agreement agreement = fd_compare_signatures(&a->items[i], &b->items[i]);
        if (agreement > worst) {
            worst = agreement;
        }
    }
    return worst;
}

fd_byte_range fd_region_bytes(const fd_signature *tensor, uint32_t region) {
    FD_ASSERT(tensor->bytes >= 0 && region < tensor->regions);
    const uint64_t bytes = (uint64_t)tensor->bytes;
    const uint64_t words = (bytes + 3) / 4;
    const uint64_t longer = words % tensor->regions;
    uint64_t edges[2];
    for (uint64_t i = 0; i < 2; i++) {
        const uint64_t number = region + i;
        const uint64_t edge =
            4 * (number * (words / tensor->regions) + (number < longer ? number : longer));
        edges[i] = edge < bytes ? edge : bytes;
    }
    return (fd_byte_range){edges[0], edges[1]};
}
