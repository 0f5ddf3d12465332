#include "storages.h"

namespace firstdiff {

constexpr size_t storages_between_sweeps = 32;

// Most storages die young, and are cheapest to forget while they are still in the cache.
void Storages::sweep(std::vector<WeakStorage> &expired) {
    const bool is_full = in_use_.size() >= next_full_sweep_;
    size_t kept = is_full ? 0 : survivors_;
    expired.reserve(in_use_.size() - kept);
    for (size_t at = kept; at < in_use_.size(); at++) {
        TrackedStorage *tracked = in_use_[at];
        if (tracked->weak.expired() && !__atomic_load_n(&tracked->launches, __ATOMIC_ACQUIRE)) {
            tracked->address.store(nullptr, std::memory_order_release);
            by_address_.erase(key_of(tracked->weak._unsafe_get_target()));
            expired.push_back(std::move(tracked->weak));
            spare_.push_back(tracked);
        } else {
            in_use_[kept++] = tracked;
        }
    }
    in_use_.resize(kept);
    survivors_ = kept;
    next_full_sweep_ = is_full ? kept + kept / 2 : next_full_sweep_;
}

// The caller holds the storage, so no sweep can take its entry meanwhile.
TrackedStorage *Storages::track(c10::StorageImpl *storage) {
    auto &recent = recent_[(key_of(storage) * 0x9e3779b97f4a7c15U >> 32) % recent_.size()];
    TrackedStorage *tracked = recent.load(std::memory_order_acquire);
    if (!tracked || tracked->address.load(std::memory_order_acquire) != storage) {
        tracked = track_under_lock(storage);
        recent.store(tracked, std::memory_order_release);
    }
    return tracked;
}

TrackedStorage *Storages::track_under_lock(c10::StorageImpl *storage) {
    // Destroyed after the lock is released: the last weak pointer to a storage may take the GIL.
    std::vector<WeakStorage> expired;
    const std::lock_guard<std::mutex> held(lock_);
    if (TrackedStorage *known = by_address_.get(key_of(storage))) {
        return known;
    }
    if (in_use_.size() >= survivors_ + storages_between_sweeps) {
        sweep(expired);
    }
    if (spare_.empty()) {
        spare_.push_back(&pool_.emplace_back());
    }
    TrackedStorage *fresh = in_use_.emplace_back(spare_.back());
    spare_.pop_back();
    static_cast<fd_storage &>(*fresh) = fresh->quantizer = {};
    fresh->weak = weaken(storage);
    fresh->address.store(storage, std::memory_order_release);
    by_address_.insert(key_of(storage), fresh);
    return fresh;
}

TrackedStorage *Storages::find(const c10::StorageImpl *storage) {
    const std::lock_guard<std::mutex> held(lock_);
    return by_address_.get(key_of(storage));
}

const void *pin_storage(fd_storage *storage, size_t *bytes) {
    auto strong = static_cast<TrackedStorage *>(storage)->weak.lock();
    const void *start = strong ? strong->data() : nullptr;
    if (start) {
        *bytes = strong.release()->nbytes();
    }
    return start;
}

void unpin_storage(fd_storage *storage) {
    c10::raw::intrusive_ptr::decref(
        static_cast<TrackedStorage *>(storage)->weak._unsafe_get_target());
}

} // namespace firstdiff
