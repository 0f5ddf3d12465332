// Tensors whose memory alone does not give their values: sparse and quantized ones.
#pragma once

#include <vector>

#include "tensors.h"

namespace firstdiff {

// A sparse tensor as the dense one that it stands for, whatever the order of its entries.
class DenseValue {
public:
    // False unless the tensor is sparse, on the CPU and well formed.
    bool read(const c10::TensorImpl *tensor);
    // It borrows from this object and the tensor, and has a storage that nothing else has.
    fd_operand operand(uint32_t slot);

private:
    fd_tensor tensor_{};
    fd_sparse sparse_{};
    fd_storage storage_{};
    std::vector<int64_t> starts_;
    std::vector<char> values_;
};

// What turns a quantized tensor's integers into values, as one more tensor, of doubles: the scale
// and the zero point, or the axis and those of each channel.
class Quantization {
public:
    explicit Quantization(const c10::TensorImpl *tensor);
    // It borrows from this object. `integers` is the tensor's own operand.
    fd_operand operand(const fd_operand &integers) const;

private:
    std::vector<double> numbers_; // empty if they cannot be read
    int64_t count_ = 0;
};

} // namespace firstdiff
