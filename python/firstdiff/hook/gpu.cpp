#include "gpu.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/GPUTrace.h>
#include <dlfcn.h>

#include <array>
#include <cstring>

namespace firstdiff {
namespace {

using c10::impl::GPUTrace;
using Table = c10::impl::PyInterpreterVTable;
using Handle = uintptr_t;

// From the C interface that PyTorch keeps stable for compiled models.
int32_t (*get_current_stream)(int32_t device, void **stream) = nullptr;

void *current_stream(uint32_t device) {
    void *stream = nullptr;
    get_current_stream(static_cast<int32_t>(device), &stream);
    return stream;
}

c10::DeviceIndex current_device() {
    return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
}

void *pointer_of(Handle handle) {
    return reinterpret_cast<void *>(handle); // NOLINT(performance-no-int-to-ptr)
}

// PyTorch makes a stream's device the current one before it uses the stream.
fd_stream stream_of(Handle handle) {
    return {static_cast<uint32_t>(current_device()), pointer_of(handle)};
}

void on_record(const Session &session, Handle event, Handle handle) {
    const fd_stream stream = stream_of(handle);
    fd_recorder_event(session.recorder, &stream, pointer_of(event));
}

void on_wait(const Session &session, Handle event, Handle handle) {
    const fd_stream stream = stream_of(handle);
    fd_recorder_wait_event(session.recorder, &stream, pointer_of(event));
}

void on_event_synchronization(const Session &session, Handle event) {
    fd_recorder_wait_event(session.recorder, nullptr, pointer_of(event));
}

void on_stream_synchronization(const Session &session, Handle handle) {
    const fd_stream stream = stream_of(handle);
    fd_recorder_synchronize(session.recorder, &stream);
}

void on_device_synchronization(const Session &session) {
    fd_recorder_synchronize(session.recorder, nullptr);
}

void on_allocation(const Session &session, Handle start) {
    fd_stream stream = stream_of(0);
    stream.handle = current_stream(stream.device_index);
    fd_recorder_allocation(session.recorder, &stream, pointer_of(start));
}

void on_other(const Session & /*session*/, Handle /*handle*/) {}

// The listener that we displaced, such as PyTorch's CUDA sanitizer.
std::atomic<const c10::impl::PyInterpreter *> other_listener{nullptr};

// It runs on any thread, NCCL's watchdog among them, and so must not take the GIL.
template <auto member, auto listen, typename... Handles>
void relay(const Table * /*self*/, c10::DeviceType type, Handles... handles) {
    if (const c10::impl::PyInterpreter *other = other_listener) {
        ((**other).*member)(type, handles...);
    }
    const Visit visit;
    if (visit.session() && type == c10::kCUDA) {
        try {
            listen(*visit.session(), handles...);
        } catch (const std::exception &failure) {
            fd_recorder_fail(visit.session()->recorder, failure.what());
        }
    }
}

// PyTorch reports events to the virtual functions of an interpreter. Python's takes the GIL for
// each allocation. A subclass of ours would have to define thirty others, which change with each
// release, so this is the table of virtual functions itself, as the Itanium C++ ABI lays it out.
class Listener {
public:
    Listener() noexcept {
        slots_.fill(+[] {});
        connect<&Table::trace_gpu_event_record, on_record>();
        connect<&Table::trace_gpu_event_wait, on_wait>();
        connect<&Table::trace_gpu_event_synchronization, on_event_synchronization>();
        connect<&Table::trace_gpu_stream_synchronization, on_stream_synchronization>();
        connect<&Table::trace_gpu_device_synchronization, on_device_synchronization>();
        connect<&Table::trace_gpu_memory_allocation, on_allocation>();
        connect<&Table::trace_gpu_memory_deallocation, on_other>();
        connect<&Table::trace_gpu_event_creation, on_other>();
        connect<&Table::trace_gpu_event_deletion, on_other>();
        connect<&Table::trace_gpu_stream_creation, on_other>();
    }

    const c10::impl::PyInterpreter *interpreter() const { return &interpreter_; }

private:
    using Slot = void (*)();

    template <auto member, auto listen, typename... Handles>
    static Slot relay_for(void (Table::* /*type*/)(c10::DeviceType, Handles...) const) {
        return reinterpret_cast<Slot>(relay<member, listen, Handles...>);
    }

    // A pointer to a virtual member starts with its offset in the table, plus 1 on some machines.
    template <auto member, auto listen> void connect() {
        const auto pointer = member;
        size_t offset = 0;
        std::memcpy(&offset, static_cast<const void *>(&pointer), sizeof offset);
        slots_[offset / sizeof(Slot)] = relay_for<member, listen>(member);
    }

    std::array<Slot, 256> slots_{};
    const Slot *object_ = slots_.data();
    c10::impl::PyInterpreter interpreter_{reinterpret_cast<const Table *>(&object_)};
};

const Listener listener;

// Returns whether it had to.
bool start_listening() {
    if (GPUTrace::get_trace() == listener.interpreter()) {
        return false;
    }
    const c10::impl::PyInterpreter *other =
        GPUTrace::gpuTraceState.exchange(listener.interpreter());
    if (other != listener.interpreter()) {
        other_listener = other;
    }
    GPUTrace::haveState = true;
    return true;
}

} // namespace

void follow_gpus(Session &session) {
    void *const torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    get_current_stream = reinterpret_cast<decltype(get_current_stream)>(
        torch ? dlsym(torch, "aoti_torch_get_current_cuda_stream") : nullptr);
    if (get_current_stream) {
        session.follows_gpus = true;
        fd_recorder_follow_streams(session.recorder, current_stream);
        start_listening();
    }
}

void keep_hearing_streams(const Session &session) {
    // The waits that we missed could have been for anything.
    if (session.follows_gpus && start_listening()) {
        on_device_synchronization(session);
    }
}

std::optional<c10::DeviceIndex> gpu_of(Values inputs) {
    std::optional<c10::DeviceIndex> found;
    for (const c10::IValue &input : inputs) {
        if (input.isDevice() && input.toDevice().is_cuda()) {
            return input.toDevice().has_index() ? input.toDevice().index() : current_device();
        }
        for_each_tensor(input, [&](const at::TensorBase &tensor) {
            if (!found && !is_wrapper(tensor.unsafeGetTensorImpl()) && tensor.is_cuda()) {
                found = tensor.device().index();
            }
        });
    }
    return found;
}

void report_stream(Thread &thread, const Rule &rule, Values inputs) {
    std::optional<c10::DeviceIndex> device;
    c10::OptionalStreamGuard guard;
    if (rule.treatment == Treatment::hold && inputs[1].toStream().device().is_cuda()) {
        // Only the current stream's handle can be had.
        guard.reset_stream(inputs[1].toStream());
        device = inputs[1].toStream().device_index();
    } else if (rule.non_blocking_slot >= 0 && inputs[rule.non_blocking_slot].toBool()) {
        device = gpu_of(inputs);
        thread.is_queued_copy = device.has_value();
    }
    if (device) {
        const uint32_t index = static_cast<uint8_t>(*device);
        const fd_stream stream = {index, current_stream(index)};
        fd_call_stream(thread.call.get(), &stream);
    }
}

void note_pinning(const fd_operand &operand) {
    if (operand.device == FD_CPU && operand.tensor.data) {
        operand.storage->is_pinned = at::detail::getCUDAHooks().isPinnedPtr(operand.tensor.data);
    }
}

at::Generator default_gpu_generator(c10::DeviceIndex device) {
    return at::detail::getCUDAHooks().getDefaultGenerator(device);
}

} // namespace firstdiff
