#include "farcall/agent/io/courtesy.h"

#include <sched.h>

#include <algorithm>

namespace farcall::detail {
namespace {

using std::chrono::microseconds;

constexpr microseconds kYieldThatLostATimeSlice{700};

constexpr microseconds kMinRest{500};
constexpr microseconds kMaxRest{100'000};

}  // namespace

Deadline Courtesy::give_way(Deadline now) {
  sched_yield();
  const Deadline back = Clock::now();
  if (back - now < kYieldThatLostATimeSlice) return back;

  const bool again = now - resting_until_ < back - now;
  rest_ = again ? std::min<Duration>(2 * rest_, kMaxRest) : kMinRest;
  resting_until_ = back + rest_;
  return back;
}

void Courtesy::give_way_unless_resting() {
  if (const Deadline now = Clock::now(); !is_resting(now)) give_way(now);
}

}  // namespace farcall::detail
