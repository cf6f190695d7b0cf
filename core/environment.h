#pragma once

#include <cstdlib>
#include <string>

namespace farcall::detail {

// Empty if it is not set: launch scripts often export a variable that they have no value for.
inline std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace farcall::detail
