#include "farcall/agent/io/spinner.h"

#include <sched.h>

#include <algorithm>

#include "farcall/core/relax.h"

namespace farcall::detail {
namespace {

using std::chrono::microseconds;

// Beyond this, sleeping and waking add less than a tenth to the wait.
constexpr microseconds kFullBudget{1000};

// After this many waits in a row have ended in sleep, only every kProbeInterval-th gets it all.
constexpr int kPatience = 3;
constexpr int kProbeInterval = 16;
constexpr microseconds kShortBudget{10};

// Yielding lets a peer on this core run, and how long it takes shows who else is there.
constexpr microseconds kYieldInterval{10};
constexpr microseconds kYieldThatSwitched{3};
constexpr microseconds kYieldThatLostATimeSlice{700};

constexpr microseconds kMinRest{500};
constexpr microseconds kMaxRest{100'000};

}  // namespace

bool Spinner::keep_polling() {
  const Deadline now = Clock::now();
  if (started_ == Deadline()) {
    if (now < resting_until_) return false;
    started_ = now;
    next_yield_ = core_is_shared_ ? now : now + kYieldInterval;
  }
  if (now - started_ > budget()) {
    fruitless_waits_ = fruitless_waits_ % (kPatience * kProbeInterval) + 1;
    started_ = {};
    return false;
  }
  if (now >= next_yield_) return give_way(now);
  relax();
  return true;
}

Duration Spinner::budget() const {
  const bool full = fruitless_waits_ < kPatience || fruitless_waits_ % kProbeInterval == 0;
  return full ? kFullBudget : kShortBudget;
}

// A thread that yields to a computation waits out its whole time slice, where one that sleeps would
// preempt it. So that stops all polling for a time, which doubles while it keeps happening.
bool Spinner::give_way(Deadline now) {
  sched_yield();
  const Deadline back = Clock::now();
  core_is_shared_ = back - now > kYieldThatSwitched;
  next_yield_ = core_is_shared_ ? back : back + kYieldInterval;
  if (back - now < kYieldThatLostATimeSlice) return true;

  const bool again = now - resting_until_ < back - now;
  rest_ = again ? std::min<Duration>(2 * rest_, kMaxRest) : kMinRest;
  resting_until_ = back + rest_;
  started_ = {};
  return true;  // The work has had time to come.
}

}  // namespace farcall::detail
