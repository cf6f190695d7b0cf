#include "farcall/rpc/owned_values.h"

#include "farcall/core/future_state.h"
#include "farcall/rpc/call.h"

namespace farcall::detail {

Future OwnedValues::keep(RRefId id, const Future& result) {
  return result.then([entry = entry_for_current_call(id)](const Future& done) {
    if (const std::optional<Error> error = done.error()) {
      entry.try_set_error(*error);
      throw Error(*error);
    }
    entry.try_set_value(done.value());
  });
}

Future OwnedValues::fetch(RRefId id) { return entry_for_current_call(id).future(); }

Future OwnedValues::get(RRefId id) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found != entries_.end()) return found->second.future();
  throw Error(ErrorKind::kCancelled,
              "this RRef's value went with its owner's shutdown. Fetch it before that.");
}

void OwnedValues::release(RRefId id) {
  std::unique_lock lock(mutex_);
  const auto released = entries_.extract(id);
  lock.unlock();
}

void OwnedValues::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto released = std::exchange(entries_, {});
  lock.unlock();
}

size_t OwnedValues::size() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

Promise OwnedValues::entry_for_current_call(RRefId id) {
  Promise entry;
  entry.future().state()->mark_read();  // The creating call reports the error.
  const std::lock_guard lock(mutex_);
  if (!closed_ && !current_call().cancelled()) return entries_.try_emplace(id, entry).first->second;
  // As far as a caller who still listens can tell, this is its own time-out.
  throw Error(ErrorKind::kTimeout, "the call's time ran out before its result could be kept");
}

}  // namespace farcall::detail
