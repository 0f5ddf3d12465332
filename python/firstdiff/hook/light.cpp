// PyTorch cannot limit a callback to some ops, and DDP launches its collectives from C++. So each
// collective gets a kernel that passes the call on, and runs the usual callbacks around it.
#include "light.h"

#include <atomic>

#include "callbacks.h"
#include "ops.h"

namespace firstdiff {
namespace {

// Every call passes this key, after autograd and Python's subclasses. Only ops that make new
// tensors have a use for it.
constexpr c10::DispatchKey passing_key = c10::DispatchKey::BackendSelect;

std::atomic<bool> hears_collectives{false};

void pass_collective_on(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                        torch::jit::Stack *stack) {
    const c10::FunctionSchema &schema = op.schema();
    at::RecordFunction call(hears_collectives ? op_callbacks() : at::StepCallbacks{});
    const auto inputs = torch::jit::last(*stack, schema.arguments().size());
    call.before(std::cref(schema), Values(inputs.data(), inputs.size()));
    pass_on(op, keys, stack);
    call.setOutputs(torch::jit::last(*stack, schema.returns().size()));
}

bool is_collective(const c10::OperatorName &op) {
    return op.getNamespace() == "c10d" || op.getNamespace() == "_c10d_functional";
}

} // namespace

void pass_on(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, passing_key),
                       stack);
}

// The kernels stay, since another thread may be inside one.
void intercept(bool (*is_chosen)(const c10::OperatorName &), const c10::KernelFunction &kernel) {
    static auto *const handles = new std::vector<c10::RegistrationHandleRAII>;
    c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
        const auto op = is_chosen(name) ? dispatcher.findSchema(name) : std::nullopt;
        if (op && !op->hasKernelForDispatchKey(passing_key)) {
            handles->push_back(dispatcher.registerImpl(name, passing_key, kernel, std::nullopt,
                                                       nullptr, "registered by firstdiff"));
        }
    }
}

void hear_collectives(bool on) {
    if (on) {
        intercept(is_collective, c10::KernelFunction::makeFromBoxedFunction<pass_collective_on>());
    }
    hears_collectives = on;
}

} // namespace firstdiff
