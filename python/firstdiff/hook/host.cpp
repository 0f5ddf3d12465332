#include "host.h"

#include <dlfcn.h>

#include "session.h"

// ATen/Parallel.h would need the compiler's own OpenMP, a second runtime beside PyTorch's.
namespace at {
TORCH_API int get_num_threads();
TORCH_API bool in_parallel_region();
} // namespace at

namespace firstdiff {
namespace {

struct Tasks {
    size_t count;
    void (*task)(void *, size_t);
    void *context;
    std::atomic<size_t> next{0};
};

void take_tasks(void *context) {
    auto *tasks = static_cast<Tasks *>(context);
    for (size_t index = tasks->next++; index < tasks->count; index = tasks->next++) {
        tasks->task(tasks->context, index);
    }
}

using StartTeam = void (*)(void (*)(void *), void *, unsigned, unsigned);

StartTeam find_start_team() noexcept {
    void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<StartTeam>(torch ? dlsym(torch, "GOMP_parallel") : nullptr);
}

// Found when the hook is loaded: a child forked during a first use would wait for it for ever.
const StartTeam start_team = find_start_team();

// Borrows the team of threads that the job's own ops use. Not during set-up: the job may have
// started no team yet, and one that we started would hang the ranks that it goes on to fork.
void run_in_parallel(size_t count, void (*task)(void *, size_t), void *context) {
    Tasks tasks{count, task, context};
    const Visit visit;
    const int threads = visit.session() && visit.session()->is_set_up ? at::get_num_threads() : 1;
    if (start_team && threads > 1 && !at::in_parallel_region()) {
        start_team(take_tasks, &tasks, static_cast<unsigned>(threads), 0);
    } else {
        take_tasks(&tasks);
    }
}

} // namespace

const fd_host *torch_host() {
    static const fd_parallel parallel = {run_in_parallel};
    static const fd_host host = {pin_storage, unpin_storage, &parallel};
    return &host;
}

} // namespace firstdiff
