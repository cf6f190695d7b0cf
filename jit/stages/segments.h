#pragma once

#include <memory>
#include <string>

#include "farcall/jit/language/execution.h"
#include "farcall/jit/script_function.h"

namespace farcall::detail::jit {

// The compiled forms of one script. A segment runs from some instruction up to the next that needs
// data or has an effect, which for most scripts is all of it. Usable from any thread, and in a
// forked child.
class Segments {
 public:
  // The program must outlive this object, and that the compiles it asks for.
  Segments(const Program& program, std::string function_hash);
  ~Segments();

  // Moves the frame past the segment that begins at its place, if the kernels for that are ready,
  // and otherwise asks for them. Never waits for a compile.
  Accelerator::Advance advance(Frame& frame);

  // Fills in what concerns variants and jobs.
  void count(ScriptStats& stats) const;

  // Asks for every stage of the variants seen so far, and waits. False at the deadline.
  bool wait_until_compiled(Deadline deadline);

 private:
  class State;
  const std::unique_ptr<State> state_;
};

}  // namespace farcall::detail::jit
