#include "ops.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <exception>
#include <optional>

#include "arguments.h"
#include "encodings.h"
#include "exposure.h"
#include "firstdiff/replay.h"
#include "gpu.h"
#ifdef FIRSTDIFF_DISTRIBUTED
#include "collectives.h"
#endif

namespace firstdiff {
namespace {

using Report = void (*)(fd_call *, const fd_operand *);

void report_part(const Thread &thread, const c10::TensorImpl *part, const fd_operand &operand,
                 Report report) {
    report(thread.call.get(), &operand);
    if (part->is_quantized() && !is_wrapper(part)) {
        const Quantization quantization(part);
        const fd_operand numbers = quantization.operand(operand);
        report(thread.call.get(), &numbers);
    }
}

void report_tensor(Thread &thread, const at::TensorBase &tensor, uint32_t slot, Report report) {
    for (const c10::TensorImpl *part : parts_of(tensor.unsafeGetTensorImpl())) {
        const fd_operand operand = operand_of(thread.session->storages, part, slot);
        if (thread.reads_late && report == fd_call_read && operand.device == FD_CUDA) {
            thread.inputs.push_back(part->unsafe_storage());
        }
        if (thread.is_queued_copy) {
            note_pinning(operand);
        }
        if (thread.place.kind == FD_LAUNCH) {
            // A collective moves bytes alone, and its operands must outlive this call.
            report(thread.call.get(), &operand);
        } else {
            report_part(thread, part, operand, report);
        }
    }
    // Under forward-mode AD the op also computes with the tangent that the tensor carries.
    if (thread.place.kind == FD_COMPUTE && tensor.unsafeGetTensorImpl()->autograd_meta()) {
        const at::Tensor &tangent = tensor.unsafeGetTensorImpl()->_fw_grad(0, tensor);
        if (tangent.defined()) {
            report_tensor(thread, tangent, slot, report);
        }
    }
}

void report_text(const Thread &thread, uint32_t slot, const char *text) {
    fd_call_text(thread.call.get(), slot, fd_recorder_text(thread.recorder(), text));
}

void report_scalars(const Thread &thread, uint32_t slot, const c10::IValue &value) {
    fd_call *call = thread.call.get();
    if (value.isInt()) {
        fd_call_integer(call, slot, value.toInt());
    } else if (value.isDouble()) {
        fd_call_real(call, slot, value.toDouble());
    } else if (value.isBool()) {
        fd_call_flag(call, slot, value.toBool());
    } else if (value.isComplexDouble()) {
        fd_call_real(call, slot, value.toComplexDouble().real());
        fd_call_real(call, slot, value.toComplexDouble().imag());
    } else if (value.isString()) {
        report_text(thread, slot, value.toStringRef().c_str());
    } else if (value.isList()) {
        for (const c10::IValue &element : value.toListRef()) {
            report_scalars(thread, slot, element);
        }
    }
}

// Python's numbers reach many ops as tensors with no dimensions.
bool report_wrapped_number(const Thread &thread, uint32_t slot, const at::TensorBase &tensor) {
    const c10::TensorImpl *number = tensor.unsafeGetTensorImpl();
    if (!number->is_wrapped_number() || !number->is_cpu() || !dense_storage(number)) {
        return false;
    }
    const fd_dtype dtype = dtype_of(tensor.scalar_type());
    if (dtype == FD_INT64) {
        fd_call_integer(thread.call.get(), slot, *static_cast<const int64_t *>(number->data()));
    } else if (fd_dtype_size(dtype) && !tensor.is_complex()) {
        fd_call_real(thread.call.get(), slot, fd_dtype_value(dtype, number->data()));
    } else {
        return false;
    }
    return true;
}

void report_argument(Thread &thread, uint32_t slot, Use use, const c10::IValue &value) {
    if (use == Use::none) {
        return;
    }
    if (use == Use::dtype && value.isInt()) {
        const fd_dtype dtype = dtype_of(value.toScalarType());
        report_text(thread, slot,
                    dtype ? fd_dtype_name(dtype) : c10::toString(value.toScalarType()));
        return;
    }
    // Such as packed quantized weights. What it holds counts as an input that could not be read.
    if (value.isObject() && thread.place.kind == FD_COMPUTE) {
        fd_operand unread{};
        unread.slot = slot;
        unread.device = FD_OTHER_DEVICE;
        fd_call_read(thread.call.get(), &unread);
    }
    report_scalars(thread, slot, value);
    for_each_tensor(value, [&](const at::TensorBase &tensor) {
        if (use == Use::reads && report_wrapped_number(thread, slot, tensor)) {
            return;
        }
        const Report look = use == Use::shape_only ? fd_call_refer : fd_call_read;
        report_tensor(thread, tensor, slot, use == Use::overwrites ? fd_call_will_write : look);
        if (use == Use::overwrites || use == Use::updates) {
            thread.destinations.push_back({tensor, slot});
        }
    });
}

// Another library's op is given its outputs as it is its inputs, and may be lent a workspace.
// _record/kernels.py has the same rule for a workspace. Returns whether it has reported the value.
bool report_foreign_buffer(Thread &thread, const std::string &name, uint32_t slot, Use use,
                           const c10::IValue &value) {
    const c10::TensorImpl *tensor = value.isTensor() && value.toTensor().defined()
                                        ? value.toTensor().unsafeGetTensorImpl()
                                        : nullptr;
    if (!tensor || !dense_storage(tensor)) {
        return false;
    }
    if (tensor->dtype() == c10::kByte && (name.find("workspace") != std::string::npos ||
                                          name.find("scratch") != std::string::npos)) {
        report_lent(thread, operand_of(thread.session->storages, tensor, slot));
        return true;
    }
    if (use == Use::updates && is_blank(thread.session->storages.find(dense_storage(tensor)))) {
        report_argument(thread, slot, Use::overwrites, value);
        return true;
    }
    return false;
}

// NULL unless the op takes whole rows of its first argument, by one tensor of indices.
const c10::TensorImpl *row_indices(const Rule &rule, Values inputs) {
    if (rule.indices_slot < 0 || (inputs[1].isInt() && inputs[1].toInt() != 0)) {
        return nullptr;
    }
    const c10::IValue &given = inputs[rule.indices_slot];
    const bool is_single = given.isList() && given.toListRef().size() == 1;
    const c10::IValue &indices = is_single ? given.toListRef()[0] : given;
    return indices.isTensor() && indices.toTensor().defined()
               ? indices.toTensor().unsafeGetTensorImpl()
               : nullptr;
}

// Returns whether it has reported the first argument.
bool report_table(Thread &thread, const Rule &rule, Values inputs) {
    const c10::TensorImpl *indices = row_indices(rule, inputs);
    if (!indices || !dense_storage(indices) || !inputs[0].isTensor()) {
        return false;
    }
    const at::TensorBase &tensor = inputs[0].toTensor();
    const c10::TensorImpl *table = tensor.unsafeGetTensorImpl();
    if (!dense_storage(table) || !table->is_cpu() || table->is_quantized() ||
        (table->autograd_meta() && table->_fw_grad(0, tensor).defined())) {
        return false;
    }
    const fd_operand rows = operand_of(thread.session->storages, table, 0);
    const fd_operand chosen = operand_of(thread.session->storages, indices, rule.indices_slot);
    fd_call_read_rows(thread.call.get(), &rows, &chosen);
    return true;
}

bool has_data(const Thread &thread, const at::TensorBase &tensor) {
    const TrackedStorage *tracked =
        thread.session->storages.find(dense_storage(tensor.unsafeGetTensorImpl()));
    return tracked && tracked->has_data;
}

fd_kind kind_of(const Thread &thread, Treatment treatment, Values inputs) {
    switch (treatment) {
    case Treatment::view:
    case Treatment::hold:
        return FD_VIEW;
    case Treatment::allocate:
        return FD_ALLOCATE;
    case Treatment::resize:
        return has_data(thread, inputs[0].toTensor()) ? FD_VIEW : FD_ALLOCATE;
    case Treatment::entry:
    case Treatment::adopt_storage:
        return FD_ENTRY;
    case Treatment::escape:
        return FD_ESCAPE;
    case Treatment::collective:
        return FD_LAUNCH;
    default:
        return FD_COMPUTE;
    }
}

bool is_destination(const Thread &thread, const at::TensorBase &tensor) {
    return std::any_of(thread.destinations.begin(), thread.destinations.end(),
                       [&](const Destination &known) { return known.tensor.is_same(tensor); });
}

void report_results(Thread &thread, Values outputs) {
    for (const c10::IValue &output : outputs) {
        report_scalars(thread, FD_RESULT_SLOT, output);
        for_each_tensor(output, [&](const at::TensorBase &tensor) {
            if (!is_destination(thread, tensor)) {
                report_tensor(thread, tensor, FD_RESULT_SLOT, fd_call_write);
            }
        });
    }
}

// Such as the copy that an in-place op saves for backward, or the result of an op that threw.
void report_hidden_results(Thread &thread) {
    for (const Inner &inner : thread.inner) {
        const bool is_hidden = !inner.storage.expired() &&
                               !thread.session->storages.find(inner.storage._unsafe_get_target());
        const auto storage = is_hidden ? inner.storage.lock() : nullptr;
        if (!storage) {
            continue;
        }
        const auto elements = static_cast<int64_t>(storage->nbytes() / fd_dtype_size(inner.dtype));
        fd_operand operand{};
        operand.slot = FD_HIDDEN_SLOT;
        operand.storage = thread.session->storages.track(storage.get());
        set_device(operand, storage->device());
        operand.tensor.data = operand.device == FD_OTHER_DEVICE ? nullptr : storage->data();
        operand.tensor.dtype = inner.dtype;
        operand.tensor.ndim = 1;
        operand.tensor.shape = &elements;
        fd_call_write(thread.call.get(), &operand);
    }
}

// C++ makes lists of sizes and indices in this way. Python always says whether to pin the memory.
bool allocates_integers_for_cpp(const Rule &rule, Values inputs) {
    bool is_integer = false;
    for (size_t slot = 0; slot < inputs.size(); slot++) {
        if (rule.uses[slot] == Use::dtype && inputs[slot].isInt()) {
            is_integer = c10::isIntegralType(inputs[slot].toScalarType(), false);
        } else if (rule.names[slot] == "pin_memory" && !inputs[slot].isNone()) {
            return false;
        }
    }
    return is_integer && rule.names[0] == "size";
}

// PyTorch's own code fills some of its allocations through pointers, and so may a numpy array.
bool exposes_result(const Thread &thread, const Rule &rule, Values inputs) {
    if (thread.place.kind != FD_ALLOCATE) {
        return rule.treatment == Treatment::escape_if_outermost;
    }
    const size_t depth = thread.open.size();
    const bool is_in_composite = depth > 1 && thread.open[depth - 2].rule->is_composite_on[FD_CPU];
    const bool is_in_builtin_node = thread.place.node && thread.is_in_engine();
    return is_in_composite || is_in_builtin_node || allocates_integers_for_cpp(rule, inputs);
}

void expect_data(const Thread &thread, const c10::IValue &result) {
    for_each_tensor(result, [&](const at::TensorBase &tensor) {
        const c10::StorageImpl *storage = dense_storage(tensor.unsafeGetTensorImpl());
        if (TrackedStorage *tracked = thread.session->storages.find(storage)) {
            tracked->expects_data = true;
        }
    });
}

// Data that came without a write is known only now. An empty shell for it is not worth a record.
bool settle_entry(Thread &thread, Treatment treatment, Values outputs) {
    if (outputs.empty() || !outputs[0].isTensor() ||
        outputs[0].toTensor().unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
        return false;
    }
    const at::TensorBase &result = outputs[0].toTensor();
    if (treatment == Treatment::adopt_storage && has_data(thread, result)) {
        thread.place.kind = FD_VIEW;
        thread.begin(thread.place);
    }
    return is_wrapper(result.unsafeGetTensorImpl()) || result.numel() != 0 ||
           treatment == Treatment::entry;
}

// It has worked out shapes, and no value.
bool gives_only_meta(const Thread &thread, Values outputs) {
    bool has_meta = false;
    bool has_other = false;
    const auto look = [&](const at::TensorBase &tensor) {
        (!is_wrapper(tensor.unsafeGetTensorImpl()) && tensor.is_meta() ? has_meta : has_other) =
            true;
    };
    for (const Destination &destination : thread.destinations) {
        look(destination.tensor);
    }
    for (const c10::IValue &output : outputs) {
        for_each_tensor(output, look);
    }
    return has_meta && !has_other;
}

at::Generator generator_of(const Thread &thread, Values inputs) {
    bool may_use_gpu = thread.session->follows_gpus;
    for (const c10::IValue &input : inputs) {
        if (input.isGenerator() && input.toGenerator().defined()) {
            return input.toGenerator();
        }
        may_use_gpu &= !input.isDevice() || input.toDevice().is_cuda();
    }
    const auto gpu = may_use_gpu ? gpu_of(inputs) : std::nullopt;
    return gpu ? default_gpu_generator(*gpu) : at::detail::getDefaultCPUGenerator();
}

// A GPU's generator refuses to tell during a capture, which C++ may have begun out of our sight.
std::optional<uint64_t> state_of(const Thread &thread, const at::Generator &generator) {
    if (generator.device().is_cuda() && thread.session->captures > 0) {
        return std::nullopt;
    }
    try {
        return generator_state(generator.unsafeGetGeneratorImpl());
    } catch (const c10::Error &) {
        return std::nullopt;
    }
}

void follow_generator(Thread &thread, at::Generator generator, bool is_assumed) {
    if (const auto state = state_of(thread, generator)) {
        thread.draw.generator = thread.session->generators.number(generator.getIntrusivePtr());
        thread.draw.seed = generator.current_seed();
        thread.draw.state_before = *state;
        thread.generator = std::move(generator);
        thread.is_generator_assumed = is_assumed;
    }
}

// A sparse tensor is marked as its dense value. An op of ours makes that from the indices and the
// values, so that a difference can be followed back to them.
bool mark_dense_value(const Thread &thread, const fd_place &where, const c10::TensorImpl *tensor) {
    const auto parts = parts_of(tensor);
    // A collective may be replacing them on another thread.
    const auto is_in_flight = [&](const c10::TensorImpl *part) {
        const TrackedStorage *tracked = thread.session->storages.find(dense_storage(part));
        return tracked && __atomic_load_n(&tracked->launches, __ATOMIC_ACQUIRE);
    };
    DenseValue dense;
    if (std::any_of(parts.begin(), parts.end(), is_in_flight) || !dense.read(tensor)) {
        return false;
    }
    fd_call *call = thread.call.get();
    if (!thread.session->is_light) {
        fd_place place = where;
        place.kind = FD_COMPUTE;
        place.role = FD_NO_ROLE;
        place.name = fd_recorder_string(thread.recorder(), "dense value");
        thread.begin(place);
        for (const c10::TensorImpl *part : parts) {
            const fd_operand operand = operand_of(thread.session->storages, part, 0);
            fd_call_read(call, &operand);
        }
        const fd_operand result = dense.operand(FD_RESULT_SLOT);
        fd_call_write(call, &result);
        fd_call_end(call, false);
    }
    thread.begin(where);
    const fd_operand marked = dense.operand(0);
    fd_call_read(call, &marked);
    fd_call_end(call, false);
    return true;
}

uint32_t partial_trait(const Shard *shard) { return shard && shard->is_partial ? FD_PARTIAL : 0; }

// A storage that FSDP has shrunk holds no value, which is not the same as one we missed.
std::optional<fd_operand> marked_operand(const Thread &thread, const c10::TensorImpl *tensor,
                                         const Shard *shard) {
    fd_operand operand = operand_of(thread.session->storages, tensor, 0);
    if (operand.device != FD_OTHER_DEVICE && !operand.tensor.data && tensor->numel()) {
        return std::nullopt;
    }
    if (shard && operand.tensor.ndim) {
        operand.tensor.global_shape = shard->global_shape;
        operand.tensor.global_offset = shard->global_offset;
    }
    return operand;
}

} // namespace

void begin_op(Thread &thread, const Rule &rule, Treatment treatment, Values inputs) {
    thread.place.kind = kind_of(thread, treatment, inputs);
    thread.place.name = rule.name;
    thread.place.overload = rule.overload;
    thread.place.parameters = rule.parameters;
    thread.place.traits |= rule.traits;
    thread.exposes_result = exposes_result(thread, rule, inputs);
    thread.begin(thread.place);
    const bool is_trusted = trusts_op(thread) && fd_call_trust(thread.call.get());
    thread.reads_late =
        is_trusted && thread.session->follows_gpus && treatment == Treatment::compute;
    if (thread.place.kind == FD_ENTRY || thread.place.kind == FD_ALLOCATE) {
        return;
    }
    if (fd_call_will_replay(thread.call.get())) {
        note_arguments(rule, inputs);
    }
    if (thread.session->follows_gpus) {
        report_stream(thread, rule, inputs);
    }
    const Uses &uses = uses_of(rule, inputs);
    Use updating = Use::updates;
#ifdef FIRSTDIFF_DISTRIBUTED
    if (treatment == Treatment::collective) {
        updating = report_launch(thread, rule, inputs);
    }
#endif
    const bool is_foreign = !rule.is_aten && treatment == Treatment::compute;
    if (const auto gpu =
            is_foreign && thread.session->follows_gpus ? gpu_of(inputs) : std::nullopt) {
        assume_generator(thread, *gpu);
    }
    for (uint32_t slot = report_table(thread, rule, inputs) ? 1 : 0; slot < inputs.size(); slot++) {
        const Use use = uses[slot];
        if (is_foreign &&
            report_foreign_buffer(thread, rule.names[slot], slot, use, inputs[slot])) {
            continue;
        }
        report_argument(thread, slot, use == Use::updates ? updating : use, inputs[slot]);
    }
    // Inputs that the op leaves alone share the launch of its results.
    if (!thread.reads_late || !thread.destinations.empty()) {
        fd_call_start(thread.call.get());
    }
}

void end_op(Thread &thread, Treatment treatment, const at::RecordFunction &function) {
    const Values outputs = outputs_of(function);
    const bool threw =
        outputs.empty() && (function.num_outputs() > 0 || std::uncaught_exceptions() > 0);
    const bool is_shell = thread.place.kind == FD_ENTRY || thread.place.kind == FD_ALLOCATE;
    const bool is_void = treatment != Treatment::collective && gives_only_meta(thread, outputs);
    if (!is_void && (!is_shell || settle_entry(thread, treatment, outputs))) {
        for (const Destination &destination : thread.destinations) {
            report_tensor(thread, destination.tensor, destination.slot, fd_call_write);
        }
        if (treatment != Treatment::collective && thread.place.kind != FD_ESCAPE) {
            report_results(thread, outputs);
            report_hidden_results(thread);
        } else if (!outputs.empty()) {
            report_scalars(thread, FD_RESULT_SLOT, outputs[0]);
        }
        if (thread.generator.defined()) {
            thread.draw.state_after =
                state_of(thread, thread.generator).value_or(thread.draw.state_before);
            if (thread.draw.state_after != thread.draw.state_before) {
                fd_call_draw(thread.call.get(), &thread.draw);
            }
        }
        const uint64_t serial = fd_call_end(thread.call.get(), threw);
        thread.claim_nodes(serial);
        if (thread.exposes_result && !outputs.empty()) {
            expect_data(thread, outputs[0]);
        }
        thread.last_launch = treatment == Treatment::collective ? serial : thread.last_launch;
    }
    thread.is_queued_copy = thread.reads_late = false;
    thread.inputs.clear();
    thread.destinations.clear();
    thread.inner.clear();
    thread.generator = at::Generator();
}

void note_generator(Thread &thread, Values inputs) {
    if (thread.generator.defined() &&
        (!thread.is_generator_assumed ||
         state_of(thread, thread.generator) != thread.draw.state_before)) {
        return;
    }
    at::Generator generator = generator_of(thread, inputs);
    if (generator.device().is_cpu() || generator.device().is_cuda()) {
        follow_generator(thread, std::move(generator), false);
    }
}

void assume_generator(Thread &thread, c10::DeviceIndex device) {
    if (thread.session->follows_gpus) {
        follow_generator(thread, default_gpu_generator(device), true);
    }
}

void report_lent(const Thread &thread, const fd_operand &operand) {
    fd_call_refer(thread.call.get(), &operand);
    if (operand.storage) {
        operand.storage->expects_data = true;
    }
}

void note_inner_outputs(Thread &thread, const at::RecordFunction &function) {
    if (thread.place.kind != FD_COMPUTE) {
        return;
    }
    for (const c10::IValue &output : outputs_of(function)) {
        for_each_tensor(output, [&](const at::TensorBase &tensor) {
            c10::StorageImpl *storage = dense_storage(tensor.unsafeGetTensorImpl());
            const fd_dtype dtype = dtype_of(tensor.scalar_type());
            if (storage && dtype && !tensor._is_zerotensor() &&
                (thread.inner.empty() ||
                 thread.inner.back().storage._unsafe_get_target() != storage)) {
                thread.inner.push_back({weaken(storage), dtype});
            }
        });
    }
}

void mark(Thread &thread, fd_place where, const c10::TensorImpl *tensor, const Shard *shard) {
    if ((!is_wrapper(tensor) && tensor->is_meta()) || thread.session->captures > 0) {
        return;
    }
    where.traits |= partial_trait(shard);
    const auto parts = parts_of(tensor);
    if (parts.size() > 1 && mark_dense_value(thread, where, tensor)) {
        return;
    }
    thread.begin(where);
    for (const c10::TensorImpl *part : parts) {
        const auto operand = marked_operand(thread, part, part == tensor ? shard : nullptr);
        if (!operand) {
            return;
        }
        report_part(thread, part, *operand, fd_call_read);
    }
    fd_call_end(thread.call.get(), false);
}

void mark_each(Thread &thread, fd_place where, c10::ArrayRef<NamedTensor> tensors) {
    const fd_id module_class = where.module_class;
    bool has_begun = false;
    for (const NamedTensor &named : tensors) {
        where.name = static_cast<fd_id>(named.name);
        where.module_class = named.owner ? static_cast<fd_id>(named.owner) : module_class;
        // Tokens are followed through one tensor at a time.
        if (where.phase == FD_FORWARD || !dense_storage(named.tensor) ||
            named.tensor->is_quantized() || thread.session->captures > 0) {
            if (std::exchange(has_begun, false)) {
                fd_call_end(thread.call.get(), false);
            }
            mark(thread, where, named.tensor, named.shard);
        } else if (const auto operand = marked_operand(thread, named.tensor, named.shard)) {
            if (!std::exchange(has_begun, true)) {
                thread.begin(where);
                if (!thread.scopes.empty() && thread.scopes.back().follows_update &&
                    trusts_op(thread)) {
                    fd_call_trust(thread.call.get());
                }
            }
            fd_call_mark(thread.call.get(), where.name, where.module_class,
                         where.traits | partial_trait(named.shard), &*operand);
        }
    }
    if (has_begun) {
        fd_call_end(thread.call.get(), false);
    }
}

} // namespace firstdiff
