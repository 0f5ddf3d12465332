#include "tensors.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/util/hash.h>

#include <algorithm>

namespace firstdiff {
namespace {

// An element and strides for the tensors of zeros that forward-mode AD makes, which have no memory.
constexpr int64_t zeros[FD_MAX_DIMS] = {};

} // namespace

bool has_memory(const c10::TensorImpl *tensor) {
    const c10::StorageImpl *storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    if (!tensor->numel()) {
        return true;
    }
    int64_t last = tensor->storage_offset();
    const auto sizes = tensor->sizes();
    const auto strides = tensor->strides();
    for (size_t dim = 0; dim < sizes.size(); dim++) {
        last += (sizes[dim] - 1) * strides[dim];
    }
    return storage->data() &&
           static_cast<size_t>(last + 1) * tensor->itemsize() <= storage->nbytes();
}

uint64_t Generators::number(const c10::intrusive_ptr<c10::GeneratorImpl> &generator) {
    if (generator.get() == at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl()) {
        return 0;
    }
    const std::lock_guard<std::mutex> held(lock_);
    known_.erase(std::remove_if(known_.begin(), known_.end(),
                                [](const auto &entry) { return entry.first.expired(); }),
                 known_.end());
    for (const auto &[weak, number] : known_) {
        if (weak._unsafe_get_target() == generator.get()) {
            return number;
        }
    }
    known_.emplace_back(generator, ++count_);
    return count_;
}

uint64_t generator_state(c10::GeneratorImpl *generator) {
    if (generator->device().is_cuda()) {
        return c10::twang_mix64(c10::twang_mix64(generator->current_seed()) +
                                generator->get_offset());
    }
    auto *cpu = static_cast<at::CPUGeneratorImpl *>(generator);
    const at::mt19937_data_pod data = cpu->engine().data();
    // Every word changes when the state is refilled, so a few stand for all.
    uint64_t hash = static_cast<uint64_t>(data.left_);
    for (size_t word = 0; word < 8; word++) {
        hash = c10::twang_mix64(hash + data.state_[word]);
    }
    const uint64_t spare_samples =
        (cpu->next_float_normal_sample() ? 1U : 0U) | (cpu->next_double_normal_sample() ? 2U : 0U);
    return c10::twang_mix64(hash + spare_samples);
}

fd_dtype dtype_of(c10::ScalarType type) {
    using Type = c10::ScalarType;
    static constexpr std::pair<Type, fd_dtype> known[] = {
        {Type::Float, FD_FLOAT32},
        {Type::BFloat16, FD_BFLOAT16},
        {Type::Long, FD_INT64},
        {Type::Bool, FD_BOOL},
        {Type::Half, FD_FLOAT16},
        {Type::Double, FD_FLOAT64},
        {Type::Int, FD_INT32},
        {Type::Short, FD_INT16},
        {Type::Char, FD_INT8},
        {Type::Byte, FD_UINT8},
        {Type::UInt16, FD_UINT16},
        {Type::UInt32, FD_UINT32},
        {Type::UInt64, FD_UINT64},
        {Type::Float8_e4m3fn, FD_FLOAT8_E4M3FN},
        {Type::Float8_e4m3fnuz, FD_FLOAT8_E4M3FNUZ},
        {Type::Float8_e5m2, FD_FLOAT8_E5M2},
        {Type::Float8_e5m2fnuz, FD_FLOAT8_E5M2FNUZ},
        {Type::Float8_e8m0fnu, FD_FLOAT8_E8M0FNU},
        {Type::ComplexHalf, FD_COMPLEX32},
        {Type::ComplexFloat, FD_COMPLEX64},
        {Type::ComplexDouble, FD_COMPLEX128},
        // Quantized and packed types are fingerprinted by the integers that they store.
        {Type::QInt8, FD_INT8},
        {Type::QUInt8, FD_UINT8},
        {Type::QInt32, FD_INT32},
        {Type::Float4_e2m1fn_x2, FD_UINT8}};
    for (const auto &[theirs, ours] : known) {
        if (theirs == type) {
            return ours;
        }
    }
    return FD_DTYPE_UNKNOWN;
}

bool is_wrapper(const c10::TensorImpl *tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet wrappers({Key::Python, Key::FuncTorchBatched, Key::Batched,
                                            Key::FuncTorchGradWrapper, Key::Functionalize});
    return tensor->key_set().has_any(wrappers);
}

c10::StorageImpl *dense_storage(const c10::TensorImpl *tensor) {
    const bool is_dense = !is_wrapper(tensor) && !tensor->is_nested() && !tensor->is_meta() &&
                          !tensor->has_symbolic_sizes_strides() &&
                          tensor->layout() == c10::kStrided && tensor->has_storage() &&
                          tensor->dim() <= FD_MAX_DIMS && tensor->numel() < most_elements;
    return is_dense ? tensor->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

c10::SmallVector<const c10::TensorImpl *, 3> parts_of(const c10::TensorImpl *tensor) {
    if (!is_wrapper(tensor) && tensor->is_sparse()) {
        const auto *sparse = static_cast<const at::SparseTensorImpl *>(tensor);
        // The sparse tensor keeps its parts alive.
        return {sparse->indices().unsafeGetTensorImpl(), sparse->values().unsafeGetTensorImpl()};
    }
    if (!is_wrapper(tensor) && tensor->is_sparse_compressed()) {
        const auto *sparse = static_cast<const at::SparseCsrTensorImpl *>(tensor);
        return {sparse->compressed_indices().unsafeGetTensorImpl(),
                sparse->plain_indices().unsafeGetTensorImpl(),
                sparse->values().unsafeGetTensorImpl()};
    }
    return {tensor};
}

void set_device(fd_operand &operand, c10::Device device) {
    operand.device = device.is_cpu() ? FD_CPU : device.is_cuda() ? FD_CUDA : FD_OTHER_DEVICE;
    operand.device_index = std::max<int>(device.index(), 0);
}

fd_operand operand_of(Storages &storages, const c10::TensorImpl *tensor, uint32_t slot) {
    fd_operand operand{};
    operand.slot = slot;
    operand.tensor.dtype = dtype_of(c10::typeMetaToScalarType(tensor->dtype()));
    operand.device = FD_OTHER_DEVICE;
    c10::StorageImpl *storage = dense_storage(tensor);
    if (!storage) {
        return operand;
    }
    // A tensor may claim a device that its storage is not on, and must then not be read.
    if (tensor->is_cpu() == storage->device().is_cpu()) {
        set_device(operand, storage->device());
    }
    operand.tensor.ndim = static_cast<int>(tensor->dim());
    operand.tensor.shape = tensor->sizes().data();
    operand.tensor.strides = tensor->strides().data();
    operand.storage = storages.track(storage);
    if (!__atomic_load_n(&operand.storage->lineage, __ATOMIC_RELAXED) && tensor->requires_grad()) {
        __atomic_fetch_or(&operand.storage->lineage, FD_FROM_WEIGHTS, __ATOMIC_RELAXED);
    }
    operand.offset = tensor->storage_offset() * static_cast<int64_t>(tensor->itemsize());
    operand.signs = (tensor->is_conj() ? FD_CONJUGATED : 0) | (tensor->is_neg() ? FD_NEGATED : 0);
    if (tensor->_is_zerotensor()) {
        set_device(operand, c10::kCPU);
        operand.tensor.data = operand.tensor.strides = zeros;
        operand.offset = operand.signs = 0;
    } else if (operand.device != FD_OTHER_DEVICE && storage->data() && has_memory(tensor)) {
        operand.tensor.data = static_cast<const char *>(storage->data()) + operand.offset;
    }
    return operand;
}

} // namespace firstdiff
