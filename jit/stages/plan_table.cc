#include "farcall/jit/stages/plan_table.h"

#include <algorithm>

#include "farcall/jit/fork_safe_mutex.h"

namespace farcall::detail::jit {
namespace {

// A plan's size follows that of its key and its instructions. This is some tens of megabytes, or
// thousands of small plans.
constexpr size_t kMaxWeight = 1 << 19;
constexpr size_t kMaxPlansInBucket = 128;

std::mutex& table_mutex() { return ForkSafeMutex<PlanTable>::get(); }

size_t hash_of(const std::vector<int64_t>& key) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(key.data()), key.size() * sizeof key[0]});
}

}  // namespace

size_t PlanTable::Bucket::weight() const {
  size_t total = 0;
  for (const auto& plan : plans) total += 32 + key.size() / 4 + plan->segment().instructions;
  return total;
}

std::shared_ptr<const Plan> PlanTable::find(const Snapshot& snapshot, List& numbers) const {
  const size_t hash = hash_of(snapshot.key);
  std::shared_ptr<const Bucket> bucket;
  {
    const std::lock_guard lock(table_mutex());
    const auto found = buckets_.find(hash);
    if (found == buckets_.end()) return nullptr;
    bucket = found->second;
  }
  if (bucket->key != snapshot.key) return nullptr;
  for (const auto& plan : bucket->plans) {
    if (plan->segment().holds_for(snapshot.leaves, numbers)) return plan;
  }
  return nullptr;
}

bool PlanTable::add(const Snapshot& snapshot, std::shared_ptr<const Plan> plan) {
  auto bucket = std::make_shared<Bucket>(snapshot.key, std::vector{std::move(plan)});
  std::vector<std::shared_ptr<const Bucket>> dropped;  // After the lock is released.
  const std::lock_guard lock(table_mutex());
  const auto drop = [&](auto place) {
    weight_ -= place->second->weight();
    dropped.push_back(std::move(place->second));
    buckets_.erase(place);
  };
  const size_t hash = hash_of(snapshot.key);
  if (const auto old = buckets_.find(hash); old != buckets_.end()) {
    const auto& plans = old->second->plans;
    const size_t kept =
        old->second->key == snapshot.key ? std::min(plans.size(), kMaxPlansInBucket - 1) : 0;
    bucket->plans.insert(bucket->plans.end(), plans.begin(), plans.begin() + kept);
    drop(old);
  }
  const bool was_full = weight_ >= kMaxWeight || bucket->plans.size() == kMaxPlansInBucket;
  while (weight_ >= kMaxWeight) {
    drop(std::ranges::min_element(buckets_, {},
                                  [](const auto& entry) { return entry.second->birth; }));
  }
  bucket->birth = births_++;
  weight_ += bucket->weight();
  buckets_.emplace(hash, std::move(bucket));
  return was_full;
}

}  // namespace farcall::detail::jit
