#pragma once

#include "farcall/core/time.h"

namespace farcall::detail {

// Lets the threads that wait for this core run. A thread that yields to a computation waits out its
// whole time slice, so that starts a rest, which doubles while it keeps happening. For one thread
// at a time.
class Courtesy {
 public:
  bool is_resting(Deadline now) const { return now < resting_until_; }

  // Returns the time at which it is back.
  Deadline give_way(Deadline now);

  // For between the pieces of a long job. A thread that is woken beside it may otherwise wait for
  // the scheduler's next tick, which is milliseconds away.
  void give_way_unless_resting();

 private:
  Deadline resting_until_;
  Duration rest_{};
};

}  // namespace farcall::detail
