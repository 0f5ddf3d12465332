#include "exposure.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace firstdiff {
namespace {

// Each of CPython's calling conventions passes up to five pointers or sizes, all in registers.
using Builtin = void *(*)(void *, void *, void *, void *, void *);

// The start of a PyMethodDef, which is part of the stable ABI.
struct MethodDefinition {
    const char *name;
    Builtin function;
};

constexpr size_t most_builtins = 24;
std::array<Builtin, most_builtins> originals{};

void expose() {
    const Visit visit;
    if (visit.session()) {
        fd_recorder_expose(visit.session()->recorder);
    }
}

// Afterwards too, since the builtin may give the address of what it has computed itself.
template <size_t number> void *call_builtin(void *a, void *b, void *c, void *d, void *e) {
    expose();
    void *result = originals[number](a, b, c, d, e);
    expose();
    return result;
}

template <size_t... numbers>
constexpr std::array<Builtin, most_builtins>
make_wrappers(std::index_sequence<numbers...> /*all*/) {
    return {call_builtin<numbers>...};
}

constexpr auto wrappers = make_wrappers(std::make_index_sequence<most_builtins>());

} // namespace
} // namespace firstdiff

extern "C" {

// Has each call of a builtin function expose all tensors. Returns whether it could. The object
// stays the same, so this holds under every name that it has, and neither Dynamo nor a mode can
// tell.
FD_API bool fd_hook_watch_builtin(firstdiff::MethodDefinition *definition, const char *name) {
    using namespace firstdiff;
    if (strcmp(definition->name, name) != 0) {
        return false;
    }
    for (size_t number = 0; number < most_builtins; number++) {
        // All of pybind11's functions have one address, and some definitions have several names.
        if (!originals[number] || originals[number] == definition->function) {
            originals[number] = std::exchange(definition->function, wrappers[number]);
        }
        if (definition->function == wrappers[number]) {
            return true;
        }
    }
    return false;
}

FD_API void fd_hook_distrust(int change) {
    firstdiff::with_thread([&](firstdiff::Thread &thread) {
        thread.untrusted_calls = std::max(0, thread.untrusted_calls + change);
        fd_recorder_expose(thread.recorder());
    });
}

FD_API void fd_hook_stop_trusting() {
    firstdiff::trusts_nothing = true;
    firstdiff::expose();
}
}
