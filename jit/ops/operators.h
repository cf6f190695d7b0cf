#pragma once

#include <string_view>
#include <vector>

#include "farcall/core/value.h"

// The built-in tensor operators, with torch's names, broadcasting and type promotion. Usable from
// any thread.
namespace farcall::detail::jit {

struct Operator;

// Null if there is none. Operators live as long as the process.
const Operator* find_operator(std::string_view name);

// Every name that find_operator() knows, sorted.
std::vector<std::string_view> operator_names();

// A new tensor. Throws kInvalidArgument if the arguments do not fit the operator or each other.
Value run_operator(const Operator& op, const List& args, const Dict& kwargs);

}  // namespace farcall::detail::jit
