#pragma once

#include "farcall/jit/ops/backend.h"

// The primitives of Backend, run at once on the CPU. Usable from any thread.
namespace farcall::detail::jit::cpu {

// The least number of elements that is worth another thread.
inline constexpr int64_t kGrain = 16384;

void map(const Tensor& out, const Formula& formula, std::span<const Operand> operands);
void copy(const Tensor& out, const Value& source);
void reduce(const Tensor& out, Reduction reduction, const Tensor& input);
void gather(const Tensor& out, const Tensor& source, size_t dim, const Tensor& index);
void matmul(const Tensor& out, const Tensor& left, const Tensor& right);

}  // namespace farcall::detail::jit::cpu
