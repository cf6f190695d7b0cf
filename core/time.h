#pragma once

#include <chrono>

namespace farcall {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;

inline constexpr Deadline kNever = Deadline::max();

namespace detail {

// As everywhere in farcall, a time-out of zero means none.
inline Deadline deadline_after(Duration timeout) {
  const Deadline now = Clock::now();
  return timeout <= Duration::zero() || timeout >= kNever - now ? kNever : now + timeout;
}

inline double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace detail
}  // namespace farcall
