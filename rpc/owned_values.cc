#include "farcall/rpc/owned_values.h"

namespace farcall::detail {
namespace {

Error closed_error() {
  return {ErrorKind::kCancelled,
          "this RRef's value went with its owner's shutdown. Fetch it before that."};
}

}  // namespace

Future OwnedValues::keep(const IncomingCall& call, const Handling& handling, const Future& result) {
  std::unique_lock lock(mutex_);
  // A creator who has given up may have released already, and an entry made now would stay for
  // ever.
  if (call.cancelled()) {
    // As far as a caller who still listens can tell, this is its own time-out.
    throw Error(ErrorKind::kTimeout, "the call timed out before its result could be kept");
  }
  std::shared_ptr<OwnedValue> kept = entry(*handling.keep_as).value;
  lock.unlock();
  return result.then(
      [kept = std::move(kept), limit = handling.max_concurrency](const Future& done) {
        kept->settle(done, limit);
        if (const std::optional<Error> error = done.error()) throw Error(*error);
      });
}

std::shared_ptr<OwnedValue> OwnedValues::at(RRefId id) {
  const std::lock_guard lock(mutex_);
  return entry(id).value;
}

void OwnedValues::hold(RRefId id) {
  const std::lock_guard lock(mutex_);
  ++entry(id).handles;
}

void OwnedValues::release(RRefId id) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || --found->second.handles != 0) return;
  const auto released = entries_.extract(found);
  lock.unlock();
}

void OwnedValues::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto released = std::exchange(entries_, {});
  lock.unlock();
  for (const auto& [id, entry] : released) entry.value->fail(closed_error());
}

size_t OwnedValues::size() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

OwnedValues::Entry& OwnedValues::entry(RRefId id) {
  if (closed_) throw closed_error();
  Entry& found = entries_[id];
  if (!found.value) found.value = std::make_shared<OwnedValue>(agent_);
  return found;
}

}  // namespace farcall::detail
