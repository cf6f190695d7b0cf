#pragma once

#include <array>

#include "farcall/jit/ops/operator_table.h"
#include "farcall/jit/ops/type.h"

namespace farcall::detail::jit {

// What a use of an operator means, beyond the operator itself. The numbers are part of jobs.
enum class Usage : uint8_t {
  kTorch,    // torch.add(a, b): the result is a tensor.
  kPython,   // a + b: numbers give a number.
  kInPlace,  // a += b: as kPython, but a tensor `a` keeps its dtype and sizes.
};

// Each conversion in one use of an operator. The interpreter and the generated code both follow it,
// so they round at the same points.
struct Typing {
  std::array<DType, kMaxOperands> rounded_to{};  // Each operand passes through this type first.
  const Formula* formula = nullptr;              // It gives the working type.
  Type result;
};

// For a use that gives a tensor. Throws kInvalidArgument if the operator does not take these types.
Typing infer_typing(const Operator& op, Usage usage, std::span<const Type> operands);

// Whether this use is plain Python arithmetic, with no tensor in it.
bool gives_number(Usage usage, std::span<const Type> operands);

}  // namespace farcall::detail::jit
