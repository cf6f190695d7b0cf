#pragma once

#include <string_view>
#include <vector>

#include "farcall/jit/language/source_error.h"

namespace farcall::detail::jit {

struct Token {
  enum class Kind : uint8_t { kName, kNumber, kString, kSymbol, kNewline, kIndent, kDedent, kEnd };

  Kind kind;
  std::string_view text;  // Points into the source. A string keeps its prefix and quotes.
  Offset offset;
};

// Python's tokens, up to a kEnd, without comments and blank lines. The first line's indentation
// counts as none. Throws kScript.
std::vector<Token> tokenize(const ScriptSource& source);

}  // namespace farcall::detail::jit
