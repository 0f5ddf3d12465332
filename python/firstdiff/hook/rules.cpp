#include "rules.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>

namespace firstdiff {
namespace {

using Names = std::initializer_list<std::string_view>;

bool among(std::string_view name, Names names) {
    return std::find(names.begin(), names.end(), name) != names.end();
}

bool starts_with(std::string_view text, std::string_view prefix) {
    return text.substr(0, prefix.size()) == prefix;
}

bool ends_with(std::string_view text, std::string_view suffix) {
    return text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
}

// The exceptions to the schemas, by name without `aten::`.
const Names allocations = {
    "empty",     "empty_like",        "empty_strided",          "empty_permuted",
    "new_empty", "new_empty_strided", "_empty_affine_quantized"};
const Names undeclared_views = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"};
const Names escapes = {"_local_scalar_dense", "equal", "allclose"};
const Names overwrite_self = {"copy_",         "fill_",      "zero_",       "uniform_",
                              "normal_",       "bernoulli_", "random_",     "exponential_",
                              "geometric_",    "cauchy_",    "log_normal_", "_foreach_zero_",
                              "_foreach_copy_"};
const Names update_running_statistics = {
    "native_batch_norm",       "cudnn_batch_norm",        "miopen_batch_norm",
    "batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"};
const Names scale_self_by_beta = {"addmm",   "addmm_",  "addmv",    "addmv_", "addbmm",
                                  "addbmm_", "baddbmm", "baddbmm_", "addr",   "addr_"};
const Names copies = {"copy_",      "clone",           "_to_copy",   "_foreach_copy_",
                      "_copy_from", "lift_fresh_copy", "_pin_memory"};
// These use an input as scratch memory, which their schemas do not say.
const Names spoil_an_input = {"_cudnn_rnn_backward", "miopen_rnn_backward",
                              "mkldnn_rnn_layer_backward"};
const Names take_rows = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "index",
                         "index_select"};
// These say where a result lives or how long to wait, and never what its values are.
const Names incidental_arguments = {"layout",       "device",        "pin_memory", "implicit",
                                    "non_blocking", "memory_format", "async_op",   "timeout",
                                    "device_ids",   "root_tensor"};
// From the documentation of torch.use_deterministic_algorithms. Most have no tag that says so.
const Names nondeterministic = {"index_put",  "index_put_",   "_index_put_impl_",
                                "index_copy", "index_copy_",  "put",
                                "put_",       "max_unpool2d", "max_unpool3d"};
const Names nondeterministic_on_cuda = {"convolution",
                                        "convolution_backward",
                                        "bincount",
                                        "cumsum",
                                        "histc",
                                        "median",
                                        "index_add",
                                        "index_add_",
                                        "scatter",
                                        "scatter_",
                                        "scatter_add",
                                        "scatter_add_",
                                        "scatter_reduce",
                                        "scatter_reduce_",
                                        "nll_loss2d_forward",
                                        "_ctc_loss_backward",
                                        "_embedding_bag_backward",
                                        "avg_pool3d_backward",
                                        "_adaptive_avg_pool2d_backward",
                                        "_adaptive_avg_pool3d_backward",
                                        "adaptive_max_pool2d_backward",
                                        "max_pool3d_with_indices_backward",
                                        "grid_sampler_2d_backward",
                                        "grid_sampler_3d_backward",
                                        "upsample_linear1d_backward",
                                        "upsample_bilinear2d_backward",
                                        "upsample_bicubic2d_backward",
                                        "upsample_trilinear3d_backward",
                                        "reflection_pad1d_backward",
                                        "reflection_pad2d_backward",
                                        "reflection_pad3d_backward",
                                        "_flash_attention_backward",
                                        "_efficient_attention_backward",
                                        "_cudnn_attention_backward",
                                        "_scaled_dot_product_flash_attention_backward",
                                        "_scaled_dot_product_efficient_attention_backward",
                                        "_scaled_dot_product_cudnn_attention_backward"};

bool holds_tensors(const c10::Argument &argument) {
    return argument.type()->str().find("Tensor") != std::string::npos;
}

bool is_written(const c10::Argument &argument) {
    const c10::AliasInfo *alias = argument.alias_info();
    return alias && (alias->isWrite() ||
                     (!alias->containedTypes().empty() && alias->containedTypes()[0].isWrite()));
}

Treatment treat_aten(const c10::OperatorHandle &op, std::string_view name) {
    const auto &returns = op.schema().returns();
    const auto &arguments = op.schema().arguments();
    const bool writes = std::any_of(arguments.begin(), arguments.end(), is_written);
    if (among(name, allocations) && !writes) {
        return Treatment::allocate;
    }
    if (among(name, {"resize_", "resize_as_"})) {
        return Treatment::resize;
    }
    if (name == "lift_fresh" || name == "set_") {
        return name == "set_" ? Treatment::adopt_storage : Treatment::entry;
    }
    // `tolist` and `numpy` are no ops, but both begin by calling this one.
    if (name == "resolve_neg") {
        return Treatment::escape_if_outermost;
    }
    if (name == "record_stream") {
        return Treatment::hold;
    }
    if (among(name, escapes)) {
        return Treatment::escape;
    }
    if (op.hasTag(at::Tag::inplace_view) || among(name, undeclared_views) ||
        (!writes && !returns.empty() && returns[0].alias_info())) {
        return Treatment::view;
    }
    const bool is_query = !writes && std::none_of(returns.begin(), returns.end(), holds_tensors);
    return is_query ? Treatment::ignore : Treatment::compute;
}

Treatment treat(const c10::OperatorHandle &op, std::string_view space, std::string_view name) {
    if (space == "aten") {
        return treat_aten(op, name);
    }
    if (space == "c10d") {
        const bool has_work = !op.schema().returns().empty();
        return has_work ? Treatment::collective : Treatment::ignore;
    }
    if (among(space, {"_c10d_functional", "_c10d_functional_autograd", "_dtensor"})) {
        return name == "wait_tensor" ? Treatment::wait : Treatment::functional_collective;
    }
    // FSDP's ops fill parts of buffers without saying so, and the ops inside them tell which.
    return among(space, {"fsdp", "profiler", "prim"}) ? Treatment::look_inside : Treatment::compute;
}

fd_pattern pattern_of(std::string_view name) {
    if (starts_with(name, "allreduce") || name == "reduce_") {
        return FD_ELEMENTWISE;
    }
    if (starts_with(name, "recv")) {
        return FD_RECEIVE;
    }
    if (name == "send" || name == "barrier") {
        return name == "send" ? FD_SEND : FD_BARRIER;
    }
    return name == "broadcast_" ? FD_BROADCAST : FD_EXCHANGE;
}

Use collective_use(const c10::Argument &argument, fd_pattern pattern) {
    if (pattern == FD_BARRIER) {
        return Use::none;
    }
    if (starts_with(argument.name(), "output") || pattern == FD_RECEIVE) {
        return Use::overwrites;
    }
    return argument.name() == "tensors" && pattern != FD_SEND ? Use::updates : Use::reads;
}

Use use_of(const Rule &rule, std::string_view name, const c10::Argument &argument, bool is_first) {
    if (!holds_tensors(argument)) {
        if (among(argument.name(), incidental_arguments)) {
            return Use::none;
        }
        const bool is_dtype = argument.real_type()->str().find("ScalarType") != std::string::npos ||
                              ends_with(argument.name(), "dtype");
        return is_dtype ? Use::dtype : Use::reads;
    }
    if (rule.treatment == Treatment::collective) {
        return collective_use(argument, rule.pattern);
    }
    if (rule.treatment == Treatment::hold) {
        return Use::reads;
    }
    if (rule.treatment == Treatment::view || rule.treatment == Treatment::resize) {
        return is_first && rule.treatment == Treatment::view ? Use::reads : Use::shape_only;
    }
    if (is_written(argument)) {
        const bool is_out = (argument.is_out() && !starts_with(name, "_foreach")) ||
                            (starts_with(name, "rrelu_with_noise") && argument.name() == "noise");
        return is_out || (is_first && among(name, overwrite_self)) ? Use::overwrites : Use::updates;
    }
    if (among(name, update_running_statistics) && starts_with(argument.name(), "running_")) {
        return Use::updates;
    }
    // Flash attention keeps all of its generator's state in the argument before this one.
    if (ends_with(name, "flash_attention_backward") &&
        among(argument.name(), {"unused", "philox_offset"})) {
        return Use::shape_only;
    }
    const bool lends_shape = ends_with(name, "_like") || starts_with(name, "new_");
    return is_first && lends_shape ? Use::shape_only : Use::reads;
}

// Has the argument `tensor` used in another way while the argument `flag` equals `value`.
void add_switch(Rule &rule, std::string_view flag, bool value, std::string_view tensor, Use use) {
    if (rule.switched_uses.empty()) {
        rule.switched_uses = rule.uses;
    }
    for (size_t slot = 0; slot < rule.names.size(); slot++) {
        if (rule.names[slot] == flag) {
            rule.switch_slot = static_cast<int>(slot);
            rule.switch_value = value;
        } else if (rule.names[slot] == tensor) {
            rule.switched_uses[slot] = use;
        }
    }
}

void describe_switches(Rule &rule, std::string_view name) {
    if (among(name, update_running_statistics)) {
        add_switch(rule, "training", false, "running_mean", Use::reads);
        add_switch(rule, "training", false, "running_var", Use::reads);
    } else if (among(name, scale_self_by_beta)) {
        const Use unread = ends_with(name, "_") ? Use::overwrites : Use::shape_only;
        add_switch(rule, "beta", false, "self", unread);
    } else if (name == "_fused_sgd_") {
        add_switch(rule, "is_first_step", true, "momentum_buffer_list", Use::overwrites);
    } else if (std::count(rule.names.begin(), rule.names.end(), "dropout_p")) {
        // Without dropout, attention kernels return their generator's state unwritten.
        for (const char *state : {"philox_seed", "philox_offset", "rng_state"}) {
            add_switch(rule, "dropout_p", false, state, Use::shape_only);
        }
    }
}

void describe_dispatch(Rule &rule, const c10::OperatorHandle &op, bool is_aten) {
    using c10::DispatchKey;
    const bool can_split = rule.treatment == Treatment::compute ||
                           rule.treatment == Treatment::view || rule.treatment == Treatment::ignore;
    // Other libraries register as composite the kernels that write through raw pointers too.
    const bool is_composite =
        is_aten && can_split && op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
    rule.is_composite_on[FD_CPU] = is_composite && !op.hasKernelForDispatchKey(DispatchKey::CPU);
    rule.is_composite_on[FD_CUDA] = is_composite && !op.hasKernelForDispatchKey(DispatchKey::CUDA);
    rule.autocasts_on[FD_CPU] = is_aten && op.hasKernelForDispatchKey(DispatchKey::AutocastCPU);
    rule.autocasts_on[FD_CUDA] = is_aten && op.hasKernelForDispatchKey(DispatchKey::AutocastCUDA);
    rule.draws = op.hasTag(at::Tag::nondeterministic_seeded);
}

fd_id id_of(fd_recorder *recorder, const char *text) {
    return recorder ? fd_recorder_string(recorder, text) : 0;
}

bool is_trusted(const Rule &rule, std::string_view name) {
    const Treatment kinds[] = {Treatment::compute, Treatment::view,   Treatment::allocate,
                               Treatment::entry,   Treatment::escape, Treatment::ignore};
    return rule.is_aten && !among(name, spoil_an_input) &&
           std::find(std::begin(kinds), std::end(kinds), rule.treatment) != std::end(kinds);
}

Rule rule_without_schema(std::string_view name, fd_recorder *recorder) {
    Rule rule;
    if (starts_with(name, "autograd::engine::evaluate_function")) {
        rule.treatment = Treatment::backward_task;
    } else if (starts_with(name, "Torch-Compiled Region") || name == "CompiledFunction") {
        rule.treatment = Treatment::compiled_region;
        rule.name = id_of(recorder, "torch.compile");
    }
    // Another name is that of a range in C++ that we do not know, or of a Function in Python.
    rule.is_trusted = rule.treatment == Treatment::backward_task;
    return rule;
}

} // namespace

