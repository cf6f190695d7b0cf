#pragma once

#include <memory>
#include <optional>

#include "farcall/core/future.h"
#include "farcall/rpc/worker_info.h"

namespace farcall {
namespace detail {
class RRefHandle;
}

// The result of remote(), which stays on the worker that computed it until the last copy of this
// handle is gone. Dropping a handle never blocks. Usable from any thread.
class RRef {
 public:
  const WorkerInfo& owner() const;
  bool is_owner() const;

  // Waits for the value and returns a copy of it, or on the owner the value itself. Throws the
  // error of the call that was to make it. With no `timeout` it takes the worker's.
  Value to_here(std::optional<Duration> timeout = std::nullopt) const;

  // Waits for the value and returns it. Throws unless this worker is the owner.
  Value local_value() const;

  // For farcall's own use. created() holds None, or the error of the creating call.
  explicit RRef(std::shared_ptr<detail::RRefHandle> handle) : handle_(std::move(handle)) {}
  const Future& created() const;

 private:
  std::shared_ptr<detail::RRefHandle> handle_;
};

}  // namespace farcall
