#pragma once

namespace farcall::detail {

// For each turn of a loop that spins: lets the core's other thread run, and saves power.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace farcall::detail
