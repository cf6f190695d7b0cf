#pragma once

#include <pthread.h>

#include <mutex>

namespace farcall::detail::jit {

// One mutex for each `Tag`, which fork() takes first. A child thus finds it free, and what it
// guards whole. Take no other lock of farcall's under it.
template <class Tag>
class ForkSafeMutex {
 public:
  static std::mutex& get() {
    (void)kHandlers;  // Without a use, it would not be instantiated.
    return mutex;
  }

 private:
  static void lock() { mutex.lock(); }
  static void unlock() { mutex.unlock(); }

  static inline std::mutex mutex;
  static inline const int kHandlers = pthread_atfork(lock, unlock, unlock);
};

}  // namespace farcall::detail::jit
