#pragma once

#include <span>

#include "farcall/jit/ops/typing.h"

namespace farcall::detail::jit {

// Runs one form of an operator on its operands, which it never changes. Throws kInvalidArgument if
// they do not fit it or each other. Usable from any thread.
Value apply(const Operator& form, Usage usage, std::span<const Value* const> operands);

}  // namespace farcall::detail::jit
