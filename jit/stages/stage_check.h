#pragma once

#include <vector>

#include "farcall/jit/language/interpreter.h"
#include "farcall/jit/stages/executable.h"

namespace farcall::detail::jit {

// Compares a compiled stage with the interpreter, on made-up tensors.
class StageCheck {
 public:
  // Notes the types and the numbers among a call's `inputs`, and keeps none of its tensors. The
  // interpreter must outlive it.
  StageCheck(const Interpreter& reference, const List& inputs);

  // Throws if the two disagree.
  void verify(const Executable& candidate) const;

 private:
  List sample(int64_t length, uint32_t seed) const;

  const Interpreter& reference_;
  std::vector<Type> types_;
  List numbers_;  // None in the place of all else.
};

}  // namespace farcall::detail::jit
