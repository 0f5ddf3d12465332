// One recording in this process, and what each of its threads is in the middle of.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBase.h>

#include <atomic>
#include <memory>
#include <unordered_map>

#include "forwards.h"
#include "python_stack.h"
#include "rules.h"
#include "tensors.h"

namespace firstdiff {

struct Session {
    fd_recorder *recorder = nullptr;
    uint64_t generation = 0;
    std::string own_files; // the prefix of the Python files whose frames are ours
    bool is_light = false; // only marks and collectives are recorded
    Storages storages;
    Generators generators;
    std::atomic<uint64_t> step{0};
    std::atomic<uint64_t> module_calls{0};
    std::atomic<uint32_t> threads{0};
    bool follows_gpus = false;
    std::atomic<int> captures{0}; // of CUDA graphs, during which no op runs
    std::atomic<bool> is_set_up{false};
    std::atomic<bool> marks_leaf_gradients{true};
    std::atomic<bool> has_wrapped_leaf{false}; // whose gradient only Python can look into
    std::atomic<fd_id> backward_stack{0};      // for autograd's own threads, which have none
    Forwards forwards;
};

// A module call, a loader's turn, a backward pass or task, or an optimizer step.
struct Scope {
    fd_phase phase = FD_OTHER;
    fd_id module = 0;
    fd_id module_class = 0;
    uint64_t module_call = 0;
    uint64_t loader = 0;
    fd_id node = 0;
    fd_id node_stack = 0;
    bool accumulates = false; // the node gives a leaf its gradient, and runs the leaf's hooks
    bool is_foreign = false;  // the node is not PyTorch's, and may run C++ of its own between ops
    bool is_compiled = false; // the node is a whole graph, whose ops have their own forward lines
    bool follows_update = false; // only the ops of one of PyTorch's own optimizers have run since
    Forward forward;
};

struct Destination {
    at::TensorBase tensor;
    uint32_t slot;
};

// A storage that an op made inside itself. It counts as an output if it outlives the op.
struct Inner {
    WeakStorage storage;
    fd_dtype dtype;
};

struct OpenCall {
    const at::RecordFunction *function;
    const Rule *rule;
    Treatment treatment; // this time
    size_t scope_count;  // before it
    bool is_trusted;
};

struct Thread {
    Session *session = nullptr;
    uint64_t generation = 0;
    uint32_t number = 0;
    std::unique_ptr<fd_call, void (*)(fd_call *)> call{nullptr, fd_call_free};
    RuleCache rules;
    std::vector<OpenCall> open;
    std::vector<Scope> scopes;
    int muted = 0;
    int visible_launches = 0; // above 0, we will see the wait of what is launched
    uint64_t last_launch = 0;
    uint64_t next_sequence_number = 0; // of the first node that no op has claimed for good
    uint64_t claimed_until = 0;
    int wrapper_calls = 0;
    int untrusted_calls = 0;         // among the open ones
    bool is_autograd_worker = false; // each GPU has one, which runs nothing but backward passes

    // The op being recorded. There is one at most, since those inside it are muted.
    bool in_op = false;
    bool exposes_result = false; // to code that may fill it without an op
    bool is_queued_copy = false;
    fd_place place{};
    std::vector<Destination> destinations;
    std::vector<Inner> inner;
    std::vector<c10::Storage> inputs; // kept alive, where a GPU reads them after the op
    bool reads_late = false;
    at::Generator generator;
    bool is_generator_assumed = false;
    fd_draw draw{};

    FlatMap<uint64_t> frame_ids;                        // each plus 1
    std::vector<std::pair<uint64_t, fd_id>> last_stack; // outermost first

    fd_recorder *recorder() const { return session->recorder; }
    // 0 on a thread that runs no Python.
    fd_id capture_stack();
    // Fills what the thread's scopes say about an op or a mark that starts now.
    fd_place locate(fd_id stack) const;
    // Whether the op being recorded is run by a backward function in C++, or by the engine.
    bool is_in_engine() const;
    void begin(const fd_place &where) const;
    void leave_scopes(size_t count) { scopes.resize(std::min(count, scopes.size())); }
    // Ties the autograd nodes made since the last op to this one. A DTensor's op runs as several
    // local ones, and the last of those that is no view keeps them.
    void claim_nodes(uint64_t serial);
};

// Compilers and DTensor try ops out on tensors that have no values.
bool is_tracing();

// Mutes the calling thread for good, in later sessions too.
void ignore_this_thread();

// Makes `session` the one that threads visit. Ending it waits for the visits under way.
void publish_session(Session *session);
std::unique_ptr<Session> end_session();

// Keeps the session alive during one callback, or one call from Python.
class Visit {
public:
    Visit();
    ~Visit();
    Visit(const Visit &) = delete;
    Visit &operator=(const Visit &) = delete;
    Session *session() const { return session_; }
    Thread &thread() const;

private:
    Session *session_;
};

// The calling thread, if it is inside an op that is being recorded. Over half of all callbacks come
// from there, and most need nothing of the session, so they do without a visit.
Thread *thread_in_op();

// Whatever goes wrong in `body` stops the recording, and leaves the job running.
template <typename Body> void with_thread(Body &&body) noexcept {
    const Visit visit;
    if (!visit.session()) {
        return;
    }
    try {
        std::forward<Body>(body)(visit.thread());
    } catch (const std::exception &failure) {
        fd_recorder_fail(visit.session()->recorder, failure.what());
    } catch (...) {
        fd_recorder_fail(visit.session()->recorder, "an unknown C++ exception");
    }
}

} // namespace firstdiff
