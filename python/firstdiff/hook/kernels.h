// Work that PyTorch's callback does not see: compiled graphs, Triton kernels and extensions.
#pragma once

#include "session.h"

namespace firstdiff {

// If `place` is a line of generated code, adds the user's frames that it was made from to `stack`.
fd_id inline_origin(fd_recorder *recorder, fd_id stack, const fd_python_place &place);

} // namespace firstdiff
