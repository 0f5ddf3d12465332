// What Python calls, through ctypes: _record/bindings.py has the other side. A tensor comes as its
// `_cdata`.
#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "callbacks.h"
#include "gpu.h"
#include "host.h"
#include "light.h"
#include "ops.h"

using namespace firstdiff;

namespace {

fd_place place_here(Thread &thread, fd_kind kind, fd_id name) {
    fd_place place = thread.locate(thread.capture_stack());
    place.kind = kind;
    place.name = name;
    return place;
}

// In this step. For final state it is enough that the recording has ever met the tensor.
bool was_written(const Thread &thread, fd_role role, const c10::TensorImpl *tensor) {
    const TrackedStorage *tracked =
        thread.session->storages.find(dense_storage(parts_of(tensor).back()));
    return tracked && (role == FD_FINAL_STATE ? tracked->serial != 0
                                              : tracked->written_step == thread.session->step + 1);
}

} // namespace

extern "C" {

// `last` is 0 to keep every step.
FD_API int fd_hook_open(const char *folder, const char *own_files, bool is_light, uint64_t last,
                        fd_error *error) {
    try {
        auto session = std::make_unique<Session>();
        session->own_files = own_files;
        session->is_light = is_light;
        const fd_status status = fd_recorder_open(folder, torch_host(), &session->recorder, error);
        if (status == FD_OK) {
            if (is_light) {
                fd_recorder_make_light(session->recorder);
            }
            if (last) {
                fd_recorder_keep_last(session->recorder, last);
            }
            follow_gpus(*session);
            publish_session(session.release());
        }
        return status;
    } catch (const std::bad_alloc &) {
        snprintf(error->message, sizeof error->message, "out of memory");
        return FD_NO_MEMORY;
    }
}

FD_API void fd_hook_listen(bool on, bool is_light) {
    hear_ops(on && !is_light);
    hear_leaves(on && is_light);
    hear_collectives(on && is_light);
}

// At its first op a thread copies PyTorch's list of callbacks, under a lock. A fork stops it there,
// since the copy allocates, and leaves the child that lock for ever. So a thread calls this when it
// starts, with the GIL, which a fork needs too.
FD_API void fd_hook_start_thread() { at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION); }

FD_API int fd_hook_close(bool finished, bool keep, fd_error *error) {
    fd_hook_listen(false, false);
    const std::unique_ptr<Session> session = end_session();
    if (session && !keep) {
        fd_recorder_discard(session->recorder);
    }
    return session && keep ? fd_recorder_close(session->recorder, finished, error) : FD_OK;
}

FD_API void fd_hook_fail(const char *reason) {
    with_thread([&](Thread &thread) { fd_recorder_fail(thread.recorder(), reason); });
}

FD_API int fd_hook_step(fd_error *error) {
    fd_status status = FD_OK;
    with_thread([&](Thread &thread) {
        fd_recorder_step(thread.recorder());
        thread.session->step++;
        thread.session->is_set_up = true;
        status = fd_recorder_status(thread.recorder(), error);
    });
    return status;
}

FD_API fd_id fd_hook_string(const char *text) {
    fd_id id = 0;
    with_thread([&](Thread &thread) { id = fd_recorder_string(thread.recorder(), text); });
    return id;
}

FD_API fd_id fd_hook_text(const char *text) {
    fd_id id = 0;
    with_thread([&](Thread &thread) { id = fd_recorder_text(thread.recorder(), text); });
    return id;
}

FD_API void fd_hook_fact(const char *key, const char *value) {
    with_thread([&](Thread &thread) { fd_recorder_fact(thread.recorder(), key, value); });
}

FD_API void fd_hook_environment() {
    with_thread([](Thread &thread) { fd_recorder_environment(thread.recorder()); });
}

FD_API void fd_hook_source(const char *file, const char *text) {
    with_thread([&](Thread &thread) { fd_recorder_source(thread.recorder(), file, text); });
}

