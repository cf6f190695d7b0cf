#include "farcall/rpc/call.h"

#include <utility>

#include "farcall/rpc/agent.h"

namespace farcall {
namespace {

thread_local const std::shared_ptr<detail::IncomingCall>* served_call = nullptr;

}  // namespace

const WorkerInfo& Call::caller() const { return call_->caller(); }

bool Call::cancelled() const { return call_->cancelled(); }

Call current_call() {
  if (served_call != nullptr) return Call(*served_call);
  throw Error(ErrorKind::kInvalidArgument,
              "current_call() works only inside a handler. To use it on another thread, call it in "
              "the handler and pass the result on.");
}

namespace detail {

CallScope::CallScope(const std::shared_ptr<IncomingCall>& call)
    : outer_(std::exchange(served_call, &call)) {}

CallScope::~CallScope() { served_call = outer_; }

}  // namespace detail
}  // namespace farcall
