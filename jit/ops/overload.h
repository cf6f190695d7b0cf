#pragma once

#include <array>
#include <span>

#include "farcall/jit/ops/operator_table.h"

namespace farcall::detail::jit {

// An argument of an operator, in a call or in a script's text.
struct CallArgument {
  std::string_view keyword;      // Empty for positional ones, which come first.
  const Value* value = nullptr;  // Null if it is not known yet.
};

struct Overload {
  const Operator* form = nullptr;
  std::array<size_t, kMaxOperands> operands{};  // Which argument each one is.
};

// The first form of `op` that the arguments fit. Throws kInvalidArgument, listing the forms, if
// there is none.
Overload choose_overload(const Operator& op, std::span<const CallArgument> arguments);

}  // namespace farcall::detail::jit
