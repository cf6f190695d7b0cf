#pragma once

#include "farcall/jit/codegen/platform.h"
#include "farcall/jit/fusion/fusion.h"

namespace farcall::detail::jit {

// Tries the routines for one kernel on made-up tensors, which have the layouts of one real launch
// and as many of its rows as are needed. It keeps no tensor. For background threads.
class Trial {
 public:
  Trial(const Fusion& fusion, size_t task, Device device);

  // Throws if one of them disagrees with the interpreter.
  void check(const Module& module, std::span<const size_t> routines) const;

  // The first, unless another is clearly faster.
  size_t fastest(const Module& module, std::span<const size_t> routines) const;

  struct Race {
    Duration compiled;
    Duration interpreted;
  };

  // The best times of a few runs, and of more if the routine is behind. Only for the CPU.
  Race race_interpreter(const Module& module, size_t routine) const;

 private:
  Group group_;
  Arguments arguments_;
  std::vector<BufferId> results_;  // The buffers that are seen outside the kernel.
  Device device_;
};

}  // namespace farcall::detail::jit
