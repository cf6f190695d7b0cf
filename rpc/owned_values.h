#pragma once

#include <mutex>
#include <unordered_map>

#include "farcall/core/future.h"
#include "farcall/rpc/message.h"

namespace farcall::detail {

// The values that a worker keeps for RRefs. An entry is made by the creating call or by a fetch,
// whichever is served first, and lasts until release(). A holder cancels its calls before it
// releases, and a cancelled call makes no entry, so none is left behind. Usable from any thread.
class OwnedValues {
 public:
  // Keeps the outcome of `result`. The future is None once there is a value, or else the error.
  // For handlers only.
  Future keep(RRefId id, const Future& result);

  // The value, now or later. For handlers only.
  Future fetch(RRefId id);

  // The value of an RRef whose creating call has succeeded. Throws after close().
  Future get(RRefId id) const;

  void release(RRefId id);

  // Releases all, and keeps nothing from now on.
  void close();

  size_t size() const;

 private:
  Promise entry_for_current_call(RRefId id);

  mutable std::mutex mutex_;  // Guards all below. No value is dropped under it.
  std::unordered_map<RRefId, Promise> entries_;
  bool closed_ = false;
};

}  // namespace farcall::detail
