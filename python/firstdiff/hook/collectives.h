// Built only where PyTorch has torch.distributed.
#pragma once

#include "ops.h"

namespace firstdiff {

// Describes the group and the peer. Returns what this rank does with the tensors that others
// update: in a broadcast, the root only reads them and the rest only receive.
Use report_launch(Thread &thread, const Rule &rule, Values inputs);

} // namespace firstdiff
