#pragma once

#include "farcall/jit/ops/backend.h"

namespace farcall::detail::jit {

// Makes operators work on CUDA tensors. It loads nothing until one appears.
void install_gpu_backend();

// The larger primitives of that backend. See Backend.
namespace gpu {

void copy(const Tensor& out, const Value& source);
void reduce(const Tensor& out, Reduction reduction, const Tensor& input);
void matmul(const Tensor& out, const Tensor& left, const Tensor& right);

}  // namespace gpu
}  // namespace farcall::detail::jit
