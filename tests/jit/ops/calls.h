#pragma once

#include <gmock/gmock.h>

#include "farcall/core/error.h"
#include "farcall/jit/ops/operators.h"
#include "tests/jit/tensors.h"

namespace farcall::test {

inline Value run(std::string_view name, const List& args, const Dict& kwargs = {}) {
  const auto* op = detail::jit::find_operator(name);
  if (op == nullptr) throw std::logic_error("no operator " + std::string(name));
  return run_operator(*op, args, kwargs);
}

// The text of the kInvalidArgument that `action` throws.
inline std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.kind() == ErrorKind::kInvalidArgument ? error.what() : "another kind of error";
  }
  return "no error";
}

inline std::string refusal(std::string_view name, const List& args, const Dict& kwargs = {}) {
  return refusal([&] { run(name, args, kwargs); });
}

}  // namespace farcall::test
