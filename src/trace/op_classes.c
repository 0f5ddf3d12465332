/* Each class lists its members as shell patterns. An `aten::` op belongs only if a pattern that
 * begins with `aten::` says so. A pattern that begins with a wildcard is for extensions and
 * collectives, whose names cannot be listed, and so never takes aten::lgamma for a product. */
#include "trace/op_classes.h"

#include <fnmatch.h>

#include "base/assert.h"
#include "base/text.h"

#define MEMBERS(...) ((const char *const[]){__VA_ARGS__, NULL})

static const char *const *const members[FD_OP_CLASS_COUNT] = {
    [FD_OP_ATEN] = MEMBERS("aten::*"),
    [FD_OP_GENERATED] = MEMBERS("inductor::*"),
    [FD_OP_GRAPH_REPLAY] = MEMBERS("CUDAGraph::replay"),

    [FD_OP_PER_TENSOR] =
        MEMBERS("aten::_foreach_*", "aten::_fused_adam_", "aten::_fused_adamw_",
                "aten::_fused_sgd_", "aten::_fused_adagrad_", "aten::_amp_foreach_*"),
    [FD_OP_ADD] = MEMBERS("aten::add", "aten::add_"),
    [FD_OP_ADD_IN_PLACE] = MEMBERS("aten::add_"),
    [FD_OP_SUM] = MEMBERS("aten::add", "aten::add_", "aten::sum", "aten::count_nonzero"),
    [FD_OP_MULTIPLY] = MEMBERS("aten::mul", "aten::mul_"),
    [FD_OP_SCALE] = MEMBERS("aten::mul", "aten::mul_", "aten::div", "aten::div_"),
    [FD_OP_SCALES_IN_PLACE] = MEMBERS("aten::mul_", "aten::_foreach_mul_"),
    [FD_OP_AVERAGES] = MEMBERS("aten::add", "aten::add_", "aten::mul", "aten::mul_", "aten::div",
                               "aten::div_", "aten::sum", "aten::mean", "aten::fill_"),
    [FD_OP_MATRIX_PRODUCT] = MEMBERS("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"),
    [FD_OP_WEIGHT_PRODUCT] =
        MEMBERS("aten::*mm", "aten::*mm_", "aten::*_mm_*", "aten::_addmm_activation",
                "aten::fbgemm_linear_*", "aten::*convolution*", "aten::*conv[123]d*",
                "aten::*conv_*", "*mm*", "*conv*"),
    [FD_OP_EMBEDDING] = MEMBERS("aten::embedding*", "aten::_embedding*"),
    [FD_OP_TOKEN_LOOKUP] = MEMBERS("aten::embedding"),
    [FD_OP_PICKS_TOKEN] = MEMBERS("aten::multinomial", "aten::argmax"),
    [FD_OP_TOP_K] = MEMBERS("aten::topk"),
    [FD_OP_ATTENDS] = MEMBERS("aten::*attention*", "aten::_softmax", "aten::_safe_softmax",
                              "*attention*", "*attn*"),
    [FD_OP_SOFTMAX] = MEMBERS("aten::_softmax", "aten::_log_softmax", "aten::logsumexp"),
    [FD_OP_FUSED_ATTENTION] = MEMBERS("aten::_scaled_dot_product_*attention*"),
    [FD_OP_BATCHED_PRODUCT] = MEMBERS("aten::bmm", "aten::baddbmm"),
    [FD_OP_APPLIES_MASK] =
        MEMBERS("aten::add", "aten::add_", "aten::masked_fill", "aten::masked_fill_"),
    [FD_OP_CASTS_OR_COPIES] = MEMBERS("aten::_to_copy", "aten::clone"),
    [FD_OP_EXP] = MEMBERS("aten::exp", "aten::exp_"),
    [FD_OP_DIVIDE] = MEMBERS("aten::div", "aten::div_"),
    [FD_OP_NORM] = MEMBERS("aten::*_norm", "aten::*_norm_*", "*_norm*"),
    [FD_OP_BATCH_NORM] = MEMBERS("aten::*batch_norm*", "*batch_norm*"),
    [FD_OP_COMPARES_TARGET] = MEMBERS("aten::sub", "aten::*_loss*", "*loss*"),
    [FD_OP_SMOOTH] = MEMBERS(
        "aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution",
        "aten::convolution_backward", "aten::add", "aten::add_", "aten::mul", "aten::mul_",
        "aten::cat", "aten::stack", "aten::copy_", "aten::clone", "aten::gelu",
        "aten::gelu_backward", "aten::silu", "aten::silu_backward", "aten::tanh", "aten::sigmoid",
        "aten::relu", "aten::embedding", "aten::native_layer_norm", "aten::_softmax",
        "aten::_log_softmax", "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::_scaled_dot_product_*_attention", "aten::_*_attention_forward",
        "aten::_fused_rms_norm", "aten::_scaled_mm*", "aten::_grouped_mm",
        "aten::_scaled_grouped_mm*"),
    [FD_OP_PADS_WITH_INF] = MEMBERS("aten::_scaled_dot_product_*_attention",
                                    "aten::_*_attention_forward", "flash_attn*forward"),
    [FD_OP_DISCONTINUOUS] =
        MEMBERS("aten::*max_pool*", "*max_pool*", "aten::threshold_backward",
                "aten::leaky_relu_backward", "aten::hardtanh_backward", "aten::topk",
                "aten::argmax", "aten::sort", "aten::sign", "aten::sign_", "aten::sgn",
                "aten::round", "aten::floor", "aten::gt", "aten::ge", "aten::lt", "aten::le"),

    [FD_OP_CAT] = MEMBERS("aten::cat"),
    [FD_OP_CHUNK_CAT] = MEMBERS("aten::_chunk_cat"),
    [FD_OP_JOINS] = MEMBERS("aten::cat", "aten::stack", "aten::_chunk_cat"),
    [FD_OP_LAYOUT_ONLY] = MEMBERS(
        "aten::add", "aten::add_", "aten::cat", "aten::stack", "aten::clone", "aten::copy_",
        "aten::_to_copy", "aten::zeros", "aten::zero_", "aten::fill_", "aten::_foreach_copy_",
        "aten::_chunk_cat", "aten::constant_pad_nd", "aten::split_with_sizes_copy"),
    [FD_OP_KEEPS_GRADIENT] =
        MEMBERS("aten::add", "aten::add_", "aten::sub", "aten::sub_", "aten::mul", "aten::mul_",
                "aten::div", "aten::div_", "aten::neg", "aten::neg_", "aten::lerp_", "aten::clamp",
                "aten::clamp_", "aten::nan_to_num", "aten::nan_to_num_", "aten::cat", "aten::stack",
                "aten::_chunk_cat", "aten::constant_pad_nd", "aten::_foreach_add",
                "aten::_foreach_add_", "aten::_foreach_mul", "aten::_foreach_mul_",
                "aten::_foreach_div", "aten::_foreach_div_", "aten::_foreach_clamp_min_",
                "aten::_foreach_clamp_max_", "aten::_amp_foreach_non_finite_check_and_unscale_"),
    [FD_OP_SCALES_OUT_OF_PLACE] = MEMBERS("aten::mul", "aten::div", "aten::neg"),
    [FD_OP_TAKES_SHAPE] = MEMBERS("aten::*_like"),
    [FD_OP_FROM_WORKER] = MEMBERS("aten::set_", "pinned batch"),
    [FD_OP_FROM_PYTHON] = MEMBERS("aten::lift_fresh"),
    [FD_OP_RESTORES_GENERATOR] = MEMBERS("*set_*rng_state"),

    [FD_OP_DEPENDS_ON_FORM] = MEMBERS(
        "aten::as_strided_*", "aten::_reshape_alias_copy", "aten::view_copy", "aten::nan_to_num*",
        "aten::nextafter*", "aten::frexp", "aten::topk", "aten::*linalg_svd", "aten::*linalg_eig*",
        "aten::linalg_qr", "aten::linalg_l[su]*", "aten::linalg_pinv", "aten::linalg_ldl*",
        "aten::geqrf", "aten::_linalg_*det", "aten::*rnn*_backward", "aten::*_put*", "aten::put*",
        "aten::*fake_quant*", "aten::_fused_moving_avg_obs*", "aten::_amp_*", "aten::*_like",
        "aten::new_*", "aten::hash_tensor"),
    [FD_OP_COMMUNICATES] = MEMBERS("c10d::*", "_c10d_functional*", "_dtensor::*", "symm_mem::*",
                                   "*all_reduce*", "*allreduce*", "*all_gather*", "*allgather*",
                                   "*all_to_all*", "*alltoall*", "*reduce_scatter*", "*barrier*",
                                   "*broadcast*", "*send*", "*recv*", "*nccl*", "*shmem*"),
    [FD_OP_QUANTIZES] = MEMBERS("aten::round*", "aten::floor*", "aten::ceil*", "aten::trunc*",
                                "aten::*quantize*", "aten::bucketize", "aten::searchsorted"),
    [FD_OP_HOLDS_PRODUCTS] =
        MEMBERS("aten::*attention*", "aten::*rnn*", "aten::*lstm*", "aten::*gru*", "aten::*mv",
                "aten::_trilinear", "aten::_euclidean_dist", "aten::*transformer*",
                "aten::linalg_*", "aten::_linalg_*"),
    [FD_OP_CONVERTS] = MEMBERS("aten::_to_copy", "aten::copy_", "aten::arange", "aten::add",
                               "aten::sub", "aten::mul", "aten::div"),
    [FD_OP_ALLOCATES] = MEMBERS("aten::empty*", "aten::new_empty*"),
    [FD_OP_UNSCALES] = MEMBERS("aten::_amp_foreach_non_finite_check_and_unscale_"),

    [FD_OP_REDUCTION] = MEMBERS("*reduce*"),
    [FD_OP_ALL_TO_ALL] = MEMBERS("*alltoall*"),
    [FD_OP_SAME_ON_ALL_RANKS] = MEMBERS("*allreduce*", "*allgather*", "*broadcast*"),

    [FD_NODE_ACCUMULATES] = MEMBERS("*AccumulateGrad"),
    [FD_NODE_SCALES] = MEMBERS("MulBackward0", "DivBackward0"),

    [FD_CALL_COLLECTIVE] = MEMBERS("*all_reduce*", "*allreduce*", "*all_gather*", "*allgather*",
                                   "*all_to_all*", "*alltoall*", "*reduce_scatter*", "broadcast",
                                   "broadcast_", "broadcast_coalesced", "recv", "recv_", "irecv"),
    [FD_CALL_DRAWS] =
        MEMBERS("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like",
                "bernoulli", "bernoulli_", "multinomial", "normal", "normal_", "uniform_",
                "random_", "exponential_", "poisson", "gumbel_softmax", "*dropout*"),
    [FD_CALL_ALLOCATES] = MEMBERS("empty", "empty_like", "empty_strided", "new_empty"),
    [FD_CALL_LOADS] = MEMBERS("from_numpy", "frombuffer", "load", "tensor", "as_tensor"),
    [FD_CALL_KEEPS_VALUES] = MEMBERS("clone", "contiguous", "cpu", "cuda", "detach", "float",
                                     "reshape", "to", "view", "view_as"),
};

/* fnmatch is slow, so it is asked only once the part before the first wildcard fits. */
static bool matches(const char *pattern, const char *name) {
    size_t same = 0;
    while (pattern[same] && pattern[same] == name[same]) {
        same++;
    }
    if (pattern[same] != '*') {
        return pattern[same] == name[same];
    }
    return !pattern[same + 1] || fnmatch(pattern + same, name + same, 0) == 0;
}

bool fd_op_is(const char *name, fd_op_class op_class) {
    FD_ASSERT(op_class < FD_OP_CLASS_COUNT && members[op_class]);
    const bool is_aten = fd_starts_with(name, "aten::");
    for (const char *const *pattern = members[op_class]; *pattern; pattern++) {
        if (!(is_aten && **pattern == '*') && matches(*pattern, name)) {
            return true;
        }
    }
    return false;
}

fd_op_classes fd_classes_of(const char *name) {
    fd_op_classes classes = {{0}};
    for (unsigned each = 0; each < FD_OP_CLASS_COUNT; each++) {
        classes.bits[each / 8] |= (unsigned)fd_op_is(name, each) << (each % 8);
    }
    return classes;
}
