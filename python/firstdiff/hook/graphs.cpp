#include "graphs.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <cinttypes>
#include <unordered_set>

#include "gpu.h"

namespace firstdiff {
namespace {

constexpr size_t most_constants = 32;

// A view that keeps no memory alive. The graph's temporaries have expired by its first replay.
struct CapturedView {
    WeakStorage storage;
    c10::DispatchKeySet keys;
    caffe2::TypeMeta dtype;
    int64_t offset;
    c10::DimVector sizes;
    c10::DimVector strides;

    // Undefined if its memory is gone.
    at::TensorBase tensor() const {
        auto alive = storage.lock();
        if (!alive) {
            return {};
        }
        auto view = c10::make_intrusive<c10::TensorImpl>(
            c10::TensorImpl::VIEW, c10::Storage(std::move(alive)), keys, dtype);
        view->set_sizes_and_strides(sizes, strides, offset);
        return has_memory(view.get()) ? at::TensorBase(std::move(view)) : at::TensorBase();
    }
};

// Views, without those whose bytes an earlier one has.
class ViewSet {
public:
    bool covers(const c10::TensorImpl *tensor) const {
        return whole_.count(dense_storage(tensor)) || parts_.count(part_key(tensor));
    }

    void add(const c10::TensorImpl *tensor) {
        c10::StorageImpl *storage = dense_storage(tensor);
        if (!storage || !tensor->numel() || covers(tensor)) {
            return;
        }
        if (tensor->is_non_overlapping_and_dense() &&
            tensor->numel() * tensor->itemsize() == storage->nbytes()) {
            whole_.insert(storage);
        } else {
            parts_.insert(part_key(tensor));
        }
        views_.push_back({weaken(storage), tensor->key_set(), tensor->dtype(),
                          tensor->storage_offset(), c10::DimVector(tensor->sizes()),
                          c10::DimVector(tensor->strides())});
    }

    std::vector<at::TensorBase> live_tensors() {
        views_.erase(std::remove_if(views_.begin(), views_.end(),
                                    [](const auto &view) { return view.storage.expired(); }),
                     views_.end());
        std::vector<at::TensorBase> tensors;
        for (const CapturedView &view : views_) {
            if (at::TensorBase tensor = view.tensor(); tensor.defined()) {
                tensors.push_back(std::move(tensor));
            }
        }
        return tensors;
    }

private:
    // A matrix and its transpose have one key.
    static uint64_t part_key(const c10::TensorImpl *tensor) {
        uint64_t key = key_of(dense_storage(tensor));
        const auto mix = [&](uint64_t number) { key = c10::twang_mix64(key) + number; };
        mix(tensor->storage_offset());
        mix(tensor->numel() * tensor->itemsize());
        for (int64_t dim = 0; !tensor->is_non_overlapping_and_dense() && dim < tensor->dim();
             dim++) {
            mix(tensor->sizes()[dim]);
            mix(tensor->strides()[dim]);
        }
        return key;
    }

    std::vector<CapturedView> views_;
    std::unordered_set<const c10::StorageImpl *> whole_;
    std::unordered_set<uint64_t> parts_;
};

struct CapturedGraph {
    ViewSet inputs; // read before the graph has written them
    ViewSet outputs;
    std::vector<double> constants;
    uint64_t code = 0; // a hash of its ops and their numbers

    void read(const c10::TensorImpl *tensor) {
        if (dense_storage(tensor) && !outputs.covers(tensor)) {
            inputs.add(tensor);
        }
    }

    // What a graph copies to the host is not there yet when the replay returns.
    void write(const c10::TensorImpl *tensor) {
        if (dense_storage(tensor) && tensor->is_cuda()) {
            outputs.add(tensor);
        }
    }

    void add_code(uint64_t number) { code = c10::twang_mix64(code) + number; }

    void add_constant(double number) {
        add_code(std::hash<double>()(number));
        if (constants.size() < most_constants &&
            std::find(constants.begin(), constants.end(), number) == constants.end()) {
            constants.push_back(number);
        }
    }

