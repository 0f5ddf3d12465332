#include "repeats.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cstring>

namespace firstdiff::audit {
namespace {

// As in _audit/tensors.py, which copies the others.
constexpr size_t most_copied_bytes = size_t{1} << 30U;
constexpr size_t cpu_alignment = 64;

size_t span_of(const at::TensorBase &tensor) {
    return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

bool is_plain_on_cpu(const at::TensorBase &tensor) {
    const c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    return dense_storage(impl) && tensor.is_cpu() && has_memory(impl) && !tensor.is_quantized() &&
           !tensor.is_conj() && !tensor.is_neg();
}

// Strides and alignment choose the kernel, so they stay.
at::Tensor copy_tensor(const at::Tensor &tensor) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        return tensor;
    }
    const size_t span = span_of(tensor);
    const size_t width = tensor.itemsize();
    const size_t lead =
        reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % cpu_alignment / width;
    at::Tensor copy =
        at::detail::empty_cpu({static_cast<int64_t>(lead + span / width)}, tensor.scalar_type());
    copy.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      static_cast<int64_t>(lead));
    if (span) {
        memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), span);
    }
    return copy;
}

c10::IValue copy_value(const c10::IValue &value) {
    if (value.isTensor()) {
        return value.toTensor().defined() ? copy_tensor(value.toTensor()) : value;
    }
    if (!value.isTensorList() && !value.isOptionalTensorList()) {
        return value;
    }
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
        list.set(i, copy_value(list.get(i)));
    }
    return list;
}

bool have_same_bytes(const at::TensorBase &a, const at::TensorBase &b) {
    if (!is_plain_on_cpu(a) || !is_plain_on_cpu(b) || a.scalar_type() != b.scalar_type() ||
        a.sizes() != b.sizes() || a.strides() != b.strides()) {
        return false;
    }
    return !a.numel() || memcmp(a.const_data_ptr(), b.const_data_ptr(), span_of(a)) == 0;
}

bool have_same_tensors(const c10::IValue &a, const c10::IValue &b) {
    c10::SmallVector<const at::TensorBase *, 4> these;
    c10::SmallVector<const at::TensorBase *, 4> those;
    for_each_tensor(a, [&](const at::TensorBase &tensor) { these.push_back(&tensor); });
    for_each_tensor(b, [&](const at::TensorBase &tensor) { those.push_back(&tensor); });
    return std::equal(these.begin(), these.end(), those.begin(), those.end(),
                      [](auto *x, auto *y) { return have_same_bytes(*x, *y); });
}

bool is_written(Use use) { return use == Use::overwrites || use == Use::updates; }

c10::impl::GenericList list_of(Values values) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const c10::IValue &value : values) {
        list.push_back(value);
    }
    return list;
}

} // namespace

bool Repeat::takes(Values inputs) {
    bool is_plain = true;
    size_t bytes = 0;
    for (const c10::IValue &input : inputs) {
        is_plain &= !input.isDevice() || input.toDevice().is_cpu();
        for_each_tensor(input, [&](const at::TensorBase &tensor) {
            is_plain = is_plain && is_plain_on_cpu(tensor);
            bytes += is_plain ? span_of(tensor) : 0;
        });
    }
    return is_plain && bytes > 0 && bytes <= most_copied_bytes;
}

Repeat::Repeat(const c10::OperatorHandle &op, const Uses &uses, Values inputs)
    : op_(op), uses_(&uses), live_(inputs.begin(), inputs.end()) {
    kept_.reserve(inputs.size());
    std::transform(inputs.begin(), inputs.end(), std::back_inserter(kept_), copy_value);
}

bool Repeat::differs(Values outputs) {
    // Some backward ops write to what their schema says that they only read.
    const bool may_write_any = op_.operator_name().name.find("backward") != std::string::npos;
    arguments_.reserve(kept_.size());
    for (size_t slot = 0; slot < kept_.size(); slot++) {
        const bool may_write = may_write_any || is_written(uses()[slot]);
        arguments_.push_back(may_write ? copy_value(kept_[slot]) : kept_[slot]);
    }
    results_ = arguments_;
    const at::DisableRecordFunctionGuard unheard;
    op_.callBoxed(results_);
    for (size_t slot = 0; slot < kept_.size(); slot++) {
        if (is_written(uses()[slot]) && !have_same_tensors(live_[slot], arguments_[slot])) {
            return true;
        }
    }
    return !std::equal(outputs.begin(), outputs.end(), results_.begin(), results_.end(),
                       have_same_tensors);
}

std::vector<c10::IValue> Repeat::evidence(Values outputs) const {
    std::vector<c10::IValue> values = live_;
    values.insert(values.end(), kept_.begin(), kept_.end());
    values.insert(values.end(), arguments_.begin(), arguments_.end());
    values.emplace_back(list_of(Values(results_.data(), results_.size())));
    values.emplace_back(list_of(outputs));
    return values;
}

} // namespace firstdiff::audit
