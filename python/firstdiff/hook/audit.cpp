// `firstdiff audit`: shows Python each op just before and after it runs, and lets it fetch the op's
// values. A dispatch mode could do that without C++, but PyTorch takes other paths under one, and
// the job's results would change. _audit/bridge.py is the other side.
#include <ATen/TracerMode.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <exception>
#include <optional>

#include "callbacks.h"
#include "ops.h"
#include "python_stack.h"
#include "repeats.h"

// Declared here, since a Python need not come with its headers.
// NOLINTBEGIN(readability-identifier-naming, readability-redundant-declaration)
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int state);
void *PyObject_CallFunction(void *callable, const char *format, ...);
int PyObject_IsTrue(void *object);
void PyErr_Fetch(void **type, void **value, void **traceback);
void PyErr_Restore(void *type, void *value, void *traceback);
int Py_AddPendingCall(int (*function)(void *), void *argument);
void Py_DecRef(void *object);
}
// NOLINTEND(readability-identifier-naming, readability-redundant-declaration)

namespace firstdiff::audit {
namespace {

struct Listener {
    void *before = nullptr;
    void *after = nullptr;
    void *mismatch = nullptr;
    std::atomic<double> rate{0};
    std::atomic<bool> only_repeats{false};
    std::atomic<uint64_t> agreeing_repeats{0};
    std::atomic<uint64_t> collectives{0};
    std::atomic<uint64_t> compiled_regions{0};
    at::CallbackHandle handle = 0;
};

struct ThreadState {
    int muted = 0;
    bool is_autograd_worker = false;
    uint64_t random = 0x9e3779b97f4a7c15U; // its own, and the same on every rank
    RuleCache rules;
    std::unordered_map<uint64_t, c10::OperatorHandle> repeatable; // without Python, by `form_of`
    Values values;                                                // what Python may fetch now
    const Uses *uses = nullptr;
};

struct Call : at::ObserverContext {
    bool is_wanted = false;
    uint64_t form = 0;
    std::optional<Repeat> repeat;
    int exceptions = std::uncaught_exceptions();
};

struct PythonError {
    void *parts[3] = {};
    void fetch() { PyErr_Fetch(&parts[0], &parts[1], &parts[2]); }
    void restore() const { PyErr_Restore(parts[0], parts[1], parts[2]); }
};

Listener listener;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization, cert-err58-cpp): PyTorch catches it
thread_local ThreadState state;

int raise_later(void *pointer) {
    const std::unique_ptr<PythonError> error(static_cast<PythonError *>(pointer));
    error->restore();
    return -1;
}

// Python lets only a signal handler's error escape, such as Ctrl-C. It cannot be thrown through
// PyTorch's callbacks, so the interpreter raises it at the job's next line.
template <typename... Arguments>
bool call_python(void *function, const char *format, Arguments... arguments) {
    const int gil = PyGILState_Ensure();
    PythonError earlier;
    earlier.fetch();
    void *result = PyObject_CallFunction(function, format, arguments...);
    const bool answer = result && PyObject_IsTrue(result) == 1;
    if (!result) {
        auto *error = new PythonError;
        error->fetch();
        Py_AddPendingCall(raise_later, error);
    }
    Py_DecRef(result);
    earlier.restore();
    PyGILState_Release(gil);
    state.values = {};
    return answer;
}

// Tensors become new views of the same memory, so that autograd and subclasses see none of this.
c10::IValue plain(const c10::IValue &value, Use use) {
    if (value.isTensor()) {
        const at::Tensor &tensor = value.toTensor();
        if (!tensor.defined()) {
            return {};
        }
        const c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
        TORCH_CHECK(dense_storage(impl) && has_memory(impl) && !tensor.is_quantized(), "not dense");
        return at::Tensor(tensor.tensor_data());
    }
    if (value.isList()) {
        c10::impl::GenericList list(c10::AnyType::get());
        for (const c10::IValue &element : value.toListRef()) {
            list.push_back(plain(element, use));
        }
        return list;
    }
    if (use == Use::dtype && value.isInt()) {
        const fd_dtype dtype = dtype_of(value.toScalarType());
        TORCH_CHECK(dtype, "an unknown dtype");
        return fd_dtype_name(dtype);
    }
    return value;
}

void fetch_values(const c10::OperatorHandle & /*op*/, torch::jit::Stack *stack) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (size_t slot = 0; slot < state.values.size(); slot++) {
        const bool has_use = state.uses && !state.uses->empty();
        const Use use = has_use ? (*state.uses)[slot % state.uses->size()] : Use::reads;
        list.push_back(plain(state.values[slot], use));
    }
    stack->emplace_back(list);
}

bool is_sampled() {
    state.random = state.random * 6364136223846793005U + 1442695040888963407U;
    return static_cast<double>(state.random >> 11U) * 0x1p-53 < listener.rate;
}

// A communication library's own threads copy buffers that others are still writing.
bool is_jobs_thread() {
    fd_python_frame frame;
    return state.is_autograd_worker || fd_python_frames(&frame, 1) > 0;
}

std::string letters_of(const Uses &uses) {
    std::string letters;
    for (const Use use : uses) {
        letters += "-rsoud"[static_cast<size_t>(use)];
    }
    return letters;
}

// An op with its flags, such as `non_blocking`, which decide whether it may be repeated.
uint64_t form_of(const Rule &rule, Values inputs) {
    auto form = static_cast<uint64_t>(reinterpret_cast<uintptr_t>(&rule));
    for (const c10::IValue &input : inputs) {
        form = form * 1000003 + (input.isBool() && input.toBool() ? 1 : 0);
    }
    return form;
}

