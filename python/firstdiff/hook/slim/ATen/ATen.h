// Stands in for PyTorch's header of this name, which declares every operator. ProcessGroup.hpp
// includes it and uses three. If a release uses more, _record/build.py falls back to the real one.
#pragma once

#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
