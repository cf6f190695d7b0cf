#include "farcall/rpc/owned_value.h"

#include "farcall/core/future_state.h"

namespace farcall::detail {

OwnedValue::OwnedValue(std::weak_ptr<Agent> agent) : agent_(std::move(agent)) {
  made().state()->mark_read();  // The creating call reports the error.
}

void OwnedValue::settle(const Future& outcome, uint32_t max_concurrency) {
  if (const std::optional<Error> error = outcome.error()) return fail(*error);
  {
    const std::lock_guard lock(mutex_);
    if (!made().done()) max_concurrency_ = max_concurrency;
  }
  outcome_.try_set_value(outcome.value());
  admit_waiters();
}

void OwnedValue::fail(const Error& error) {
  if (!outcome_.try_set_error(error) && !made().error()) {
    const std::lock_guard lock(mutex_);
    if (!revoked_by_) revoked_by_ = error;
  }
  admit_waiters();
}

void OwnedValue::fail_unless_made(const Error& error) {
  if (outcome_.try_set_error(error)) admit_waiters();
}

Value OwnedValue::use() {
  {
    const std::lock_guard lock(mutex_);
    if (revoked_by_) throw Error(*revoked_by_);
  }
  Value value = made().value();
  stream_order_.enter();
  return value;
}

Future OwnedValue::admit(const std::shared_ptr<IncomingCall>& call) {
  std::unique_lock lock(mutex_);
  if (waiters_.empty() && has_room()) {
    call->hold_turn(begin_turn());
    return Future::ready({});
  }
  const std::list<Waiter> cancelled = take_cancelled();
  Future admitted = waiters_.emplace_back(Waiter{call}).admitted.future();
  lock.unlock();
  return admitted;
}

bool OwnedValue::has_room() const {
  return made().done() && (max_concurrency_ == 0 || turns_ < max_concurrency_);
}

std::shared_ptr<void> OwnedValue::begin_turn() {
  if (max_concurrency_ == 0) return nullptr;
  ++turns_;
  return {this, [self = shared_from_this()](void*) { self->end_turn(); }};
}

void OwnedValue::end_turn() {
  {
    const std::lock_guard lock(mutex_);
    --turns_;
  }
  admit_waiters();
}

void OwnedValue::admit_waiters() {
  std::list<Waiter> due;
  {
    const std::lock_guard lock(mutex_);
    while (!waiters_.empty() && has_room()) {
      waiters_.front().call->hold_turn(begin_turn());
      due.splice(due.end(), waiters_, waiters_.begin());
    }
  }
  const std::shared_ptr<Agent> agent = due.empty() ? nullptr : agent_.lock();
  if (!agent) return;
  for (Waiter& waiter : due) {
    agent->post_handler([waiter = std::move(waiter)] { waiter.admitted.set_value({}); });
  }
}

// A cancelled call has given back its credit, so behind a stuck actor they could pile up for ever.
// Looking only when the queue has doubled keeps the cost for each call constant.
std::list<OwnedValue::Waiter> OwnedValue::take_cancelled() {
  std::list<Waiter> cancelled;
  waiters_after_sweep_ = std::min(waiters_after_sweep_, waiters_.size());
  if (waiters_.size() <= 2 * waiters_after_sweep_) return cancelled;
  for (auto next = waiters_.begin(); next != waiters_.end();) {
    const auto waiter = next++;
    if (waiter->call->abandoned()) cancelled.splice(cancelled.end(), waiters_, waiter);
  }
  waiters_after_sweep_ = waiters_.size();
  return cancelled;
}

}  // namespace farcall::detail
