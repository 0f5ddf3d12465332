// Where each autograd node was made, by its thread and its sequence number.
#pragma once

#include <mutex>
#include <vector>

#include "firstdiff/record.h"

namespace firstdiff {

struct Forward {
    uint64_t key = 0;
    uint64_t serial = 0;
    uint64_t module_call = 0;
    fd_id stack = 0;
    fd_id module = 0;
    fd_id module_class = 0;
    uint32_t step = 0;
};

// A ring, which grows only until it holds the nodes of the last few steps.
class Forwards {
public:
    // For the nodes from `first` up to `end`.
    void note(uint64_t thread_id, uint64_t first, uint64_t end, Forward forward);
    Forward find(uint64_t thread_id, uint64_t sequence_number);

private:
    Forward &slot_of(uint64_t key);
    void enlarge();

    std::mutex lock_;
    std::vector<Forward> ring_ = std::vector<Forward>(1024);
};

} // namespace firstdiff
