#pragma once

#include <optional>

#include "farcall/core/value.h"

namespace farcall::detail::jit {

// A compiled form of one variant of a function. Usable from any thread.
class Executable {
 public:
  virtual ~Executable() = default;

  // Takes inputs of the variant's types. Returns nothing if it cannot serve them, as when their
  // sizes do not fit: the interpreter then gives the answer, or the error with its line.
  virtual std::optional<Value> run(const List& inputs) const = 0;
};

}  // namespace farcall::detail::jit
