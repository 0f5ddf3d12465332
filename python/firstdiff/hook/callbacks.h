// PyTorch's RecordFunction callbacks, which see every op on every thread and alter no dispatch.
#pragma once

#include <ATen/record_function.h>

namespace firstdiff {

void hear_ops(bool on);
// Alone, for the light level's leaf gradients. hear_ops includes them.
void hear_leaves(bool on);
// For one call that PyTorch would not report.
at::StepCallbacks op_callbacks();

} // namespace firstdiff
