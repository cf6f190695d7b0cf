#pragma once

#include <vector>

#include "farcall/core/tensor.h"

namespace farcall::detail::jit::gpu {

// Nested loops that walk several tensors in step. The innermost comes last.
struct LoopNest {
  Dims sizes;
  std::vector<Dims> strides;  // For each tensor.

  // Drops loops of one turn, and joins neighbours that every tensor walks as one. No loop may be
  // left.
  LoopNest merged() const;

  // The same, after putting the loops in the order of one tensor's memory.
  LoopNest ordered_by(size_t tensor) const;

  // For a kernel's rows, which need one.
  LoopNest with_a_loop() &&;

  int64_t turns() const;
};

// 0 where the tensor is broadcast to `rank` dimensions.
Dims broadcast_strides(const Tensor& tensor, size_t rank);

Dims joined(Dims first, const Dims& second);

}  // namespace farcall::detail::jit::gpu
