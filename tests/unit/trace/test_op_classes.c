/* Which names the table of op classes takes, and which look-alikes it does not. */
#include "base/arena.h"
#include "support/check.h"
#include "trace/op_classes.h"

static void members_match_and_look_alikes_do_not(void) {
    static const struct {
        fd_op_class op_class;
        const char *member;
        const char *outsider;
    } cases[] = {
        {FD_OP_ATEN, "aten::mm", "mylib::aten::mm"},
        {FD_OP_ADD, "aten::add_", "aten::addmm"},
        {FD_OP_ADD_IN_PLACE, "aten::add_", "aten::add"},
        {FD_OP_PER_TENSOR, "aten::_foreach_lerp_", "aten::_fused_dropout"},
        {FD_OP_WEIGHT_PRODUCT, "aten::addmm", "aten::lgamma"},
        {FD_OP_WEIGHT_PRODUCT, "mylib::fused_gemm_bias", "aten::hamming_window"},
        {FD_OP_WEIGHT_PRODUCT, "aten::slow_conv3d_forward",
         "aten::_convert_indices_from_coo_to_csr"},
        {FD_OP_NORM, "aten::native_layer_norm", "aten::normal_"},
        {FD_OP_NORM, "apex::rms_norm_fwd", "aten::log_normal_"},
        {FD_OP_REDUCTION, "c10d::allreduce_", "aten::scatter_reduce"},
        {FD_OP_SAME_ON_ALL_RANKS, "c10d::broadcast_", "c10d::reduce_scatter_"},
        {FD_OP_TAKES_SHAPE, "aten::empty_like", "aten::empty"},
        {FD_NODE_ACCUMULATES, "torch::autograd::AccumulateGrad", "AccumulateGradient"},
        {FD_CALL_DRAWS, "randn", "rand_"},
        {FD_CALL_KEEPS_VALUES, "to", "topk"},
    };
    for (size_t i = 0; i < FD_COUNT(cases); i++) {
        CHECK(fd_op_is(cases[i].member, cases[i].op_class));
        CHECK(!fd_op_is(cases[i].outsider, cases[i].op_class));
    }
}

/* This also reads every row, so a class that lacks one fails here. */
static void no_class_takes_an_empty_or_unknown_name(void) {
    for (fd_op_class op_class = 0; op_class < FD_OP_CLASS_COUNT; op_class++) {
        CHECK(!fd_op_is("", op_class));
        CHECK(!fd_op_is("mylib::xyz", op_class));
        CHECK(fd_op_is("aten::xyz", op_class) == (op_class == FD_OP_ATEN));
    }
}

static void a_name_has_the_classes_that_it_is_in(void) {
    static const char *const names[] = {"aten::add_", "aten::_foreach_mul_", "c10d::allreduce_",
                                        "empty", ""};
    for (size_t i = 0; i < FD_COUNT(names); i++) {
        const fd_op_classes classes = fd_classes_of(names[i]);
        for (unsigned each = 0; each < FD_OP_CLASS_COUNT; each++) {
            CHECK(fd_has_class(&classes, each) == fd_op_is(names[i], each));
        }
    }
}

int main(void) {
    RUN(a_name_has_the_classes_that_it_is_in);
    RUN(members_match_and_look_alikes_do_not);
    RUN(no_class_takes_an_empty_or_unknown_name);
    return finish();
}
