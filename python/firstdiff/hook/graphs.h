// CUDA graphs. No op runs during a capture, so its ops only show which tensors the graph takes and
// leaves. Each replay is then one op on those. _record/graphs.py has the other side.
#pragma once

#include "kernels.h"
#include "ops.h"

namespace firstdiff {

// For an op or a kernel that is being captured.
void capture_inputs(const Rule &rule, const char *name, Values inputs);
void capture_outputs(Values outputs);
void capture_kernel(KernelOperands operands);

} // namespace firstdiff
