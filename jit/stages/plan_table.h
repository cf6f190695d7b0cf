#pragma once

#include <unordered_map>

#include "farcall/jit/stages/plan.h"

namespace farcall::detail::jit {

// A bounded number of plans, by the keys of their snapshots. Usable from any thread, and in a
// forked child.
class PlanTable {
 public:
  // One that holds for the snapshot, or null. Sets `numbers` as Segment::holds_for() does.
  std::shared_ptr<const Plan> find(const Snapshot& snapshot, List& numbers) const;

  // If there is no room, those that have been here longest make some. Returns whether they had to.
  bool add(const Snapshot& snapshot, std::shared_ptr<const Plan> plan);

 private:
  // Plans that differ only in their guards. It never changes, so it is searched with no lock held.
  struct Bucket {
    std::vector<int64_t> key;
    std::vector<std::shared_ptr<const Plan>> plans;
    uint64_t birth = 0;

    size_t weight() const;
  };

  // Guarded by one mutex that all tables share.
  std::unordered_map<size_t, std::shared_ptr<const Bucket>> buckets_;  // By a hash of the key.
  size_t weight_ = 0;
  uint64_t births_ = 0;
};

}  // namespace farcall::detail::jit
