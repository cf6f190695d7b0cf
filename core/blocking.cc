#include "farcall/core/blocking.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <utility>

namespace farcall::detail {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
thread_local ThreadDuty* innermost_duty = nullptr;

// A child forked inside a handler must not act for its parent's runtime.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { innermost_duty = nullptr; });

}  // namespace

void check_interrupt() {
  if (auto* check = interrupt_check.load(std::memory_order_acquire)) check();
}

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

ThreadDuty::ThreadDuty() : outer_(std::exchange(innermost_duty, this)) {}
ThreadDuty::~ThreadDuty() { innermost_duty = outer_; }
bool ThreadDuty::any() { return innermost_duty != nullptr; }

BlockingScope::BlockingScope() : duties_(std::exchange(innermost_duty, nullptr)) {
  for (ThreadDuty* duty = duties_; duty != nullptr; duty = duty->outer_) duty->suspend();
}

BlockingScope::~BlockingScope() {
  for (ThreadDuty* duty = duties_; duty != nullptr; duty = duty->outer_) duty->resume();
  innermost_duty = duties_;
}

void futex_wait(const std::atomic<uint32_t>& word, uint32_t expected, Deadline deadline) {
  // steady_clock is CLOCK_MONOTONIC, which is what FUTEX_WAIT_BITSET measures against.
  const int64_t nanoseconds = deadline.time_since_epoch().count();
  const timespec until{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, expected, deadline == kNever ? nullptr : &until,
          nullptr, FUTEX_BITSET_MATCH_ANY);
}

void futex_wake(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace farcall::detail
