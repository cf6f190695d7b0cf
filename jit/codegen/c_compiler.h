#pragma once

#include <string>
#include <string_view>

#include "farcall/core/time.h"
#include "farcall/jit/codegen/target.h"

namespace farcall::detail::jit {

// What build_library() tells the compiler. Throws as compiler_flags() does.
std::vector<std::string> build_flags(const Target& target);

// The bytes of a shared library, built by $CC (words between blanks) or cc. Blocks. Throws, with
// the compiler's messages, if it is missing, fails or runs out of time. Usable from any thread.
std::string build_library(std::string_view c_source, const Target& target, Duration timeout);

}  // namespace farcall::detail::jit
