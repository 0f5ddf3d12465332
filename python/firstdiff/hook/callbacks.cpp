// Ops nest. The one recorded is the outermost that has a kernel of its own and plain tensors for
// arguments; those around it are looked into, and those inside it are muted.
#include "callbacks.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>

#include "exposure.h"
#include "gpu.h"
#include "graphs.h"
#include "ops.h"

namespace firstdiff {
namespace {

using Context = std::unique_ptr<at::ObserverContext>;

struct Arguments {
    bool has_wrapper = false;
    bool requires_grad = false;
    fd_device device = FD_CPU;
};

Arguments survey(Values inputs) {
    Arguments found;
    for (const c10::IValue &input : inputs) {
        for_each_tensor(input, [&](const at::TensorBase &tensor) {
            found.has_wrapper |= is_wrapper(tensor.unsafeGetTensorImpl());
            found.requires_grad |= tensor.requires_grad();
            found.device = !found.has_wrapper && tensor.is_cuda() ? FD_CUDA : found.device;
        });
    }
    return found;
}

// Autocast casts the arguments and calls the op again, so looking inside shows the casts too.
bool will_autocast(const Rule &rule, fd_device device) {
    const auto key =
        device == FD_CPU ? c10::DispatchKey::AutocastCPU : c10::DispatchKey::AutocastCUDA;
    return rule.autocasts_on[device] && !c10::impl::tls_is_dispatch_key_excluded(key);
}

// Under torch.func, even an op on plain tensors gives wrappers. It runs again beneath all the
// transforms, with plain results.
bool is_transformed() {
    constexpr auto key = c10::DispatchKey::FuncTorchDynamicLayerBackMode;
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    return keys.included_.has(key) && !keys.excluded_.has(key);
}

bool is_outermost(const Thread &thread) {
    return thread.open.empty() || !thread.open.back().rule->has_schema;
}

// The engine calls record_stream, out of our sight, on the gradients that it passes between
// streams. A leaf's hooks in Python get none of those, and they are where gradients are sent
// elsewhere.
bool may_be_held(const Thread &thread) {
    return thread.place.phase == FD_BACKWARD &&
           (thread.is_in_engine() || thread.scopes.empty() || !thread.scopes.back().accumulates);
}

Treatment treatment_in_capture(Treatment usual) {
    if (usual == Treatment::compute || usual == Treatment::collective ||
        usual == Treatment::allocate) {
        return Treatment::capture;
    }
    return usual == Treatment::functional_collective ? Treatment::look_inside : Treatment::ignore;
}

// Settles how an op with a schema is treated this time, and finds its place if it is recorded.
Treatment decide(Thread &thread, const Rule &rule, Values inputs) {
    if (is_tracing()) {
        return Treatment::ignore;
    }
    if (inputs.size() != rule.uses.size()) {
        return Treatment::look_inside;
    }
    Treatment treatment = rule.treatment;
    if (treatment == Treatment::escape_if_outermost) {
        treatment = is_outermost(thread) ? Treatment::escape : Treatment::look_inside;
    }
    const bool is_always_composite = rule.is_composite_on[FD_CPU] && rule.is_composite_on[FD_CUDA];
    if (treatment == Treatment::look_inside || is_always_composite) {
        return Treatment::look_inside;
    }
    const Arguments arguments = survey(inputs);
    if (rule.is_composite_on[arguments.device] || will_autocast(rule, arguments.device)) {
        return Treatment::look_inside;
    }
    if (arguments.has_wrapper || is_transformed()) {
        return Treatment::look_inside_wrapper;
    }
    if (thread.session->captures > 0) {
        return treatment_in_capture(treatment);
    }
    const fd_id stack = thread.capture_stack();
    // A communication library's own threads copy its buffers about, in no fixed order.
    if (!stack && thread.scopes.empty() && !thread.is_autograd_worker) {
        return Treatment::ignore;
    }
    thread.place = thread.locate(stack);
    if (thread.scopes.empty() && !thread.is_autograd_worker && arguments.requires_grad &&
        treatment == Treatment::compute && (thread.place.traits & FD_GRAD_ENABLED)) {
        thread.place.phase = FD_FORWARD;
    }
    if (arguments.device == FD_CUDA) {
        keep_hearing_streams(*thread.session);
        thread.place.traits |= rule.is_nondeterministic_on_cuda ? FD_NONDETERMINISTIC : 0;
        thread.place.traits |= treatment != Treatment::view && may_be_held(thread) ? FD_HOLDS : 0;
    }
    return treatment;
}

void report_region(Thread &thread, fd_id name) {
    fd_place place = thread.locate(thread.capture_stack());
    place.kind = FD_REGION;
    place.name = name;
    place.traits |= FD_SEEN_THROUGH;
    thread.begin(place);
    fd_call_end(thread.call.get(), false);
}

void report_wait(const Thread &thread, Values values, decltype(fd_recorder_wait_storage) report) {
    for (const c10::IValue &value : values) {
        for_each_tensor(value, [&](const at::TensorBase &tensor) {
            const c10::StorageImpl *storage = dense_storage(tensor.unsafeGetTensorImpl());
            if (const TrackedStorage *tracked = thread.session->storages.find(storage)) {
                report(thread.recorder(), tracked, &thread.place);
            }
        });
    }
}

void open_call(Thread &thread, const Rule &rule, Treatment treatment, Values inputs) {
    switch (treatment) {
    case Treatment::look_inside:
        break;
    case Treatment::look_inside_wrapper:
        thread.wrapper_calls++;
        break;
    case Treatment::compiled_region:
        report_region(thread, rule.name);
        break;
    case Treatment::backward_task:
        thread.is_autograd_worker |= thread.scopes.empty() && !thread.capture_stack();
        thread.scopes.emplace_back().phase = FD_BACKWARD;
        break;
    case Treatment::functional_collective:
        thread.visible_launches++;
        break;
    case Treatment::ignore:
        thread.muted++;
        break;
    case Treatment::capture:
        thread.muted++;
        capture_inputs(rule, thread.open.back().function->name(), inputs);
        break;
    case Treatment::wait:
        thread.muted++;
        report_wait(thread, inputs, fd_recorder_will_wait_storage);
        break;
    default:
        thread.muted++;
        thread.in_op = true;
        begin_op(thread, rule, treatment, inputs);
    }
}

void close_call(Thread &thread, const OpenCall &call, const at::RecordFunction &function) {
    switch (call.treatment) {
    case Treatment::look_inside:
    case Treatment::compiled_region:
        break;
    case Treatment::look_inside_wrapper:
        if (--thread.wrapper_calls == 0) {
            thread.next_sequence_number =
                std::max(thread.next_sequence_number, thread.claimed_until);
        }
        break;
    case Treatment::backward_task:
        thread.leave_scopes(call.scope_count);
        break;
    case Treatment::functional_collective:
        thread.visible_launches--;
        break;
    case Treatment::ignore:
        thread.muted--;
        break;
    case Treatment::capture:
        thread.muted--;
        capture_outputs(outputs_of(function));
        break;
    case Treatment::wait:
        thread.muted--;
        report_wait(thread, outputs_of(function), fd_recorder_wait_storage);
        break;
    default:
        thread.muted--;
        thread.in_op = false;
        end_op(thread, call.treatment, function);
    }
}

Context on_op_start(const at::RecordFunction &function) {
    if (const Thread *thread = thread_in_op()) {
        const Rule *rule = thread->rules.known_in_aten(function);
        if (rule && !rule->draws && !function.isAsync()) {
            return nullptr;
        }
    }
    with_thread([&](Thread &thread) {
        if (function.isAsync() || (thread.muted && !thread.in_op)) {
            fd_recorder_expose(thread.recorder());
            return;
        }
        const Rule &rule = thread.rules.find(function, thread.recorder());
        const Values inputs = last_of(function.inputs(), rule.uses.size());
        if (!thread.muted) {
            const Treatment treatment =
                rule.has_schema ? decide(thread, rule, inputs) : rule.treatment;
            thread.open.push_back({&function, &rule, treatment, thread.scopes.size(),
                                   is_trusted(rule, treatment, inputs.size())});
            if (!thread.open.back().is_trusted) {
                thread.untrusted_calls++;
                fd_recorder_expose(thread.recorder());
            }
            open_call(thread, rule, treatment, inputs);
        }
        if (thread.in_op && rule.draws) {
            note_generator(thread, inputs);
        }
    });
    return nullptr;
}

bool is_open(const Thread &thread, const at::RecordFunction &function) {
    return std::any_of(thread.open.begin(), thread.open.end(),
                       [&](const OpenCall &call) { return call.function == &function; });
}

void on_op_end(const at::RecordFunction &function, at::ObserverContext * /*context*/) {
    if (Thread *thread = thread_in_op(); thread && !is_open(*thread, function)) {
        note_inner_outputs(*thread, function);
        return;
    }
    with_thread([&](Thread &thread) {
        // Usually the last, but the named ranges that Python opens need not nest.
        const auto found =
            std::find_if(thread.open.rbegin(), thread.open.rend(),
                         [&](const OpenCall &call) { return call.function == &function; });
        if (found != thread.open.rend()) {
            const OpenCall call = *found;
            thread.open.erase(std::next(found).base());
            close_call(thread, call, function);
            thread.untrusted_calls -= call.is_trusted ? 0 : 1;
        }
    });
}

bool accumulates(const at::RecordFunction &node) {
    return std::string_view(node.name()) == "torch::autograd::AccumulateGrad";
}

void mark_leaf_gradients(Thread &thread, const at::RecordFunction &node) {
    fd_place place = thread.locate(thread.capture_stack());
    place.kind = FD_MARK;
    place.role = FD_LEAF_GRADIENT;
    for (const c10::IValue &input : node.inputs()) {
        for_each_tensor(input, [&](const at::TensorBase &gradient) {
            if (is_wrapper(gradient.unsafeGetTensorImpl())) {
                thread.session->has_wrapped_leaf = true;
            } else {
                mark(thread, place, gradient.unsafeGetTensorImpl(), nullptr);
            }
        });
    }
}

// The node stays in force until its task ends, since the engine sums its results after it.
Context on_node_start(const at::RecordFunction &function) {
    with_thread([&](Thread &thread) {
        if (thread.muted || thread.scopes.empty() || thread.scopes.back().phase != FD_BACKWARD) {
            return;
        }
        Scope &scope = thread.scopes.back();
        scope.node = fd_recorder_string(thread.recorder(), function.name());
        scope.node_stack = thread.capture_stack();
        scope.forward = thread.session->forwards.find(function.forwardThreadId(), function.seqNr());
        scope.is_compiled = std::string_view(function.name()) == "CompiledFunctionBackward";
        scope.is_foreign = !is_builtin_node(function.name());
        if (scope.is_foreign) {
            fd_recorder_expose(thread.recorder());
        }
        if (scope.is_compiled) {
            report_region(thread, fd_recorder_string(thread.recorder(), "torch.compile"));
        }
        scope.accumulates = accumulates(function);
        if (scope.accumulates && thread.session->marks_leaf_gradients) {
            mark_leaf_gradients(thread, function);
        }
    });
    return nullptr;
}

Context on_light_node_start(const at::RecordFunction &function) {
    if (accumulates(function)) {
        with_thread([&](Thread &thread) {
            if (!thread.muted && !is_tracing() && thread.session->marks_leaf_gradients) {
                mark_leaf_gradients(thread, function);
            }
        });
    }
    return nullptr;
}

void set_callback(at::CallbackHandle &handle, bool on, at::RecordFunctionCallback callback,
                  at::RecordScope scope) {
    if (on && !handle) {
        handle = at::addGlobalCallback(callback.needsInputs(true).scopes({scope}));
    } else if (!on && handle) {
        at::removeCallback(std::exchange(handle, 0));
    }
}

} // namespace

bool runs_own_kernel(const Rule &rule, Values inputs) {
    if (inputs.size() != rule.uses.size() || c10::impl::TorchDispatchModeTLS::any_modes_set() ||
        (rule.is_composite_on[FD_CPU] && rule.is_composite_on[FD_CUDA])) {
        return false;
    }
    const Arguments arguments = survey(inputs);
    return !rule.is_composite_on[arguments.device] && !will_autocast(rule, arguments.device) &&
           !arguments.has_wrapper && !is_transformed();
}

void hear_ops(bool on) {
    static at::CallbackHandle ops = 0;
    static at::CallbackHandle nodes = 0;
    set_callback(ops, on, at::RecordFunctionCallback(on_op_start, on_op_end).needsOutputs(true),
                 at::RecordScope::FUNCTION);
    set_callback(nodes, on, at::RecordFunctionCallback(on_node_start),
                 at::RecordScope::BACKWARD_FUNCTION);
}

void hear_leaves(bool on) {
    static at::CallbackHandle nodes = 0;
    set_callback(nodes, on, at::RecordFunctionCallback(on_light_node_start),
                 at::RecordScope::BACKWARD_FUNCTION);
}

at::StepCallbacks op_callbacks() {
    at::StepCallbacks callbacks(at::RecordFunction::currentThreadId(), at::RecordScope::FUNCTION);
    callbacks.callbacks_.push_back({on_op_start, on_op_end});
    return callbacks;
}

} // namespace firstdiff
