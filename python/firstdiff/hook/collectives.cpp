#include "collectives.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace firstdiff {
namespace {

const char *reduction_name(const c10d::ReduceOp &reduction) {
    static const char *const names[] = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                        "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
    const size_t index = reduction.op_;
    return index < std::size(names) ? names[index] : "another";
}

} // namespace

Use report_launch(Thread &thread, const Rule &rule, Values inputs) {
    fd_launch launch{};
    launch.pattern = rule.pattern;
    launch.peer = -1;
    launch.visible_wait = thread.visible_launches > 0;
    for (uint32_t slot = 0; slot < inputs.size(); slot++) {
        const std::string &name = rule.names[slot];
        const c10::IValue &value = inputs[slot];
        if (name == "process_group") {
            const auto group = value.toCustomClass<c10d::ProcessGroup>();
            // A group that is built by hand has no backend to keep a name.
            const char *group_name = group->hasBackends() ? group->getGroupName().c_str() : "";
            launch.group = fd_recorder_string(thread.recorder(), group_name);
            launch.group_size = group->getSize();
            launch.group_rank = group->getRank();
        } else if (name == "reduce_op") {
            const char *text = reduction_name(*value.toCustomClass<c10d::ReduceOp>());
            fd_call_text(thread.call.get(), slot, fd_recorder_string(thread.recorder(), text));
        } else if (name == "root_rank" || name == "src" || name == "dst") {
            launch.peer = static_cast<int32_t>(value.toInt());
        } else if (name == "tag") {
            launch.tag = static_cast<int32_t>(value.toInt());
        }
    }
    fd_call_launch(thread.call.get(), &launch);
    if (rule.pattern != FD_BROADCAST) {
        return Use::updates;
    }
    return launch.peer == static_cast<int32_t>(launch.group_rank) ? Use::reads : Use::overwrites;
}

} // namespace firstdiff
