// `--deterministic` asks PyTorch only to warn of ops that have no deterministic form, so that no
// job fails. But in that mode flash and efficient attention keep their nondeterministic backward
// kernels. So each gets a kernel that turns the strict mode on for its own call.
#include <ATen/Context.h>

#include <mutex>

#include "light.h"
#include "ops.h"

namespace firstdiff {
namespace {

// The mode is the process's, and each GPU's backward pass has a thread of its own.
class StrictMode {
public:
    StrictMode() {
        const std::lock_guard<std::mutex> held(lock_);
        at::Context &context = at::globalContext();
        is_user_ = users_ > 0 ||
                   (context.deterministicAlgorithms() && context.deterministicAlgorithmsWarnOnly());
        if (is_user_ && users_++ == 0) {
            context.setDeterministicAlgorithms(true, false);
        }
    }

    ~StrictMode() {
        const std::lock_guard<std::mutex> held(lock_);
        if (is_user_ && --users_ == 0) {
            at::globalContext().setDeterministicAlgorithms(true, true);
        }
    }

    StrictMode(const StrictMode &) = delete;
    StrictMode &operator=(const StrictMode &) = delete;

private:
    static inline std::mutex lock_;
    static inline int users_ = 0;
    bool is_user_;
};

// The strict mode would refuse such a call.
bool asks_for_splits(const c10::FunctionSchema &schema, const torch::jit::Stack &stack) {
    const auto slot = schema.argumentIndexWithName("num_splits_key");
    const Values inputs = last_of(Values(stack.data(), stack.size()), schema.arguments().size());
    return slot && inputs[*slot].isInt() && inputs[*slot].toInt() > 1;
}

void run_strictly(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                  torch::jit::Stack *stack) {
    std::optional<StrictMode> strict;
    if (!asks_for_splits(op.schema(), *stack)) {
        strict.emplace();
    }
    pass_on(op, keys, stack);
}

bool has_strict_form(const c10::OperatorName &op) {
    return op.name == "aten::_scaled_dot_product_flash_attention_backward" ||
           op.name == "aten::_scaled_dot_product_efficient_attention_backward" ||
           op.name == "aten::_flash_attention_backward" ||
           op.name == "aten::_efficient_attention_backward";
}

} // namespace
} // namespace firstdiff

// It lasts as long as the process, like the other settings of `--deterministic`.
extern "C" FD_API bool fd_hook_pin_attention() {
    try {
        firstdiff::intercept(firstdiff::has_strict_form,
                             c10::KernelFunction::makeFromBoxedFunction<firstdiff::run_strictly>());
        return true;
    } catch (const std::exception &) {
        return false;
    }
}
