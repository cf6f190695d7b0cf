#pragma once

#include "farcall/jit/language/machine.h"
#include "farcall/jit/shapes/shape_state.h"

namespace farcall::detail::jit {

// The name of each of a frame's leaves, as in "x" or "weights[2]". Past the first instruction,
// where values have no names, it is "@" and the place.
std::vector<std::string> leaf_names(const Program& program, const Frame& frame);

// The shape state of one script, kept in the job's profiles. Usable from any thread.
class FunctionShapes {
 public:
  // The program must outlive it.
  explicit FunctionShapes(const Program& program) : program_(program) {}

  // Takes in inputs that no variant serves. Returns the state to make the next variant from, which
  // has them all.
  ShapeState learn(const ShapeState& inputs);

 private:
  const Program& program_;
  ShapeState state_;  // Guarded by one mutex that all scripts share.
};

}  // namespace farcall::detail::jit