    // A number on the host is fixed at the capture.
    void add_scalars(const c10::IValue &value) {
        if (value.isDouble()) {
            add_constant(value.toDouble());
        } else if (value.isInt() || value.isBool()) {
            add_code(value.toScalar().toLong());
        } else if (value.isList()) {
            for (const c10::IValue &element : value.toListRef()) {
                add_scalars(element);
            }
        } else if (value.isTensor() && value.toTensor().defined()) {
            const c10::TensorImpl *number = value.toTensor().unsafeGetTensorImpl();
            const fd_dtype dtype = dtype_of(value.toTensor().scalar_type());
            if (number->is_wrapped_number() && number->is_cpu() && dense_storage(number) && dtype &&
                !value.toTensor().is_complex()) {
                add_constant(fd_dtype_value(dtype, number->data()));
            }
        }
    }
};

// Autograd's threads add to it too. Of captures that overlap, the last to end gets all.
std::mutex capture_lock;
CapturedGraph *under_way = nullptr;

template <typename Body> void with_capture(const Body &body) {
    const std::lock_guard<std::mutex> held(capture_lock);
    if (under_way) {
        body(*under_way);
    }
}

void add_operands(std::vector<KernelOperand> &operands, uint32_t slot, Holds holds,
                  const std::vector<at::TensorBase> &tensors) {
    for (const at::TensorBase &tensor : tensors) {
        operands.push_back(
            {slot, holds, reinterpret_cast<int64_t>(tensor.unsafeGetTensorImpl()), 0});
    }
}

void begin_replay(Thread &thread, CapturedGraph &graph) {
    const auto text = [&](const char *words) {
        return fd_recorder_string(thread.recorder(), words);
    };
    char code[sizeof "01234567"];
    snprintf(code, sizeof code, "%08" PRIx32, static_cast<uint32_t>(c10::twang_mix64(graph.code)));
    std::vector<KernelOperand> operands;
    operands.reserve(graph.constants.size());
    for (const double constant : graph.constants) {
        operands.push_back({0, Holds::real, 0, constant});
    }
    operands.push_back({1, Holds::text, text(code), 0});
    const auto inputs = graph.inputs.live_tensors();
    const auto outputs = graph.outputs.live_tensors();
    add_operands(operands, 2, Holds::read, inputs);
    add_operands(operands, 3, Holds::overwritten, outputs);
    begin_kernel(thread, text("CUDAGraph::replay"), 0, text("constants,code,inputs,outputs"),
                 operands);
}

} // namespace

void capture_inputs(const Rule &rule, const char *name, Values inputs) {
    const Uses &uses = uses_of(rule, inputs);
    const bool is_on_gpu = gpu_of(inputs).has_value();
    with_capture([&](CapturedGraph &graph) {
        if (!is_on_gpu || rule.treatment == Treatment::allocate) {
            return;
        }
        graph.add_code(std::hash<std::string_view>()(name));
        for (size_t slot = 0; slot < inputs.size(); slot++) {
            if (uses[slot] != Use::none) {
                graph.add_scalars(inputs[slot]);
            }
            for_each_tensor(inputs[slot], [&](const at::TensorBase &tensor) {
                const bool is_read = uses[slot] == Use::reads || uses[slot] == Use::updates;
                if (is_read && (tensor.is_cuda() || tensor.dim())) {
                    graph.read(tensor.unsafeGetTensorImpl());
                }
            });
        }
        for (size_t slot = 0; slot < inputs.size(); slot++) {
            for_each_tensor(inputs[slot], [&](const at::TensorBase &tensor) {
                if (uses[slot] == Use::overwrites || uses[slot] == Use::updates) {
                    graph.write(tensor.unsafeGetTensorImpl());
                }
            });
        }
    });
}

void capture_outputs(Values outputs) {
    with_capture([&](CapturedGraph &graph) {
        for (const c10::IValue &output : outputs) {
            for_each_tensor(output, [&](const at::TensorBase &tensor) {
                graph.write(tensor.unsafeGetTensorImpl());
            });
        }
    });
}

void capture_kernel(KernelOperands operands) {
    with_capture([&](CapturedGraph &graph) {
        for (const KernelOperand &given : operands) {
            if (given.holds == Holds::real) {
                graph.add_constant(given.real);
            } else if (given.holds == Holds::read || given.holds == Holds::updated) {
                graph.read(given.tensor());
            }
        }
        for (const KernelOperand &given : operands) {
            if (given.is_written()) {
                graph.write(given.tensor());
            }
        }
    });
}

} // namespace firstdiff

extern "C" {

FD_API void fd_hook_begin_capture() {
    firstdiff::with_thread([](firstdiff::Thread &thread) {
        if (thread.session->captures++ == 0) {
            const std::lock_guard<std::mutex> held(firstdiff::capture_lock);
            delete std::exchange(firstdiff::under_way, new firstdiff::CapturedGraph);
        }
    });
}

// Returns the graph, which outlasts the session, for fd_hook_free_graph. NULL if its ops were not
// heard.
FD_API void *fd_hook_end_capture() {
    std::unique_ptr<firstdiff::CapturedGraph> graph;
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        // A capture may have begun before the recording did.
        if (thread.session->captures > 0 && thread.session->captures.fetch_sub(1) == 1) {
            const std::lock_guard<std::mutex> held(firstdiff::capture_lock);
            graph.reset(std::exchange(firstdiff::under_way, nullptr));
        }
        if (thread.muted || thread.session->is_light) {
            graph.reset();
        }
    });
    return graph.release();
}

FD_API void fd_hook_free_graph(void *graph) {
    delete static_cast<firstdiff::CapturedGraph *>(graph);
}

// Returns whether it is being recorded, and so whether fd_hook_kernel_end must follow.
FD_API bool fd_hook_replay_begin(void *graph) {
    bool has_begun = false;
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        if (firstdiff::hears_kernels(thread)) {
            has_begun = true;
            firstdiff::begin_replay(thread, *static_cast<firstdiff::CapturedGraph *>(graph));
        }
    });
    return has_begun;
}
}
