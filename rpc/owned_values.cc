#include "farcall/rpc/owned_values.h"

namespace farcall::detail {
namespace {

Error closed_error() {
  return {ErrorKind::kCancelled,
          "this RRef's value went with its owner's shutdown. Fetch it before that."};
}

}  // namespace

Error as_creation_error(const Error& error) {
  if (error.kind() != ErrorKind::kTimeout || error.cause()) return error;
  return {error.kind(), std::string("RRef creation failed: ") + error.what()};
}

Future OwnedValues::keep(const std::shared_ptr<IncomingCall>& call, const Handling& handling,
                         const Future& result) {
  std::unique_lock lock(mutex_);
  // A creator who has given up may have released already, and a new entry would stay for ever.
  const bool is_wanted = !closed_ && (!call->cancelled() || entries_.contains(*handling.keep_as));
  std::shared_ptr<OwnedValue> kept = is_wanted ? entry(*handling.keep_as).value : nullptr;
  lock.unlock();
  return result.then(
      [call, kept = std::move(kept), limit = handling.max_concurrency](const Future& done) {
        const std::optional<Error> error = done.error();
        if (!kept || call->cancelled()) {
          // As far as a caller who still listens can tell, this is its own time-out.
          const Error late(ErrorKind::kTimeout,
                           "the call timed out, or its caller left, before its result was made");
          if (kept) kept->fail(as_creation_error(late));
          throw Error(late);
        }
        kept->settle(done, limit);
        if (error) throw Error(*error);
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