bool begin_repeat(Call &call, const Rule &rule, Values inputs) {
    const auto known = state.repeatable.find(call.form);
    if (!listener.only_repeats || known == state.repeatable.end() ||
        at::tracer::impl::is_dispatch_enabled() || !Repeat::takes(inputs)) {
        return false;
    }
    call.repeat.emplace(known->second, uses_of(rule, inputs), inputs);
    return true;
}

void end_repeat(const at::RecordFunction &function, Repeat &repeat) {
    if (!repeat.differs(outputs_of(function))) {
        listener.agreeing_repeats++;
        return;
    }
    const std::vector<c10::IValue> evidence = repeat.evidence(outputs_of(function));
    state.values = Values(evidence.data(), evidence.size());
    state.uses = &repeat.uses();
    call_python(listener.mismatch, "sss", function.name(), function.overload_name(),
                letters_of(repeat.uses()).c_str());
}

void show_end(const at::RecordFunction &function, uint64_t form) {
    state.values = outputs_of(function);
    state.uses = nullptr;
    if (call_python(listener.after, nullptr)) {
        state.repeatable.emplace(form, c10::Dispatcher::singleton().findSchemaOrThrow(
                                           function.name(), function.overload_name()));
    }
}

bool show_start(const at::RecordFunction &function, const Rule &rule, Values inputs) {
    uint64_t signature = 0;
    bool requires_grad = false;
    for (const c10::IValue &input : inputs) {
        for_each_tensor(input, [&](const at::TensorBase &tensor) {
            requires_grad |= tensor.requires_grad();
            signature = signature * 1000003 + static_cast<uint64_t>(tensor.scalar_type());
            if (dense_storage(tensor.unsafeGetTensorImpl())) {
                signature = signature * 2 + static_cast<uint64_t>(tensor.is_contiguous());
                for (const int64_t size : tensor.sizes()) {
                    signature = signature * 1000003 + static_cast<uint64_t>(size);
                }
            }
        });
    }
    state.values = inputs;
    state.uses = &uses_of(rule, inputs);
    const std::string uses = letters_of(*state.uses);
    const long long node = requires_grad ? function.seqNr() : -1;
    return call_python(listener.before, "sssKL", function.name(), function.overload_name(),
                       uses.c_str(), static_cast<unsigned long long>(signature), node);
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction &function) {
    listener.collectives += strncmp(function.name(), "c10d::", strlen("c10d::")) == 0 ? 1 : 0;
    if (state.muted || function.isAsync()) {
        return nullptr;
    }
    const Rule &rule = state.rules.find(function, nullptr);
    state.is_autograd_worker |= rule.treatment == Treatment::backward_task;
    listener.compiled_regions += rule.treatment == Treatment::compiled_region ? 1 : 0;
    const bool is_collective = rule.treatment == Treatment::collective ||
                               rule.treatment == Treatment::functional_collective;
    const Values inputs = last_of(function.inputs(), rule.uses.size());
    if (!is_collective &&
        (rule.treatment != Treatment::compute || !runs_own_kernel(rule, inputs))) {
        return nullptr;
    }
    auto call = std::make_unique<Call>();
    state.muted++;
    if (!is_collective && is_sampled() && is_jobs_thread()) {
        call->form = form_of(rule, inputs);
        try {
            call->is_wanted =
                begin_repeat(*call, rule, inputs) || show_start(function, rule, inputs);
        } catch (const std::exception &) {
            call->is_wanted = false; // there is no memory for the copies
        }
    }
    return call;
}

void on_end(const at::RecordFunction &function, at::ObserverContext *context) {
    auto *call = static_cast<Call *>(context);
    if (!call) {
        return;
    }
    if (call->is_wanted && call->exceptions == std::uncaught_exceptions()) {
        try {
            call->repeat ? end_repeat(function, *call->repeat) : show_end(function, call->form);
        } catch (const std::exception &) {
            state.repeatable.erase(call->form); // Python takes the next, and says what fails
        }
    }
    state.muted--;
}

} // namespace

// Python keeps the functions alive.
extern "C" FD_API void fd_hook_audit_open(void *before, void *after, void *mismatch) {
    static torch::Library library(torch::Library::DEF, "firstdiff_audit", std::nullopt, __FILE__,
                                  __LINE__);
    library.def("values() -> Any[]", torch::CppFunction::makeFromBoxedFunction<fetch_values>());
    listener.before = before;
    listener.after = after;
    listener.mismatch = mismatch;
}

// The share of ops that are checked, and whether a repeat is their only check.
extern "C" FD_API void fd_hook_audit_listen(double rate, bool only_repeats) {
    listener.only_repeats = only_repeats;
    listener.rate = rate;
    if (rate > 0 && !listener.handle) {
        listener.handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                    .needsInputs(true)
                                                    .needsOutputs(true)
                                                    .scopes({at::RecordScope::FUNCTION}));
    } else if (rate <= 0 && listener.handle) {
        at::removeCallback(std::exchange(listener.handle, 0));
    }
}

extern "C" FD_API void fd_hook_audit_mute(int change) { state.muted += change; }
extern "C" FD_API uint64_t fd_hook_audit_agreeing_repeats() { return listener.agreeing_repeats; }
extern "C" FD_API uint64_t fd_hook_audit_collectives() { return listener.collectives; }
extern "C" FD_API uint64_t fd_hook_audit_compiled_regions() { return listener.compiled_regions; }

} // namespace firstdiff::audit
