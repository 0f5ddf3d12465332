// _record/kernels.py and _adapters/inductor.py have the other side.
#include "kernels.h"

#include <pthread.h>

#include <algorithm>
#include <map>

#include "gpu.h"
#include "graphs.h"
#include "ops.h"

namespace firstdiff {
namespace {

struct UserFrame {
    std::string file;
    std::string function;
    uint32_t line;
};

// They outlast a session, as the generated code does.
struct Origins {
    std::mutex lock;
    std::map<std::pair<uint32_t, std::string>, std::vector<UserFrame>> by_line;
};

Origins &origins() {
    // Never destroyed: ops may run until the process ends.
    static Origins *const all = [] {
        static auto *const made = new Origins;
        // A child may be forked while another thread looks a line up. Changes hold the GIL.
        pthread_atfork(nullptr, nullptr, [] { new (&made->lock) std::mutex; });
        return made;
    }();
    return *all;
}

thread_local std::vector<const c10::StorageImpl *> kernel_inputs;

// A kernel may scatter into its output, so what was there counts as an input. A part of a buffer
// is an exception: it is a piece of a concatenation, and holds nothing yet.
bool reads_before(const Thread &thread, const KernelOperand &given, const fd_operand &operand) {
    const c10::TensorImpl *tensor = given.tensor();
    const c10::StorageImpl *storage = dense_storage(tensor);
    if (given.holds == Holds::read) {
        // The kernel may make the pieces of what it goes on to read.
        return !is_blank(operand.storage) ||
               std::none_of(thread.destinations.begin(), thread.destinations.end(),
                            [&](const Destination &written) {
                                return dense_storage(written.tensor.unsafeGetTensorImpl()) ==
                                       storage;
                            });
    }
    const bool is_whole = storage && tensor->numel() * tensor->itemsize() == storage->nbytes();
    return !is_blank(operand.storage) &&
           (given.holds == Holds::updated || (given.holds == Holds::filled && is_whole));
}

void report_operand(Thread &thread, const KernelOperand &given) {
    fd_call *call = thread.call.get();
    switch (given.holds) {
    case Holds::integer:
        return fd_call_integer(call, given.slot, given.integer);
    case Holds::real:
        return fd_call_real(call, given.slot, given.real);
    case Holds::flag:
        return fd_call_flag(call, given.slot, given.integer);
    case Holds::text:
        return fd_call_text(call, given.slot, static_cast<fd_id>(given.integer));
    default:
        const fd_operand operand = operand_of(thread.session->storages, given.tensor(), given.slot);
        kernel_inputs.push_back(dense_storage(given.tensor()));
        if (given.holds == Holds::lent) {
            return report_lent(thread, operand);
        }
        (reads_before(thread, given, operand) ? fd_call_read : fd_call_will_write)(call, &operand);
    }
}

void end_kernel(Thread &thread, KernelOperands results, bool reuses_inputs) {
    std::vector<c10::IValue> outputs;
    for (const KernelOperand &result : results) {
        const c10::StorageImpl *storage = dense_storage(result.tensor());
        if (reuses_inputs || !storage ||
            std::find(kernel_inputs.begin(), kernel_inputs.end(), storage) == kernel_inputs.end()) {
            outputs.emplace_back(result.share());
        }
    }
    at::RecordFunction ended{at::StepCallbacks{}};
    ended.setOutputs(std::move(outputs));
    thread.muted--;
    thread.in_op = false;
    end_op(thread, Treatment::compute, ended);
}

} // namespace

void begin_kernel(Thread &thread, fd_id name, fd_id form, fd_id parameters,
                  KernelOperands operands) {
    thread.place = thread.locate(thread.capture_stack());
    thread.place.kind = FD_COMPUTE;
    thread.place.name = name;
    thread.place.overload = form;
    thread.place.parameters = parameters;
    thread.place.traits |= FD_KERNEL;
    std::optional<c10::DeviceIndex> gpu;
    for (const KernelOperand &given : operands) {
        if (given.is_tensor() && !is_wrapper(given.tensor()) && given.tensor()->is_cuda()) {
            gpu = given.tensor()->device().index();
        }
        if (given.is_written()) {
            thread.destinations.push_back({given.share(), given.slot});
        }
    }
    if (gpu) {
        assume_generator(thread, *gpu);
        keep_hearing_streams(*thread.session);
        thread.place.traits |= thread.place.phase == FD_BACKWARD ? FD_HOLDS : 0;
    }
    thread.muted++;
    thread.in_op = true;
    thread.exposes_result = false;
    thread.begin(thread.place);
    kernel_inputs.clear();
    for (const KernelOperand &given : operands) {
        report_operand(thread, given);
    }
    fd_call_start(thread.call.get());
}

bool hears_kernels(const Thread &thread) {
    return !thread.muted && !thread.session->is_light && !is_tracing() &&
           thread.session->captures == 0;
}

fd_id inline_origin(fd_recorder *recorder, fd_id stack, const fd_python_place &place) {
    const std::lock_guard<std::mutex> held(origins().lock);
    const auto found = origins().by_line.find({place.line, place.file});
    if (found != origins().by_line.end()) {
        for (const UserFrame &frame : found->second) {
            stack = fd_recorder_frame(recorder, stack, frame.file.c_str(), frame.function.c_str(),
                                      frame.line);
        }
    }
    return stack;
}

} // namespace firstdiff

