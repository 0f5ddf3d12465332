#include "session.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pthread.h>

#include <thread>

#include "kernels.h"

// ATen/autocast_mode.h would bring in every operator, and double the time to build.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
} // namespace at::autocast

// Its header is as costly.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
} // namespace torch::autograd

namespace firstdiff {
namespace {

constexpr int deepest_stack = 256;

std::atomic<Session *> current{nullptr};
std::atomic<int> visitors{0};
std::atomic<uint64_t> current_generation{0};
thread_local bool is_ignored = false;
// Ops can still run from other destructors when a thread ends, so it is freed by a key's.
thread_local Thread *mine = nullptr;

// The child's copy of the session may be locked by a thread that the child does not have.
void forget_session() {
    current = nullptr;
    visitors = 0;
}

fd_dtype autocast_dtype() {
    if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA)) {
        return dtype_of(at::autocast::get_autocast_dtype(at::kCUDA));
    }
    if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU)) {
        return dtype_of(at::autocast::get_autocast_dtype(at::kCPU));
    }
    return FD_DTYPE_UNKNOWN;
}

fd_id name_frame(const Session &session, fd_id caller, const fd_python_frame &frame) {
    fd_python_place place;
    fd_python_describe(&frame, &place);
    if (std::string_view(place.file).substr(0, session.own_files.size()) == session.own_files) {
        return caller;
    }
    const fd_id id =
        fd_recorder_frame(session.recorder, caller, place.file, place.function, place.line);
    return inline_origin(session.recorder, id, place);
}

} // namespace

bool is_tracing() {
    using Modes = c10::impl::TorchDispatchModeTLS;
    using Key = c10::impl::TorchDispatchModeKey;
    return Modes::any_modes_set() && (Modes::get_mode(Key::FAKE) || Modes::get_mode(Key::PROXY) ||
                                      Modes::get_mode(Key::FUNCTIONAL));
}

void ignore_this_thread() {
    is_ignored = true;
    with_thread([](Thread &thread) { thread.muted = 1; });
}

void publish_session(Session *session) {
    static const int registered = pthread_atfork(nullptr, nullptr, forget_session);

    (void)registered;
    session->generation = ++current_generation;
    current = session;
}

std::unique_ptr<Session> end_session() {
    std::unique_ptr<Session> session(current.exchange(nullptr));
    while (visitors > 0) {
        std::this_thread::yield();
    }
    return session;
}

Thread *thread_in_op() {
    Thread *thread = mine;
    return thread && thread->in_op && thread->generation == current_generation ? thread : nullptr;
}

Visit::Visit() : session_((++visitors, current.load())) {}

Visit::~Visit() { --visitors; }

Thread &Visit::thread() const {
    if (mine && mine->generation == session_->generation) {
        return *mine;
    }
    static const pthread_key_t key = [] {
        pthread_key_t made{};
        pthread_key_create(&made, [](void *thread) {
            delete static_cast<Thread *>(thread);
            mine = nullptr;
        });
        return made;
    }();
    auto fresh = std::make_unique<Thread>();
    fresh->session = session_;
    fresh->generation = session_->generation;
    fresh->number = session_->threads++;
    fresh->muted = is_ignored;
    fresh->next_sequence_number = at::sequence_number::peek();
    // A thread that starts a backward pass has been here before it.
    fresh->is_autograd_worker = torch::autograd::get_current_graph_task_id() != -1;
    fresh->call.reset(fd_call_new());
    if (!fresh->call) {
        throw std::bad_alloc();
    }
    delete mine;
    mine = fresh.release();
    pthread_setspecific(key, mine);
    return *mine;
}

fd_id Thread::capture_stack() {
    fd_python_frame frames[deepest_stack];
    const size_t count = fd_python_frames(frames, deepest_stack);
    size_t depth = 0;
    while (depth < count && depth < last_stack.size() &&
           last_stack[depth].first == frames[count - 1 - depth].key) {
        depth++;
    }
    last_stack.resize(depth);
    fd_id id = depth ? last_stack.back().second : 0;
    for (; depth < count; depth++) {
        const fd_python_frame &frame = frames[count - 1 - depth];
        const uint64_t key = frame.key + id * 0xff51afd7ed558ccdU;
        const uint64_t known = frame_ids.get(key);
        id = known ? known - 1 : name_frame(*session, id, frame);
        if (!known) {
            frame_ids.insert(key, uint64_t{id} + 1);
        }
        last_stack.emplace_back(frame.key, id);
    }
    return id;
}

fd_place Thread::locate(fd_id stack) const {
    fd_place where{};
    where.stack = stack;
    where.thread = number;
    where.autocast = autocast_dtype();
    where.traits = c10::GradMode::is_enabled() ? FD_GRAD_ENABLED : 0;
    where.phase = session->is_set_up ? FD_OTHER : FD_SETUP;
    if (scopes.empty() && is_autograd_worker) {
        where.phase = FD_BACKWARD;
        where.stack = stack ? stack : session->backward_stack.load();
    }
    if (scopes.empty()) {
        return where;
    }
    const Scope &scope = scopes.back();
    where.phase = scope.phase;
    where.module = scope.module;
    where.module_class = scope.module_class;
    // Checkpointing runs forward code again from inside whichever node first needs its results.
    const bool is_recomputing = where.traits && stack != scope.node_stack;
    if (scope.node && !is_recomputing) {
        where.node = scope.node;
        where.forward_stack = scope.is_compiled ? stack : scope.forward.stack;
        where.module = scope.forward.module;
        where.module_class = scope.forward.module_class;
    }
    if (!stack && scope.phase == FD_BACKWARD) {
        where.stack = session->backward_stack;
    }
    return where;
}

bool Thread::is_in_engine() const {
    const fd_id node_stack = scopes.empty() ? 0 : scopes.back().node_stack;
    return place.stack == (node_stack ? node_stack : session->backward_stack.load());
}

void Thread::begin(const fd_place &where) const {
    fd_call_begin(call.get(), recorder(), &where);
    if (!scopes.empty()) {
        const Scope &scope = scopes.back();
        fd_call_belongs(call.get(), where.node ? scope.forward.module_call : scope.module_call,
                        scope.loader, where.node ? scope.forward.serial : 0);
    }
}

void Thread::claim_nodes(uint64_t serial) {
    const uint64_t end = at::sequence_number::peek();
    const uint64_t first = place.kind == FD_VIEW ? std::max(next_sequence_number, claimed_until)
                                                 : next_sequence_number;
    if (first >= end || session->is_light) {
        return;
    }
    const uint64_t module_call = scopes.empty() ? 0 : scopes.back().module_call;
    // A longer run of nodes was made while we were not looking.
    constexpr uint64_t most_in_one_op = 4096;
    session->forwards.note(at::RecordFunction::currentThreadId(),
                           std::max(first, end - std::min(end, most_in_one_op)), end,
                           {0, serial, module_call, place.stack, place.module, place.module_class,
                            static_cast<uint32_t>(session->step)});
    claimed_until = end;
    next_sequence_number = wrapper_calls ? next_sequence_number : end;
}

} // namespace firstdiff
