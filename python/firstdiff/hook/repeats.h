// Does one of PyTorch's own ops on the CPU once more, for `audit --sample`. In Python that takes
// ten times as long as a small op. This only sorts out the repeats that agree: Python says which
// ops may be repeated, and judges each one that differs.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

#include "ops.h"

namespace firstdiff::audit {

class Repeat {
public:
    // Whether their tensors are plain ones on the CPU, and small enough to copy.
    static bool takes(Values inputs);

    // Before the job's own call.
    Repeat(const c10::OperatorHandle &op, const Uses &uses, Values inputs);
    // After it. It throws what the op throws.
    bool differs(Values outputs);

    // After `differs`: the job's arguments, their copies, and the repeat's arguments; then a list
    // of the repeat's results, and one of the job's.
    std::vector<c10::IValue> evidence(Values outputs) const;
    const Uses &uses() const { return *uses_; }

private:
    c10::OperatorHandle op_;
    const Uses *uses_;
    std::vector<c10::IValue> live_, kept_, arguments_, results_;
};

} // namespace firstdiff::audit
