#pragma once

#include <cstddef>

namespace farcall::detail {

// What one caller's unanswered calls take up on their callee. Callers keep far below its limits by
// their own credit (see PendingCalls), so these stop only one that has gone wrong. Not thread-safe.
class CallerLoad {
 public:
  static constexpr size_t kMaxCalls = 65536;
  static constexpr size_t kMaxBytes = size_t{64} << 30;

  // False, and nothing is added, if it is full. Any one call fits while it is not.
  [[nodiscard]] bool try_add(size_t bytes) {
    if (calls_ >= kMaxCalls || bytes_ >= kMaxBytes) return false;
    ++calls_;
    bytes_ += bytes;
    return true;
  }

  void remove(size_t bytes) {
    --calls_;
    bytes_ -= bytes;
  }

 private:
  size_t calls_ = 0;
  size_t bytes_ = 0;
};

}  // namespace farcall::detail
