#include "tensors.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/util/hash.h>
#include <dlfcn.h>

#include <algorithm>
#include <atomic>

// ATen/Parallel.h would need the compiler's own OpenMP, a second runtime beside PyTorch's.
namespace at {
TORCH_API int get_num_threads();
TORCH_API bool in_parallel_region();
} // namespace at

namespace firstdiff {
namespace {

constexpr size_t sweep_slack = 2048;

const void *pin(fd_storage *storage, size_t *bytes) {
    auto strong = static_cast<TrackedStorage *>(storage)->weak.lock();
    const void *start = strong ? strong->data() : nullptr;
    if (start) {
        *bytes = strong.release()->nbytes();
    }
    return start;
}

void unpin(fd_storage *storage) {
    c10::raw::intrusive_ptr::decref(
        static_cast<TrackedStorage *>(storage)->weak._unsafe_get_target());
}

struct Tasks {
    size_t count;
    void (*task)(void *, size_t);
    void *context;
    std::atomic<size_t> next{0};
};

void take_tasks(void *context) {
    auto *tasks = static_cast<Tasks *>(context);
    for (size_t index = tasks->next++; index < tasks->count; index = tasks->next++) {
        tasks->task(tasks->context, index);
    }
}

// Borrows the team of threads that the job's own ops use.
void run_in_parallel(size_t count, void (*task)(void *, size_t), void *context) {
    using StartTeam = void (*)(void (*)(void *), void *, unsigned, unsigned);
    static void *const torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    static const auto start_team =
        reinterpret_cast<StartTeam>(torch ? dlsym(torch, "GOMP_parallel") : nullptr);
    Tasks tasks{count, task, context};
    const int threads = at::get_num_threads();
    if (start_team && threads > 1 && !at::in_parallel_region()) {
        start_team(take_tasks, &tasks, static_cast<unsigned>(threads), 0);
    } else {
        take_tasks(&tasks);
    }
}

bool fits_in_storage(const c10::TensorImpl *tensor, const c10::StorageImpl *storage) {
    if (!tensor->numel()) {
        return true;
    }
    int64_t last = tensor->storage_offset();
    const auto sizes = tensor->sizes();
    const auto strides = tensor->strides();
    for (size_t dim = 0; dim < sizes.size(); dim++) {
        last += (sizes[dim] - 1) * strides[dim];
    }
    return static_cast<size_t>(last + 1) * tensor->itemsize() <= storage->nbytes();
}

} // namespace

TrackedStorage *Storages::track(c10::StorageImpl *storage) {
    // Destroyed after the lock is released: the last weak pointer to a storage may take the GIL.
    std::vector<WeakStorage> expired;
    const std::lock_guard<std::mutex> held(lock_);
    const auto found = tracked_.find(storage);
    if (found != tracked_.end()) {
        return &found->second;
    }
    if (tracked_.size() >= next_sweep_) {
        for (auto entry = tracked_.begin(); entry != tracked_.end();) {
            if (entry->second.weak.expired() && !entry->second.launches) {
                expired.push_back(std::move(entry->second.weak));
                entry = tracked_.erase(entry);
            } else {
                ++entry;
            }
        }
        next_sweep_ = 2 * tracked_.size() + sweep_slack;
    }
    WeakStorage weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    return &tracked_.try_emplace(storage, std::move(weak)).first->second;
}

TrackedStorage *Storages::find(c10::StorageImpl *storage) {
    const std::lock_guard<std::mutex> held(lock_);
    const auto found = tracked_.find(storage);
    return found == tracked_.end() ? nullptr : &found->second;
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

const fd_host *torch_host() {
    static const fd_parallel parallel = {run_in_parallel};
    static const fd_host host = {pin, unpin, &parallel};
    return &host;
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
                          tensor->dim() <= FD_MAX_DIMS;
    return is_dense ? tensor->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

c10::SmallVector<const c10::TensorImpl *, 2> parts_of(const c10::TensorImpl *tensor) {
    if (tensor->is_sparse() && !is_wrapper(tensor)) {
        const auto *sparse = static_cast<const at::SparseTensorImpl *>(tensor);
        // The sparse tensor keeps its parts alive.
        return {sparse->indices().unsafeGetTensorImpl(), sparse->values().unsafeGetTensorImpl()};
    }
    return {tensor};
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
    if (tensor->is_cpu() || tensor->is_cuda()) {
        operand.device = tensor->is_cpu() ? FD_CPU : FD_CUDA;
    }
    operand.device_index = std::max<int>(storage->device().index(), 0);
    operand.tensor.ndim = static_cast<int>(tensor->dim());
    operand.tensor.shape = tensor->sizes().data();
    operand.tensor.strides = tensor->strides().data();
    operand.storage = storages.track(storage);
    operand.offset = tensor->storage_offset() * static_cast<int64_t>(tensor->itemsize());
    if (tensor->is_cpu() && storage->data() && fits_in_storage(tensor, storage)) {
        operand.tensor.data = static_cast<const char *>(storage->data()) + operand.offset;
    }
    return operand;
}

} // namespace firstdiff
