// Tells the recorder which ops it may trust, and when code that runs no op may have got at a
// tensor. src/record/reuse.h says why, and _record/exposure.py has the other side.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <string_view>

#include "session.h"

namespace firstdiff {

// Set for good once the process has code whose use of tensors we cannot see.
inline std::atomic<bool> trusts_nothing{false};

// Whether, while this call of an op is open, memory is written only by the ops that are recorded.
inline bool is_trusted(const Rule &rule, Treatment treatment, size_t input_count) {
    if (treatment == Treatment::look_inside || treatment == Treatment::look_inside_wrapper) {
        return rule.is_aten && input_count == rule.uses.size();
    }
    return rule.is_trusted && treatment == rule.treatment;
}

// PyTorch numbers its backward functions, and they compute with ops alone.
inline bool is_builtin_node(std::string_view name) {
    constexpr std::string_view suffix = "Backward";
    const size_t end = name.find_last_not_of("0123456789") + 1;
    return name == "torch::autograd::AccumulateGrad" ||
           (end < name.size() && end >= suffix.size() &&
            name.substr(end - suffix.size(), suffix.size()) == suffix);
}

// Of the op that is being recorded. A mode runs the job's own Python inside it.
inline bool trusts_op(const Thread &thread) {
    return !thread.untrusted_calls && (thread.scopes.empty() || !thread.scopes.back().is_foreign) &&
           !trusts_nothing && !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

} // namespace firstdiff
