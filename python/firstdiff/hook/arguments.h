// An op's arguments in full, so that `firstdiff confirm` can call it again. A trace keeps less.
#pragma once

#include "ops.h"

namespace firstdiff {

// After the op has begun. It does nothing unless the op is to be replayed.
void note_arguments(const Thread &thread, const Rule &rule, Values inputs);

} // namespace firstdiff