extern "C" {

// Returns whether it is being recorded, and so whether fd_hook_kernel_end must follow.
FD_API bool fd_hook_kernel_begin(fd_id name, fd_id form, fd_id parameters,
                                 const firstdiff::KernelOperand *operands, size_t count) {
    bool has_begun = false;
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        if (firstdiff::hears_kernels(thread)) {
            has_begun = true;
            firstdiff::begin_kernel(thread, name, form, parameters, {operands, count});
        } else if (!thread.muted && thread.session->captures > 0) {
            firstdiff::capture_kernel({operands, count});
        }
    });
    return has_begun;
}

FD_API void fd_hook_kernel_end(const firstdiff::KernelOperand *results, size_t count,
                               bool reuses_inputs) {
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        if (thread.in_op) {
            firstdiff::end_kernel(thread, {results, count}, reuses_inputs);
        }
    });
}

// For a tensor that no op has made: an allocation, or an entry.
FD_API void fd_hook_new_tensor(fd_kind kind, fd_id name, const c10::TensorImpl *tensor) {
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        const c10::StorageImpl *storage = firstdiff::dense_storage(tensor);
        if (firstdiff::hears_kernels(thread) && storage &&
            !thread.session->storages.find(storage)) {
            fd_place place = thread.locate(thread.capture_stack());
            place.kind = kind;
            place.name = name;
            thread.begin(place);
            const fd_operand operand = operand_of(thread.session->storages, tensor, FD_RESULT_SLOT);
            fd_call_write(thread.call.get(), &operand);
            fd_call_end(thread.call.get(), false);
        }
    });
}

// A graph runs with gradients off, so its ops cannot tell that they are a forward pass. Returns the
// number of scopes that were open, for fd_hook_leave.
FD_API size_t fd_hook_enter_graph(bool has_backward) {
    size_t depth = 0;
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        depth = thread.scopes.size();
        if (has_backward && !depth) {
            thread.scopes.emplace_back().phase = FD_FORWARD;
        }
    });
    return depth;
}

// Gives a line of generated code its frames, one at a time from the outermost, which is at depth 0.
FD_API void fd_hook_origin(const char *generated_file, uint32_t generated_line, uint32_t depth,
                           const char *file, const char *function, uint32_t line) {
    firstdiff::with_thread([&](firstdiff::Thread &) {
        const std::lock_guard<std::mutex> held(firstdiff::origins().lock);
        auto &frames = firstdiff::origins().by_line[{generated_line, generated_file}];
        frames.resize(depth);
        frames.push_back({file, function, line});
    });
}
}
