// An op's arguments in full, so that `firstdiff confirm` can call it again. A trace keeps less.
#pragma once

#include "ops.h"

namespace firstdiff {

// After an op that is to be replayed has begun.
void note_arguments(const Rule &rule, Values inputs);

} // namespace firstdiff
