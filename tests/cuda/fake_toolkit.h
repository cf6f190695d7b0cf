#pragma once

#include <atomic>

namespace farcall::test {

// The state of a stand-in for NVRTC, which builds kernels with the host's C++ compiler, for the
// fake driver to run. A misaligned access in one of them traps.
struct FakeNvrtc {
  std::atomic<int> compiles = 0;
  std::atomic<bool> is_stuck = false;  // Compiles wait until it is cleared, and notified.
};
FakeNvrtc& fake_nvrtc();

// The state of a stand-in for cuBLAS, which refuses what cuBLAS does, and also a product that has
// no workspace of its own.
struct FakeCublas {
  std::atomic<int> last_batch_count = 0;
};
FakeCublas& fake_cublas();

}  // namespace farcall::test