// Returns the number of scopes that were open, for fd_hook_leave.
FD_API size_t fd_hook_enter(fd_phase phase, uint64_t loader) {
    size_t depth = 0;
    with_thread([&](Thread &thread) {
        depth = thread.scopes.size();
        Scope &scope = thread.scopes.emplace_back();
        scope.phase = phase;
        scope.loader = loader;
        if (phase == FD_BACKWARD) {
            thread.session->backward_stack = thread.capture_stack();
            thread.session->is_set_up = true;
        }
        if (phase == FD_OPTIMIZER) {
            thread.session->marks_leaf_gradients = false;
            hear_leaves(false);
        }
    });
    return depth;
}

// One of PyTorch's own optimizers is about to run.
FD_API void fd_hook_begin_update() {
    with_thread([](Thread &thread) { fd_recorder_begin_update(thread.recorder()); });
}

// It has returned, and the scope that has just been entered runs nothing of the job's.
FD_API void fd_hook_end_update() {
    with_thread([](Thread &thread) {
        if (!thread.scopes.empty()) {
            thread.scopes.back().follows_update = true;
        }
    });
}

// Returns twice that number, plus 1 if this is a model and no part of one or of a loader.
FD_API size_t fd_hook_enter_module(fd_id name, fd_id module_class) {
    size_t result = 0;
    with_thread([&](Thread &thread) {
        Scope outer = thread.scopes.empty() ? Scope{} : thread.scopes.back();
        if (thread.scopes.empty() && thread.is_autograd_worker) {
            outer.phase = FD_BACKWARD;
        }
        const bool keeps_phase = outer.phase == FD_DATA || outer.phase == FD_BACKWARD;
        const bool is_model = !keeps_phase && !outer.module_call;
        result = 2 * thread.scopes.size() + is_model;
        Scope &scope = thread.scopes.emplace_back();
        scope.phase = keeps_phase ? outer.phase : FD_FORWARD;
        scope.module = name ? name : outer.module;
        scope.module_class = module_class;
        scope.module_call = ++thread.session->module_calls;
        scope.loader = outer.loader;
        if (is_model) {
            thread.session->is_set_up = true;
        }
    });
    return result;
}

FD_API void fd_hook_leave(size_t depth) {
    with_thread([&](Thread &thread) { thread.leave_scopes(depth); });
}

FD_API void fd_hook_mute(int change) {
    with_thread([&](Thread &thread) { thread.muted = std::max(0, thread.muted + change); });
}

// It may change the list.
FD_API void fd_hook_mark(fd_role role, NamedTensor *tensors, size_t count, bool only_if_written) {
    with_thread([&](Thread &thread) {
        if (thread.muted || is_tracing()) {
            return;
        }
        const auto is_left_out = [&](const NamedTensor &named) {
            return only_if_written && !was_written(thread, role, named.tensor);
        };
        fd_place place = place_here(thread, FD_MARK, 0);
        place.role = role;
        mark_each(thread, place, {tensors, std::remove_if(tensors, tensors + count, is_left_out)});
    });
}

// Marks a module's output, and leaves its scope. `entered` is what fd_hook_enter_module returned.
// Returns false, with nothing done, for a tensor that Python must unwrap.
FD_API bool fd_hook_leave_module(size_t entered, const c10::TensorImpl *output) {
    if (is_wrapper(output)) {
        return false;
    }
    with_thread([&](Thread &thread) {
        if (!thread.muted && !is_tracing()) {
            fd_place place = place_here(thread, FD_MARK, 0);
            place.role = entered % 2 ? FD_MODEL_OUTPUT : FD_MODULE_OUTPUT;
            mark(thread, place, output, nullptr);
        }
        thread.leave_scopes(entered / 2);
    });
    return true;
}

// Whether a leaf has got a wrapper for a gradient, and no mark, since the last call.
FD_API bool fd_hook_met_wrapped_leaf() {
    const Visit visit;
    return visit.session() && visit.session()->has_wrapped_leaf.exchange(false);
}

