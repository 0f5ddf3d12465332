// What the recorder borrows from PyTorch: storages that stay alive, and threads.
#pragma once

#include "firstdiff/record.h"

namespace firstdiff {

const fd_host *torch_host();

} // namespace firstdiff
