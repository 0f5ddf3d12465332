// Describes one op to the recorder, from its boxed arguments and results.
#pragma once

#include "session.h"

namespace firstdiff {

using Values = c10::ArrayRef<const c10::IValue>;

// A boxed call, as torch.func and TorchScript make, reports the caller's whole stack. The op's own
// values are on top.
inline Values last_of(Values stack, size_t count) {
    return stack.slice(stack.size() - std::min(count, stack.size()));
}

inline Values outputs_of(const at::RecordFunction &function) {
    const Values stack(function.outputs().data(), function.outputs().size());
    return last_of(stack, function.num_outputs());
}

template <typename Visitor> void for_each_tensor(const c10::IValue &value, const Visitor &visit) {
    if (value.isTensor()) {
        if (value.toTensor().defined()) {
            visit(value.toTensor());
        }
    } else if (value.isList()) {
        for (const c10::IValue &element : value.toListRef()) {
            for_each_tensor(element, visit);
        }
    }
}

// `thread.place` says where it is.
void begin_op(Thread &thread, const Rule &rule, Treatment treatment, Values inputs);
void end_op(Thread &thread, Treatment treatment, const at::RecordFunction &function);
// For an op that runs inside the one being recorded, or is that one.
void note_generator(Thread &thread, Values inputs);
// Code outside ATen draws from the GPU's default generator without saying so.
void assume_generator(Thread &thread, c10::DeviceIndex device);

void note_inner_outputs(Thread &thread, const at::RecordFunction &function);

// Whether it was allocated in our sight, and nothing has written it.
inline bool is_blank(const fd_storage *storage) {
    return storage && storage->serial && !storage->has_data && !storage->expects_data;
}

// For a workspace, whose contents are neither an input nor a result.
void report_lent(const Thread &thread, const fd_operand &operand);

// A DTensor's local part. _adapters/dtensor.py has the other side.
struct Shard {
    const int64_t *global_shape;
    const int64_t *global_offset;
    bool is_partial;
};

// `shard` is NULL for a whole tensor.
void mark(Thread &thread, fd_place where, const c10::TensorImpl *tensor, const Shard *shard);

// _record/trace.py has the other side.
struct NamedTensor {
    uint64_t name;
    uint64_t owner; // its model's class, or 0
    const c10::TensorImpl *tensor;
    const Shard *shard;
};

void mark_each(Thread &thread, fd_place where, c10::ArrayRef<NamedTensor> tensors);

} // namespace firstdiff
