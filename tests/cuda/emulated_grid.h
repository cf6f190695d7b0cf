#pragma once

#include "farcall/cuda/loaded_code.h"

namespace farcall::test {

// What a library from the fake NVRTC exports for the kernel NAME, as NAME_description.
struct EmulatedKernel {
  size_t argument_bytes;
  unsigned max_threads;
  void (*run_thread)(const void* argument);
};

inline constexpr size_t kMaxSharedBytes = 99 << 10;

// Runs a launch on this thread, a block at a time. Each of a block's threads runs as far ahead of
// the others as barriers allow, and blocks take their threads in alternating order, so that a
// missing barrier gives a wrong value. What would hang or be undefined on a GPU aborts the process.
// One call at a time.
void run_grid(const EmulatedKernel& kernel, const detail::cuda::Grid& grid, const void* argument);

}  // namespace farcall::test
