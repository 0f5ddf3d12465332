// What a CUDA build of PyTorch says of its streams. It needs none of CUDA's headers.
#pragma once

#include <optional>

#include "ops.h"

namespace firstdiff {

// Does nothing with another build.
void follow_gpus(Session &session);
// Before each op on a GPU, since another tool may have taken PyTorch's one place for a listener.
void keep_hearing_streams(const Session &session);

// The GPU of an op's results, by its device argument or else its tensors.
std::optional<c10::DeviceIndex> gpu_of(Values inputs);
// For an op that has begun: names the stream of a non-blocking copy, or of a record_stream.
void report_stream(Thread &thread, const Rule &rule, Values inputs);
// For a tensor of a non-blocking copy.
void note_pinning(const fd_operand &operand);

at::Generator default_gpu_generator(c10::DeviceIndex device);

} // namespace firstdiff
