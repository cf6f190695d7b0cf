#include "farcall/rpc/gatherings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "farcall/core/future_state.h"
#include "farcall/rpc/call.h"

namespace farcall::detail {
namespace {

constexpr const char* kTakeService = "farcall.take";
constexpr int kStepsPerGathering = 2;  // The values, and the receipts.

Error timeout_error(const std::string& awaited, Duration timeout) {
  return {ErrorKind::kTimeout,
          fmt::format("barrier() or all_gather() timed out after {:g} s, waiting for {}. Each of "
                      "its workers must call it, with the same list of workers.",
                      seconds(timeout), awaited)};
}

// Completes when they all have, or with the first error.
Future all_or_error(const std::vector<Future>& futures) {
  const Promise all;
  const auto left = std::make_shared<std::atomic<size_t>>(futures.size());
  all.future().state()->mark_read();
  for (const Future& future : futures) {
    future.add_callback([all, left](const Future& done) {
      if (const std::optional<Error> error = done.error()) all.try_set_error(*error);
      if (--*left == 0) all.try_set_value({});
    });
  }
  return all.future();
}

}  // namespace

void Gatherings::add_services(Services& services) {
  add_service(services, kTakeService,
              [self = weak_from_this()](const std::vector<int>& ranks, int64_t number) {
                const int taker = current_call().caller().id;
                return std::shared_ptr(self)->slot({ranks, number}, taker).future();
              });
}

List Gatherings::gather(const std::vector<int>& ranks, const Value& own, Duration timeout) {
  std::unique_lock lock(mutex_);
  const Step step{ranks, (steps_taken_[ranks] += kStepsPerGathering)};
  lock.unlock();
  // The leader's goes through a call too, so that the list holds a copy that nobody changes.
  slot(step, ranks[0]).set_value(own);
  return ranks[0] == agent_->self().id ? lead(step, timeout) : follow(step, timeout);
}

void Gatherings::close() {
  std::unique_lock lock(mutex_);
  const auto dropped = std::exchange(slots_, {});
  lock.unlock();
}

List Gatherings::lead(const Step& step, Duration timeout) {
  const std::span followers = std::span(step.ranks).subspan(1);
  const std::vector<Future> calls = take_from(step.ranks, step, {});
  Value values;
  try {
    values = await_values(step.ranks, calls, timeout);
  } catch (...) {
    for (const Future& call : calls) call.cancel();
    for (const int rank : followers) slot(step, rank).set_error(current_error());
    throw;
  }
  for (const int rank : followers) slot(step, rank).set_value(values);
  for (const Future& receipt : take_from(followers, step.next(), timeout)) receipt.error();
  return values.items();
}

List Gatherings::follow(const Step& step, Duration timeout) {
  const int leader = step.ranks[0];
  const Promise receipt = slot(step.next(), leader);
  const Future gathered = take_from({&leader, 1}, step, {})[0];
  const auto stop_waiting = [&] {
    gathered.cancel();
    receipt.set_value({});
  };
  try {
    if (!gathered.wait_until(deadline_after(timeout))) {
      throw timeout_error(fmt::format("'{}' to gather them", agent_->members()[leader].name),
                          timeout);
    }
  } catch (...) {
    stop_waiting();
    throw;
  }
  stop_waiting();
  return gathered.value().items();
}

std::vector<Future> Gatherings::take_from(std::span<const int> givers, const Step& step,
                                          Duration timeout) const {
  const List args{to_value(step.ranks), step.number};
  std::vector<Future> calls;
  calls.reserve(givers.size());
  for (const int rank : givers)
    calls.push_back(call_service(*agent_, rank, kTakeService, args, timeout));
  return calls;
}

List Gatherings::await_values(const std::vector<int>& ranks, const std::vector<Future>& calls,
                              Duration timeout) const {
  const Future all = all_or_error(calls);
  if (all.wait_until(deadline_after(timeout))) all.value();
  std::vector<std::string_view> late;
  for (size_t i = 0; i < calls.size(); ++i) {
    if (!calls[i].done()) late.emplace_back(agent_->members()[ranks[i]].name);
  }
  if (late.empty()) return wait_all(calls);
  throw timeout_error(fmt::format("'{}'", fmt::join(late, "', '")), timeout);
}

Promise Gatherings::slot(const Step& step, int taker) {
  const std::lock_guard lock(mutex_);
  if (auto found = slots_.extract({step, taker})) return std::move(found.mapped());
  const Promise& made = slots_[{step, taker}];
  made.future().state()->mark_read();
  return made;
}

}  // namespace farcall::detail