Rule make_rule(const at::RecordFunction &function, fd_recorder *recorder) {
    const auto operator_name = function.operator_name();
    const auto op =
        operator_name ? c10::Dispatcher::singleton().findSchema(*operator_name) : std::nullopt;
    const std::string_view full_name = function.name();
    if (!op) {
        return rule_without_schema(full_name, recorder);
    }
    const std::string_view space = full_name.substr(0, full_name.find("::"));
    const std::string_view name = full_name.substr(std::min(space.size() + 2, full_name.size()));
    const std::string_view aten_name = space == "aten" ? name : "";

    Rule rule;
    rule.has_schema = true;
    rule.is_aten = space == "aten";
    rule.treatment = treat(*op, space, name);
    rule.pattern = pattern_of(name);
    describe_dispatch(rule, *op, space == "aten");
    std::string parameters;
    for (const c10::Argument &argument : op->schema().arguments()) {
        if (argument.name() == "non_blocking" && among(aten_name, copies)) {
            rule.non_blocking_slot = static_cast<int>(rule.uses.size());
        }
        parameters += (rule.uses.empty() ? "" : ",") + argument.name();
        rule.uses.push_back(use_of(rule, aten_name, argument, rule.uses.empty()));
        rule.names.push_back(argument.name());
    }
    describe_switches(rule, aten_name);
    rule.is_trusted = is_trusted(rule, aten_name);
    if (among(aten_name, take_rows)) {
        rule.indices_slot = aten_name == "index_select" ? 2 : 1;
    }
    const bool is_listed = among(aten_name, nondeterministic);
    rule.traits =
        (among(aten_name, copies) ? FD_COPIES : 0) | (is_listed ? FD_NONDETERMINISTIC : 0);
    rule.traits |= rule.treatment == Treatment::hold ? FD_HOLDS : 0;
    rule.is_nondeterministic_on_cuda =
        among(aten_name, nondeterministic_on_cuda) || op->hasTag(at::Tag::nondeterministic_bitwise);
    const bool is_export = rule.treatment == Treatment::escape_if_outermost;
    rule.name = id_of(recorder, is_export ? "tolist or numpy" : function.name());
    rule.overload = id_of(recorder, function.overload_name());
    rule.parameters = id_of(recorder, parameters.c_str());
    return rule;
}

const Rule &RuleCache::add(const at::RecordFunction &function, fd_recorder *recorder) {
    return rules_.emplace(hash_of(function), make_rule(function, recorder)).first->second;
}

} // namespace firstdiff
