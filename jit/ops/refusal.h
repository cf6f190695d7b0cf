#pragma once

#include <fmt/core.h>

#include "farcall/core/error.h"

namespace farcall::detail::jit {

// Throws kInvalidArgument. Whoever called an operator puts its name in front.
template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> reason, Values&&... values) {
  throw Error(ErrorKind::kInvalidArgument, fmt::format(reason, std::forward<Values>(values)...));
}

auto naming_errors(std::string_view name, auto run) {
  try {
    return run();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    refuse("{}: {}", name, error.what());
  }
}

}  // namespace farcall::detail::jit
