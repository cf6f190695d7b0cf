#include "farcall/rpc/group_shutdown.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "farcall/core/backoff.h"

namespace farcall::detail {
namespace {

constexpr const char* kAwaitAsked = "farcall.await_asked";
constexpr const char* kAwaitStop = "farcall.await_stop";
constexpr const char* kCallsIfQuiet = "farcall.calls_if_quiet";

Error timeout_error(const std::string& reason) {
  return {ErrorKind::kTimeout,
          fmt::format("shutdown timed out {}. Every worker must call shutdown(), and their calls "
                      "must end; graceful=False leaves without waiting.",
                      reason)};
}

}  // namespace

void GroupShutdown::add_services(Services& services) const {
  services[kAwaitAsked] = [asked = asked_.future()](const List&) { return asked; };
  services[kAwaitStop] = [may_stop = may_stop_.future()](const List&) { return may_stop; };
  services[kCallsIfQuiet] = [agent = std::weak_ptr(agent_)](const List&) {
    return Future::ready(to_value(std::shared_ptr(agent)->calls_if_quiet()));
  };
}

void GroupShutdown::wait(Deadline deadline) {
  asked_.try_set_value({});
  int leader = 0;
  while (leader < agent_->self().id && !ask(leader, leader + 1, kAwaitStop, deadline)[0]) ++leader;
  if (leader == agent_->self().id) lead(deadline);
  agent_->disband();
  may_stop_.try_set_value({});
}

void GroupShutdown::lead(Deadline deadline) {
  const int first = agent_->self().id + 1;
  const auto end = static_cast<int>(agent_->directory().whole_group().size());
  ask(first, end, kAwaitAsked, deadline);

  Backoff backoff(deadline);
  std::vector<int64_t> earlier;
  while (true) {
    Answers answers = ask(first, end, kCallsIfQuiet, deadline);
    answers.emplace_back(to_value(agent_->calls_if_quiet()));
    std::vector<int64_t> counts;
    for (const std::optional<Value>& answer : answers) {
      if (!answer || !answer->is_none()) counts.push_back(answer ? answer->as_int() : -1);
    }
    const bool quiet = counts.size() == answers.size();
    if (quiet && counts == earlier) return;
    if (!quiet && !backoff.pause()) throw timeout_error("with calls still in flight");
    earlier = std::move(counts);
  }
}

GroupShutdown::Answers GroupShutdown::ask(int first_rank, int end_rank, const char* service,
                                          Deadline deadline) const {
  std::vector<Future> calls;
  for (int rank = first_rank; rank < end_rank; ++rank) {
    calls.push_back(call_service(*agent_, rank, service));
  }
  Answers answers;
  std::vector<std::string_view> late;
  for (const Future& call : calls) {
    const WorkerInfo& member = agent_->directory().ranked(first_rank++);
    if (!call.wait_until(deadline)) {
      late.emplace_back(member.name);
    } else {
      answers.push_back(call.error() ? std::nullopt : std::optional(call.value()));
    }
  }
  if (late.empty()) return answers;
  throw timeout_error(fmt::format("waiting for '{}'", fmt::join(late, "', '")));
}

}  // namespace farcall::detail
