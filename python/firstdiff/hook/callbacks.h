// PyTorch's RecordFunction callbacks, which see every op on every thread and alter no dispatch.
#pragma once

#include <ATen/record_function.h>

#include "rules.h"

namespace firstdiff {

void hear_ops(bool on);
// Alone, for the light level's leaf gradients. hear_ops includes them.
void hear_leaves(bool on);
// For one call that PyTorch would not report.
at::StepCallbacks op_callbacks();
// Whether this call goes to the op's kernel as it is, and is not handed on as other calls.
bool runs_own_kernel(const Rule &rule, c10::ArrayRef<const c10::IValue> inputs);

} // namespace firstdiff
