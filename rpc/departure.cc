#include "farcall/rpc/departure.h"

#include <set>

#include "farcall/core/backoff.h"
#include "farcall/rpc/call.h"

namespace farcall::detail {
namespace {

constexpr const char* kDepartingService = "farcall.departing";

// Completes when they all have, in whatever way, and leaves their errors unread.
Future when_settled(const std::vector<Future>& calls) {
  const Promise all;
  const auto left = std::make_shared<std::atomic<size_t>>(calls.size() + 1);
  const auto count = [all, left](const Future&) {
    if (--*left == 0) all.set_value({});
  };
  for (const Future& call : calls) call.add_callback(count);
  count(all.future());
  return all.future();
}

[[noreturn]] void throw_timeout() {
  throw Error(ErrorKind::kTimeout,
              "shutdown timed out with calls still in flight. The calls that this worker makes and "
              "serves must end; graceful=False leaves without waiting.");
}

void await(const std::vector<Future>& calls, Deadline deadline) {
  if (!when_settled(calls).wait_until(deadline)) throw_timeout();
}

}  // namespace

void add_departure_service(Services& services, std::weak_ptr<Agent> agent) {
  services[kDepartingService] = [agent = std::move(agent)](const List&) {
    return when_settled(std::shared_ptr(agent)->stop_calling(current_call().caller().serial));
  };
}

void prepare_to_depart(Agent& agent, Deadline deadline) {
  await(agent.unanswered_calls(), deadline);
  std::set<int> asked{agent.self().serial};
  for (Backoff backoff(deadline);;) {
    const bool was_quiet = agent.calls_if_quiet().has_value();
    std::vector<Future> answers;
    for (const int caller : agent.callers()) {
      if (!asked.insert(caller).second) continue;
      answers.push_back(call_service(agent, caller, kDepartingService));
    }
    if (was_quiet && answers.empty()) return;
    await(answers, deadline);
    if (answers.empty() && !backoff.pause()) throw_timeout();
  }
}

}  // namespace farcall::detail
