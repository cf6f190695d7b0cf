#include "farcall/rpc/rref.h"

#include <fmt/core.h>

#include "farcall/core/future_state.h"
#include "farcall/rpc/rref_handle.h"

namespace farcall {
namespace detail {

RRefHandle::~RRefHandle() {
  if (worker_->inherited()) return;
  // After the creating call, which the release must not overtake.
  created_.add_callback([worker = worker_, owner = owner_, id = id_](const Future&) {
    const Future released = worker->agent().call(
        owner, encode_request(builtin(kReleaseService), {id}, {}), {.housekeeping = true});
    released.state()->mark_read();  // An owner that is gone has released everything.
  });
}

Value RRefHandle::await_local(Duration timeout) const {
  worker_->require_usable();
  await_creation(timeout);
  return worker_->owned().get(id_).wait();
}

// The fetch leaves at once, so that it shares its round trip with the creating call.
Value RRefHandle::await_fetch(Duration timeout) const {
  const Future fetched = worker_->call(owner_, builtin(kFetchService), {id_}, {timeout});
  fetched.state()->mark_read();
  try {
    await_creation(timeout);
    return fetched.wait();
  } catch (...) {
    fetched.cancel();
    throw;
  }
}

void RRefHandle::await_creation(Duration timeout) const {
  if (!created_.wait_until(deadline_after(timeout))) {
    throw Error(ErrorKind::kTimeout,
                fmt::format("worker '{}' has not made this RRef's value within {:g} s. Pass a "
                            "longer timeout, or 0 for none.",
                            worker_->member(owner_).name, seconds(timeout)));
  }
  created_.value();
}

}  // namespace detail

const WorkerInfo& RRef::owner() const { return handle_->worker_->member(handle_->owner_); }

bool RRef::is_owner() const { return handle_->owner_ == handle_->worker_->agent().self().id; }

Value RRef::to_here(std::optional<Duration> timeout) const {
  const Duration limit = timeout.value_or(handle_->worker_->rpc_timeout());
  return is_owner() ? handle_->await_local(limit) : handle_->await_fetch(limit);
}

Value RRef::local_value() const {
  if (is_owner()) return handle_->await_local({});
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("local_value() works only on the RRef's owner, which is worker '{}'. Use "
                          "to_here() for a copy.",
                          owner().name));
}

const Future& RRef::created() const { return handle_->created_; }

}  // namespace farcall
