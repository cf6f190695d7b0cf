#pragma once

#include <mutex>
#include <unordered_map>

#include "farcall/rpc/owned_value.h"

namespace farcall::detail {

// Marks the time-out of a creating call, to tell it from that of a fetch.
Error as_creation_error(const Error& error);

// The values that a worker keeps for RRefs, each with a count of its handles. Any message about an
// RRef may overtake the creating call, so the first mention makes the entry, and counts the
// creator's handle. Loans sees to it that none comes after the last release. Usable from any
// thread.
class OwnedValues {
 public:
  explicit OwnedValues(std::weak_ptr<Agent> agent) : agent_(std::move(agent)) {}

  // Keeps the outcome of `result`. The future is None once there is a value, or else the error.
  Future keep(const std::shared_ptr<IncomingCall>& call, const Handling& handling,
              const Future& result);

  // Throws after close(), as does hold().
  std::shared_ptr<OwnedValue> at(RRefId id);

  void hold(RRefId id);
  void release(RRefId id);

  // Releases all, and keeps nothing from now on.
  void close();

  size_t size() const;

 private:
  struct Entry {
    std::shared_ptr<OwnedValue> value;
    size_t handles = 1;
  };

  Entry& entry(RRefId id);

  const std::weak_ptr<Agent> agent_;  // Which holds this, through its request callback.
  mutable std::mutex mutex_;          // Guards all below. No value is dropped under it.
  std::unordered_map<RRefId, Entry> entries_;
  bool closed_ = false;
};

}  // namespace farcall::detail
