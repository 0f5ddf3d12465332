// Gives each storage an identity. Its address is none: that is reused within a few ops.
#pragma once

#include <c10/core/StorageImpl.h>

#include <array>
#include <atomic>
#include <deque>
#include <mutex>

#include "firstdiff/record.h"
#include "flat_map.h"

namespace firstdiff {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline WeakStorage weaken(c10::StorageImpl *storage) {
    c10::raw::weak_intrusive_ptr::incref(storage);
    return WeakStorage::reclaim(storage);
}

// The weak pointer frees the data on time, and keeps the address from being reused meanwhile.
struct TrackedStorage : fd_storage {
    WeakStorage weak{c10::intrusive_ptr<c10::StorageImpl>()};
    std::atomic<const c10::StorageImpl *> address{nullptr}; // NULL while it is spare
    fd_storage quantizer{}; // stands for the scales and zero points that go with its integers
};

class Storages {
public:
    TrackedStorage *track(c10::StorageImpl *storage);
    // NULL if it is not tracked, or is NULL.
    TrackedStorage *find(const c10::StorageImpl *storage);

private:
    void sweep(std::vector<WeakStorage> &expired);
    TrackedStorage *track_under_lock(c10::StorageImpl *storage);

    // Most lookups are of a storage that was just used, and these spare them the lock.
    std::array<std::atomic<TrackedStorage *>, 128> recent_{};
    std::mutex lock_;
    FlatMap<TrackedStorage *> by_address_;
    std::deque<TrackedStorage> pool_;
    std::vector<TrackedStorage *> in_use_; // oldest first
    std::vector<TrackedStorage *> spare_;
    size_t survivors_ = 0; // of the last sweep
    size_t next_full_sweep_ = 0;
};

// fd_host's, for a TrackedStorage.
const void *pin_storage(fd_storage *storage, size_t *bytes);
void unpin_storage(fd_storage *storage);

} // namespace firstdiff
