#pragma once

#include "farcall/jit/language/syntax.h"
#include "farcall/jit/language/token_reader.h"

namespace farcall::detail::jit {

// Python's expressions, with Python's precedence. Each throws kScript.
Expression parse_expression(TokenReader& tokens);

// The same, or several with commas between them, which make a tuple.
Expression parse_expression_list(TokenReader& tokens);

// What stands between `for` and `in`.
Expression parse_targets(TokenReader& tokens);

// The operator that a symbol such as "+" stands for between two operands, or an empty name.
std::string_view infix_operator(std::string_view symbol);

}  // namespace farcall::detail::jit
