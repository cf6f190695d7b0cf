#pragma once

#include "farcall/jit/fusion/input_memory.h"
#include "farcall/jit/fusion/number_program.h"
#include "farcall/jit/fusion/outcome.h"
#include "farcall/jit/fusion/snapshot.h"

namespace farcall::detail::jit {

// What some instructions do, for every frame with the same snapshot key that passes its guards.
struct Segment {
  size_t instructions = 0;
  bool ends_for_data = false;  // Whether only the interpreter can run the next instruction.
  NumberProgram numbers;
  InputMemory inputs;
  std::vector<size_t> written_leaves;
  Outcome outcome;

  // Nothing if it holds for these leaves. It then sets `values` to the numbers, by NumberId.
  std::optional<Miss> check(std::span<const Value* const> leaves, List& values) const {
    if (const std::optional<Miss> miss = numbers.run(leaves, values)) return miss;
    return inputs.holds_for(leaves) ? std::nullopt : std::optional(Miss());
  }
};

struct Traced {
  Segment segment;
  Trace trace;
};

enum class Unrolling : uint8_t { kManyTurns, kOneTurn };

// Follows the script from the frame on, as far as it can without reading a tensor's elements, which
// it never touches. Nothing if that leads to an error.
std::optional<Traced> trace_segment(const Program& program, const Frame& frame,
                                    std::span<const Value* const> leaves, Unrolling unrolling);

}  // namespace farcall::detail::jit
