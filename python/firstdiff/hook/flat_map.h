// A hash table for the lookups that every op makes. Between two of them the job's own work empties
// the caches, so it keeps its entries in one array, where std::unordered_map would chase pointers.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace firstdiff {

// A value that equals `Value{}` means that the key is absent.
template <typename Value> class FlatMap {
public:
    Value get(uint64_t key) const { return entries_[slot_of(key)].value; }

    void insert(uint64_t key, Value value) {
        if (++count_ * 2 > entries_.size()) {
            enlarge();
        }
        entries_[slot_of(key)] = {key, value};
    }

    // Later entries move up into the gap, so that no search stops short of them.
    void erase(uint64_t key) {
        size_t gap = slot_of(key);
        for (size_t at = wrap(gap + 1); entries_[at].value; at = wrap(at + 1)) {
            if (wrap(at - home_of(entries_[at].key)) >= wrap(at - gap)) {
                entries_[gap] = entries_[at];
                gap = at;
            }
        }
        entries_[gap] = {};
        count_--;
    }

private:
    struct Entry {
        uint64_t key = 0;
        Value value{};
    };

    size_t wrap(size_t at) const { return at & (entries_.size() - 1); }
    size_t home_of(uint64_t key) const { return wrap((key * 0x9e3779b97f4a7c15U) >> 32); }

    size_t slot_of(uint64_t key) const {
        size_t at = home_of(key);
        while (entries_[at].value && entries_[at].key != key) {
            at = wrap(at + 1);
        }
        return at;
    }

    void enlarge() {
        const auto old = std::exchange(entries_, std::vector<Entry>(entries_.size() * 2));
        for (const Entry &entry : old) {
            if (entry.value) {
                entries_[slot_of(entry.key)] = entry;
            }
        }
    }

    std::vector<Entry> entries_ = std::vector<Entry>(64);
    size_t count_ = 0;
};

inline uint64_t key_of(const void *address) { return reinterpret_cast<uintptr_t>(address); }

} // namespace firstdiff
