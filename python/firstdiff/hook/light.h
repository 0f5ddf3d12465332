// The light level, which hears of collectives without a callback for each op.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace firstdiff {

void hear_collectives(bool on);

// Has each call of the chosen ops go to `kernel`, which must `pass_on` the call.
void intercept(bool (*is_chosen)(const c10::OperatorName &), const c10::KernelFunction &kernel);
void pass_on(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack);

} // namespace firstdiff
