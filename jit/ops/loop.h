#pragma once

#include <span>

#include "farcall/core/value.h"

// The one place that knows about strides and broadcasting. An operator and a fused kernel alike see
// only packed blocks of elements. Usable from any thread.
namespace farcall::detail::jit {

// `data` points to `count` packed elements of each input, and then of each output. Returns nonzero
// after an integer division by zero.
using BlockFunction = int (*)(int64_t count, void* const* data);

// A CPU tensor or a number, and how a block function wants it.
struct LoopOperand {
  const Value* value = nullptr;
  DType seen_as = DType::kFloat32;
  DType rounded_to = seen_as;  // An input passes through this type on its way.
  bool once = false;           // The function reads one element only, which is of its own type.
};

// Widens `sizes` to cover `other` too. False, leaving `sizes` as it was, if they do not broadcast.
bool broadcast_into(Dims& sizes, const Dims& other);

// An uninitialised tensor, with its dimensions in the order of the first input of those sizes.
Tensor allocate_output(const Dims& sizes, DType dtype, std::span<const LoopOperand> inputs);

// Calls `function` until it has filled the outputs, which follow the inputs in `operands`. They
// must come from allocate_output(), with the sizes that the inputs broadcast to. False on a fault.
bool run_loop(BlockFunction function, std::span<const LoopOperand> operands, size_t input_count);

}  // namespace farcall::detail::jit
