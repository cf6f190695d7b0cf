#pragma once

#include <optional>
#include <string>
#include <vector>

#include "farcall/jit/language/syntax.h"

namespace farcall::detail::jit {

// A script function's name and parameters.
struct Signature {
  struct Parameter {
    std::string name;
    Passing passing;
    std::optional<Value> fallback;
  };

  std::string name;
  std::vector<Parameter> parameters;

  // Whether bind() would return `args` as they are.
  bool is_bound(const List& args, const Dict& kwargs) const;

  // One value for each parameter, by Python's rules. Throws kInvalidArgument.
  List bind(const List& args, const Dict& kwargs) const;
};

// Ready for encode_value().
Value to_value(const Signature& signature);

}  // namespace farcall::detail::jit
