// PyTorch's RecordFunction callbacks, which see every op on every thread and alter no dispatch.
#pragma once

namespace firstdiff {

void set_callbacks(bool on);

} // namespace firstdiff