FD_API void fd_hook_hyperparameters(fd_id group, fd_id names, const double *values, size_t count) {
    with_thread([&](Thread &thread) {
        if (thread.muted) {
            return;
        }
        fd_place place = place_here(thread, FD_MARK, group);
        place.role = FD_HYPERPARAMETERS;
        place.parameters = names;
        thread.begin(place);
        for (uint32_t slot = 0; slot < count; slot++) {
            fd_call_real(thread.call.get(), slot, values[slot]);
        }
        fd_call_end(thread.call.get(), false);
    });
}

FD_API void fd_hook_ignore_thread() { ignore_this_thread(); }

FD_API fd_id fd_hook_stack() {
    fd_id stack = 0;
    with_thread([&](Thread &thread) { stack = thread.capture_stack(); });
    return stack;
}

// Of a GPU's default generator, or with `gpu` negative of the CPU's. `stack` is 0 for the caller's.
FD_API void fd_hook_reseeded(fd_id name, int gpu, fd_id stack) {
    with_thread([&](Thread &thread) {
        if (thread.muted || (gpu >= 0 && !thread.session->follows_gpus)) {
            return;
        }
        const at::Generator generator =
            gpu < 0 ? at::detail::getDefaultCPUGenerator()
                    : default_gpu_generator(static_cast<c10::DeviceIndex>(gpu));
        const uint64_t state = generator_state(generator.unsafeGetGeneratorImpl());
        const fd_draw draw = {thread.session->generators.number(generator.getIntrusivePtr()),
                              generator.current_seed(), state, state};
        fd_place place = place_here(thread, FD_RESEED, name);
        place.stack = stack ? stack : place.stack;
        thread.begin(place);
        fd_call_draw(thread.call.get(), &draw);
        fd_call_end(thread.call.get(), false);
    });
}

FD_API void fd_hook_region(fd_id name, bool is_seen_through) {
    with_thread([&](Thread &thread) {
        if (thread.muted) {
            return;
        }
        fd_place place = place_here(thread, FD_REGION, name);
        place.traits |= is_seen_through ? FD_SEEN_THROUGH : 0;
        thread.begin(place);
        fd_call_end(thread.call.get(), false);
    });
}

FD_API void fd_hook_event_happened(const void *event) {
    with_thread([&](Thread &thread) { fd_recorder_wait_event(thread.recorder(), nullptr, event); });
}

FD_API void fd_hook_stream_finished(uint32_t device_index, void *handle) {
    const fd_stream stream = {device_index, handle};
    with_thread([&](Thread &thread) { fd_recorder_synchronize(thread.recorder(), &stream); });
}

FD_API uint64_t fd_hook_lost(fd_error *why) {
    uint64_t lost = 0;
    with_thread([&](Thread &thread) { lost = fd_recorder_lost(thread.recorder(), why); });
    return lost;
}

FD_API void fd_hook_will_launch() {
    with_thread([](Thread &thread) {
        thread.visible_launches++;
        thread.last_launch = 0;
    });
}

// Returns the serial number of what was launched since fd_hook_will_launch, or 0.
FD_API uint64_t fd_hook_launched() {
    uint64_t launch = 0;
    with_thread([&](Thread &thread) {
        thread.visible_launches = std::max(0, thread.visible_launches - 1);
        launch = thread.last_launch;
    });
    return launch;
}

FD_API void fd_hook_will_wait(uint64_t launch) {
    with_thread([&](Thread &thread) {
        const fd_place place = place_here(thread, FD_WAIT, 0);
        fd_recorder_will_wait(thread.recorder(), launch, &place);
    });
}

FD_API void fd_hook_waited(uint64_t launch) {
    with_thread([&](Thread &thread) {
        const fd_place place = place_here(thread, FD_WAIT, 0);
        fd_recorder_wait(thread.recorder(), launch, &place);
    });
}

FD_API void fd_hook_lose_wait(uint64_t launch) {
    with_thread([&](Thread &thread) { fd_recorder_lose_wait(thread.recorder(), launch); });
}
}
