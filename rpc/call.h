#pragma once

#include <memory>

#include "farcall/rpc/worker_info.h"

namespace farcall {
namespace detail {
class IncomingCall;
}

// A call that is being served. A handler that returns a future may keep it. Usable from any thread.
class Call {
 public:
  const WorkerInfo& caller() const;

  // Whether nobody waits for the result any more: the call was cancelled, its time is up, or its
  // caller is gone.
  bool cancelled() const;

  // For farcall's own use.
  explicit Call(std::shared_ptr<detail::IncomingCall> call) : call_(std::move(call)) {}

 private:
  std::shared_ptr<detail::IncomingCall> call_;
};

// The call whose handler this thread is in. Throws if there is none.
Call current_call();

}  // namespace farcall
