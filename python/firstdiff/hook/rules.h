// What each op does with its arguments: what its schema says, and where schemas are wrong.
#pragma once

#include <ATen/record_function.h>

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "firstdiff/record.h"
#include "flat_map.h"

namespace firstdiff {

enum class Treatment : uint8_t {
    look_inside, // the ops that it calls are recorded instead
    look_inside_wrapper,
    ignore,
    capture, // into a CUDA graph
    compute,
    view,
    hold, // record_stream
    allocate,
    resize,
    entry,
    adopt_storage,
    escape,
    escape_if_outermost,
    collective,
    functional_collective,
    wait,
    backward_task,
    compiled_region
};

enum class Use : uint8_t { none, reads, shape_only, overwrites, updates, dtype };

using Uses = c10::SmallVector<Use, 16>;

// What each call needs comes first, and fills two cache lines.
struct alignas(64) Rule {
    Treatment treatment = Treatment::look_inside;
    bool has_schema = false;
    bool is_aten = false;
    bool is_trusted = false; // it writes only what its uses say, and hands no address on
    bool draws = false;
    bool is_nondeterministic_on_cuda = false;
    // A composite op is made of others, except on the devices that have a kernel for it.
    bool is_composite_on[2] = {false, false};
    bool autocasts_on[2] = {false, false};
    fd_id name = 0;
    fd_id overload = 0;
    fd_id parameters = 0;
    Uses uses;
    uint32_t traits = 0;
    fd_pattern pattern = FD_EXCHANGE;
    int non_blocking_slot = -1;
    int indices_slot = -1; // of an op that takes rows of its first argument
    // While the argument in `switch_slot` equals `switch_value`, these uses hold instead.
    int switch_slot = -1;
    bool switch_value = false;
    Uses switched_uses;
    std::vector<std::string> names;
};

// For one call, since a few ops leave a tensor alone when another argument says so.
inline const Uses &uses_of(const Rule &rule, c10::ArrayRef<const c10::IValue> inputs) {
    const bool is_switched = rule.switch_slot >= 0 && inputs[rule.switch_slot].isScalar() &&
                             inputs[rule.switch_slot].toScalar().toBool() == rule.switch_value;
    return is_switched ? rule.switched_uses : rule.uses;
}

// Without a recorder, its names have no ids.
Rule make_rule(const at::RecordFunction &function, fd_recorder *recorder);

// Its code is here because it runs for each op, and rules.cpp is not optimised.
class RuleCache {
public:
    // NULL unless it is one of ATen's ops, and has been found before.
    const Rule *known_in_aten(const at::RecordFunction &function) const {
        return aten_rules_.get(key_of(function.name()));
    }

    const Rule &find(const at::RecordFunction &function, fd_recorder *recorder) {
        if (const Rule *known = known_in_aten(function)) {
            return *known;
        }
        const auto found = rules_.find(hash_of(function));
        const Rule &rule = found == rules_.end() ? add(function, recorder) : found->second;
        // Other schemas can be removed, and the addresses of their names used again.
        if (rule.is_aten) {
            aten_rules_.insert(key_of(function.name()), &rule);
        }
        return rule;
    }

private:
    static uint64_t hash_of(const at::RecordFunction &function) {
        const std::hash<std::string_view> hash;
        return hash(function.name()) * 31 + hash(function.overload_name());
    }
    const Rule &add(const at::RecordFunction &function, fd_recorder *recorder);

    std::unordered_map<uint64_t, Rule> rules_; // by a hash of the name
    FlatMap<const Rule *> aten_rules_;         // the same, by the address of the name
};

} // namespace firstdiff
