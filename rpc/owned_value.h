#pragma once

#include <list>
#include <mutex>

#include "farcall/rpc/agent.h"
#include "farcall/rpc/stream_order.h"

namespace farcall::detail {

// What an RRef refers to, on its owner: a value that may be yet to come, and the calls that wait to
// run on it. Usable from any thread; make it with std::make_shared.
class OwnedValue : public std::enable_shared_from_this<OwnedValue> {
 public:
  explicit OwnedValue(std::weak_ptr<Agent> agent);

  // Gives it the outcome of a complete future, unless it has one. Zero is no limit.
  void settle(const Future& outcome, uint32_t max_concurrency);

  // This even takes the place of a value, since every holder must see the same as the one whose
  // creating call timed out just too soon. An earlier error stays.
  void fail(const Error& error);
  void fail_unless_made(const Error& error);

  // Complete once it has an outcome, which use() then gives.
  Future made() const { return outcome_.future(); }

  // The value, for which the current streams have waited, as they have for its earlier users.
  // Throws the error.
  Value use();

  // Completes, on a handler's thread, when there is an outcome and `call` may run. Calls get their
  // turn in the order in which they asked.
  Future admit(const std::shared_ptr<IncomingCall>& call);

 private:
  struct Waiter {
    std::shared_ptr<IncomingCall> call;
    Promise admitted;
  };

  bool has_room() const;
  std::shared_ptr<void> begin_turn();
  void end_turn();
  void admit_waiters();
  std::list<Waiter> take_cancelled();

  const std::weak_ptr<Agent> agent_;
  const Promise outcome_;
  StreamOrder stream_order_;

  std::mutex mutex_;  // Guards all below. Nothing is dropped under it.
  std::optional<Error> revoked_by_;
  uint32_t max_concurrency_ = 0;
  uint32_t turns_ = 0;
  std::list<Waiter> waiters_;
  size_t waiters_after_sweep_ = 0;
};

}  // namespace farcall::detail
