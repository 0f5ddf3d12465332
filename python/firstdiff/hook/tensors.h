// PyTorch's tensors and storages as the recorder's structs.
#pragma once

#include <c10/core/GeneratorImpl.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/SmallVector.h>

#include "storages.h"

namespace firstdiff {

// `expand` can make a view with more elements than a trace can count.
constexpr int64_t most_elements = int64_t{1} << 55;

// Numbers generators as Storages does storages.
class Generators {
public:
    uint64_t number(const c10::intrusive_ptr<c10::GeneratorImpl> &generator);

private:
    std::mutex lock_;
    std::vector<std::pair<c10::weak_intrusive_ptr<c10::GeneratorImpl>, uint64_t>> known_;
    uint64_t count_ = 0;
};

// A hash of the state of a generator for the CPU or for CUDA.
uint64_t generator_state(c10::GeneratorImpl *generator);

fd_dtype dtype_of(c10::ScalarType type);
// Whether ops on it are carried out by other ops on plain tensors, as a DTensor's are. Ask this
// first: a wrapper may run Python to give its device or its sizes.
bool is_wrapper(const c10::TensorImpl *tensor);
// NULL unless its elements lie at strides in a storage of its own.
c10::StorageImpl *dense_storage(const c10::TensorImpl *tensor);
// Whether all the elements of one with a dense storage lie in it. FSDP shrinks storages to nothing.
bool has_memory(const c10::TensorImpl *tensor);
// The tensor itself, or a sparse one's indices and values.
c10::SmallVector<const c10::TensorImpl *, 3> parts_of(const c10::TensorImpl *tensor);
void set_device(fd_operand &operand, c10::Device device);
// Borrows the tensor's shape and strides.
fd_operand operand_of(Storages &storages, const c10::TensorImpl *tensor, uint32_t slot);

} // namespace firstdiff
