// The light level, which hears of collectives without a callback for each op.
#pragma once

namespace firstdiff {

void hear_collectives(bool on);

} // namespace firstdiff
