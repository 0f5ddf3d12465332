// Work that PyTorch's callback does not see: compiled graphs, Triton kernels and extensions.
#pragma once

#include "session.h"

namespace firstdiff {

enum class Holds : uint32_t { read, updated, filled, overwritten, lent, integer, real, flag, text };

struct KernelOperand {
    uint32_t slot;
    Holds holds;
    int64_t integer; // or a tensor's `_cdata`, or a string's id
    double real;

    bool is_tensor() const { return holds <= Holds::lent; }
    bool is_written() const { return holds >= Holds::updated && holds <= Holds::overwritten; }
    c10::TensorImpl *tensor() const {
        return reinterpret_cast<c10::TensorImpl *>(integer); // NOLINT(performance-no-int-to-ptr)
    }
    at::TensorBase share() const {
        using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
        return at::TensorBase(Pointer::reclaim_copy(tensor()));
    }
};

using KernelOperands = c10::ArrayRef<KernelOperand>;

bool hears_kernels(const Thread &thread);
// fd_hook_kernel_end must follow.
void begin_kernel(Thread &thread, fd_id name, fd_id form, fd_id parameters,
                  KernelOperands operands);

// If `place` is a line of generated code, adds the user's frames that it was made from to `stack`.
fd_id inline_origin(fd_recorder *recorder, fd_id stack, const fd_python_place &place);

} // namespace firstdiff
