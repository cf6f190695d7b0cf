#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "farcall/core/future.h"
#include "farcall/rpc/message.h"
#include "farcall/rpc/traffic.h"
#include "farcall/rpc/worker_info.h"

namespace farcall::detail {

// A request that has reached this worker. Usable from any thread.
class IncomingCall {
 public:
  IncomingCall(WorkerInfo caller, Deadline deadline)
      : caller_(std::move(caller)), deadline_(deadline) {}

  const WorkerInfo& caller() const { return caller_; }

  // Whether the caller has said that it waits no longer, or is gone. It is true before any request
  // that the caller sent after giving up is served.
  bool abandoned() const { return abandoned_.load(); }
  void abandon() { abandoned_ = true; }

  bool cancelled() const {
    return abandoned() || (deadline_ != kNever && Clock::now() > deadline_);
  }

 private:
  const WorkerInfo caller_;
  const Deadline deadline_;
  std::atomic<bool> abandoned_{false};
};

// Runs a request, with the streams current that its tensors arrived on. Its future is the reply.
using RequestCallback =
    std::function<Future(const std::shared_ptr<IncomingCall>& call, const Message& request)>;

struct CallSettings {
  Duration timeout{};  // Zero for none.

  // The runtime's own bookkeeping, which never waits for credit and does not hold up a shutdown.
  bool housekeeping = false;
};

// Carries calls between the members of a group. Usable from any thread.
class Agent {
 public:
  virtual ~Agent() = default;

  virtual const WorkerInfo& self() const = 0;
  virtual const std::vector<WorkerInfo>& members() const = 0;  // By rank.

  // Begins to serve. Requests that came earlier have waited.
  virtual void start(RequestCallback callback) = 0;

  // Exactly one of the reply, the time-out, cancellation and the peer's loss settles the future,
  // and nothing is sent twice. Device tensors are read after the work now on the current streams.
  // Blocks while the peer has too many of our calls, except on the runtime's own threads, where the
  // call fails with kOverloaded instead.
  virtual Future call(int rank, Message request, const CallSettings& settings) = 0;

  // If no call is being made or served, and no reply's callback is running: how many calls there
  // have been.
  virtual std::optional<uint64_t> calls_if_quiet() const = 0;

  // Calls made and not yet settled.
  virtual size_t pending_calls() const = 0;

  virtual Traffic traffic() const = 0;

  // Fails the pending calls and all later ones with kCancelled, and ends its threads, waiting only
  // briefly for one that is in a handler. It must be called, and may be called again.
  virtual void close() = 0;
};

}  // namespace farcall::detail
