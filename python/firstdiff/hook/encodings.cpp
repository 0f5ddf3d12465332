// All is read through pointers. An op of ours would show in the job's profiler and dispatch modes.
#include "encodings.h"

#include <ATen/quantized/QTensorImpl.h>

#include <algorithm>
#include <cstring>

namespace firstdiff {
namespace {

using Impl = const c10::TensorImpl *;

bool is_plain_on_cpu(Impl tensor) {
    return dense_storage(tensor) && tensor->is_cpu() && !tensor->is_conj() && !tensor->is_neg() &&
           has_memory(tensor);
}

// By its row-major position.
const char *element(Impl tensor, int64_t position) {
    int64_t offset = position;
    if (!tensor->is_contiguous()) {
        offset = 0;
        for (int64_t dim = tensor->dim(); dim-- > 0;) {
            offset += position % tensor->sizes()[dim] * tensor->strides()[dim];
            position /= tensor->sizes()[dim];
        }
    }
    return static_cast<const char *>(tensor->data()) + offset * tensor->itemsize();
}

fd_dtype element_type(Impl tensor) { return dtype_of(c10::typeMetaToScalarType(tensor->dtype())); }

int64_t index_at(Impl indices, int64_t position) {
    return static_cast<int64_t>(fd_dtype_value(element_type(indices), element(indices, position)));
}

// A run of stored values: its position in the dense tensor, and which run of `values` it is. Both
// count in runs.
using Entry = std::pair<int64_t, int64_t>;

// These two give the number of dimensions that the entries span, or -1 if an index is out of range:
// by default PyTorch does not check them.
int64_t list_coordinates(c10::IntArrayRef shape, Impl indices, std::vector<Entry> &entries) {
    const int64_t dims = indices->sizes()[0];
    const int64_t count = indices->sizes()[1];
    for (int64_t entry = 0; entry < count; entry++) {
        int64_t position = 0;
        for (int64_t dim = 0; dim < dims; dim++) {
            const int64_t index = index_at(indices, dim * count + entry);
            if (index < 0 || index >= shape[dim]) {
                return -1;
            }
            position = position * shape[dim] + index;
        }
        entries.emplace_back(position, entry);
    }
    return dims;
}

int64_t list_compressed(Impl tensor, c10::ArrayRef<Impl> parts, std::vector<Entry> &entries) {
    const Impl ends = parts[0];
    const Impl indices = parts[1];
    const c10::Layout layout = tensor->layout();
    const bool has_blocks = layout == c10::kSparseBsr || layout == c10::kSparseBsc;
    const bool is_by_rows = layout == c10::kSparseCsr || layout == c10::kSparseBsr;
    const int64_t batch_dims = ends->dim() - 1;
    if (batch_dims < 0 || tensor->dim() < batch_dims + 2 || indices->dim() != ends->dim() ||
        parts[2]->dim() < batch_dims + (has_blocks ? 3 : 1) || !ends->numel()) {
        return -1;
    }
    const int64_t rows = tensor->sizes()[batch_dims];
    const int64_t columns = tensor->sizes()[batch_dims + 1];
    const int64_t height = has_blocks ? parts[2]->sizes()[batch_dims + 1] : 1;
    const int64_t width = has_blocks ? parts[2]->sizes()[batch_dims + 2] : 1;
    const int64_t lines = ends->sizes().back() - 1;
    const int64_t stored = indices->sizes().back();
    for (int64_t each = 0; each < ends->numel() / (lines + 1) * lines; each++) {
        const int64_t batch = each / lines;
        const int64_t line = each % lines;
        const int64_t first = index_at(ends, each + batch);
        const int64_t end = index_at(ends, each + batch + 1);
        if (first < 0 || end > stored || (batch + 1) * stored > indices->numel()) {
            return -1;
        }
        for (int64_t block = batch * stored + first; block < batch * stored + end; block++) {
            const int64_t index = index_at(indices, block);
            if (index < 0 || index >= (is_by_rows ? columns : rows)) {
                return -1;
            }
            for (int64_t inside = 0; inside < height * width; inside++) {
                const int64_t row = (is_by_rows ? line : index) * height + inside / width;
                const int64_t column = (is_by_rows ? index : line) * width + inside % width;
                entries.emplace_back((batch * rows + row) * columns + column,
                                     block * height * width + inside);
            }
        }
    }
    return batch_dims + 2;
}

template <typename Number> void add_element(char *sum, const char *term) {
    Number numbers[2];
    memcpy(static_cast<void *>(&numbers[0]), sum, sizeof(Number));
    memcpy(static_cast<void *>(&numbers[1]), term, sizeof(Number));
    numbers[0] = static_cast<Number>(numbers[0] + numbers[1]);
    memcpy(sum, &numbers[0], sizeof(Number));
}

using Adder = void (*)(char *, const char *);

// NULL for a dtype that PyTorch cannot add either.
Adder adder_of(fd_dtype dtype) {
    static constexpr std::pair<fd_dtype, Adder> adders[] = {
        {FD_FLOAT32, add_element<float>},
        {FD_FLOAT64, add_element<double>},
        {FD_FLOAT16, add_element<c10::Half>},
        {FD_BFLOAT16, add_element<c10::BFloat16>},
        {FD_COMPLEX64, add_element<c10::complex<float>>},
        {FD_COMPLEX128, add_element<c10::complex<double>>},
        {FD_BOOL, add_element<bool>},
        {FD_INT8, add_element<uint8_t>},
        {FD_UINT8, add_element<uint8_t>},
        {FD_INT16, add_element<uint16_t>},
        {FD_INT32, add_element<uint32_t>},
        {FD_INT64, add_element<uint64_t>}};
    for (const auto &[known, adder] : adders) {
        if (known == dtype) {
            return adder;
        }
    }
    return nullptr;
}

} // namespace

// Entries at one position are added to 0 in their stored order, as `to_dense` does, and as the
// backward pass does that makes the same gradient densely.
bool DenseValue::read(Impl tensor) {
    const auto parts = parts_of(tensor);
    if (parts.size() == 1 || !std::all_of(parts.begin(), parts.end(), is_plain_on_cpu) ||
        tensor->dim() > FD_MAX_DIMS || tensor->numel() >= most_elements) {
        return false;
    }
    const c10::IntArrayRef shape = tensor->sizes();
    const Impl values = parts.back();
    const Adder add = adder_of(element_type(values));
    std::vector<Entry> entries;
    const int64_t dims = parts.size() == 2 ? list_coordinates(shape, parts[0], entries)
                                           : list_compressed(tensor, parts, entries);
    if (!add || dims < 0) {
        return false;
    }
    const int64_t length = c10::multiply_integers(shape.slice(dims));
    const size_t width = values->itemsize();
    if (!std::is_sorted(entries.begin(), entries.end())) {
        std::sort(entries.begin(), entries.end());
    }
    for (const auto &[position, run] : entries) {
        if ((run + 1) * length > values->numel()) {
            return false;
        }
        if (starts_.empty() || starts_.back() != position * length) {
            starts_.push_back(position * length);
            values_.resize(values_.size() + length * width);
        }
        char *sum = values_.data() + values_.size() - length * width;
        for (int64_t i = 0; i < length; i++) {
            add(sum + i * width, element(values, run * length + i));
        }
    }
    tensor_.data = values_.data();
    tensor_.dtype = element_type(values);
    tensor_.ndim = static_cast<int>(shape.size());
    tensor_.shape = shape.data();
    sparse_ = {starts_.data(), static_cast<int64_t>(starts_.size()), length};
    return true;
}

fd_operand DenseValue::operand(uint32_t slot) {
    fd_operand operand{};
    operand.tensor = tensor_;
    operand.sparse = &sparse_;
    operand.storage = &storage_;
    operand.slot = slot;
    return operand;
}

Quantization::Quantization(Impl tensor) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the getter is not const
    const auto quantizer =
        static_cast<at::QTensorImpl *>(const_cast<c10::TensorImpl *>(tensor))->quantizer();
    if (const auto *whole = dynamic_cast<at::PerTensorAffineQuantizer *>(quantizer.get())) {
        numbers_ = {whole->scale(), static_cast<double>(whole->zero_point())};
    } else if (const auto *each = dynamic_cast<at::PerChannelAffineQuantizer *>(quantizer.get())) {
        numbers_ = {static_cast<double>(each->axis())};
        for (const at::Tensor &list : {each->scales(), each->zero_points()}) {
            const Impl part = list.unsafeGetTensorImpl();
            if (!is_plain_on_cpu(part)) {
                numbers_.clear();
                break;
            }
            for (int64_t i = 0; i < part->numel(); i++) {
                numbers_.push_back(fd_dtype_value(element_type(part), element(part, i)));
            }
        }
    }
    count_ = static_cast<int64_t>(numbers_.size());
}

fd_operand Quantization::operand(const fd_operand &integers) const {
    fd_operand operand{};
    operand.slot = integers.slot;
    operand.tensor.dtype = FD_FLOAT64;
    operand.device = FD_OTHER_DEVICE;
    if (count_ && integers.storage) {
        operand.device = FD_CPU;
        operand.tensor.data = numbers_.data();
        operand.tensor.ndim = 1;
        operand.tensor.shape = &count_;
        operand.storage = &static_cast<TrackedStorage *>(integers.storage)->quantizer;
    }
    return operand;
}

} // namespace firstdiff
