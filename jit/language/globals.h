#pragma once

#include <optional>
#include <string>

#include "farcall/jit/ops/typing.h"

// What the names that a script does not assign stand for.
namespace farcall::detail::jit {

// For a dotted name as the text spells it: a number, a bool or None; or, as a string, the full name
// of a module or a function. Nothing if it is unknown. `globals` is ScriptSource::globals.
std::optional<Value> resolve_global(const Dict& globals, std::string_view spelling);

struct Callee {
  const Operator* op = nullptr;  // Null if the function is no operator.
  Usage usage = Usage::kTorch;
};

// The operator behind a full name, such as "torch.nn.functional.gelu" or "math.sqrt".
Callee find_callee(std::string_view full_name);

}  // namespace farcall::detail::jit
