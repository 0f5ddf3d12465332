#include "forwards.h"

#include <utility>

namespace firstdiff {
namespace {

// A graph with more nodes than this loses the links of its oldest, as may one that is older.
constexpr size_t most_forwards = size_t{1} << 18;
constexpr uint32_t steps_of_forwards = 32;

uint64_t forward_key(uint64_t thread_id, uint64_t sequence_number) {
    return (thread_id << 48) + sequence_number;
}

} // namespace

Forward &Forwards::slot_of(uint64_t key) {
    return ring_[(key + (key >> 48) * 40503) & (ring_.size() - 1)];
}

void Forwards::enlarge() {
    for (const Forward &known : std::exchange(ring_, std::vector<Forward>(ring_.size() * 2))) {
        if (known.key) {
            slot_of(known.key) = known;
        }
    }
}

void Forwards::note(uint64_t thread_id, uint64_t first, uint64_t end, Forward forward) {
    const std::lock_guard<std::mutex> held(lock_);
    const auto is_wanted = [&](const Forward &known) {
        return known.key && known.key != forward.key &&
               forward.step - known.step < steps_of_forwards;
    };
    for (uint64_t made = first; made < end; made++) {
        forward.key = forward_key(thread_id, made);
        while (is_wanted(slot_of(forward.key)) && ring_.size() < most_forwards) {
            enlarge();
        }
        slot_of(forward.key) = forward;
    }
}

Forward Forwards::find(uint64_t thread_id, uint64_t sequence_number) {
    const uint64_t key = forward_key(thread_id, sequence_number);
    const std::lock_guard<std::mutex> held(lock_);
    return slot_of(key).key == key ? slot_of(key) : Forward{};
}

} // namespace firstdiff
