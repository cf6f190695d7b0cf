#pragma once

#include <string>
#include <string_view>

#include "farcall/core/time.h"
#include "farcall/jit/target.h"

namespace farcall::detail::jit {

// The bytes of a shared library, built by $CC (words between blanks) or cc. Blocks. Throws, with
// the compiler's messages, if it is missing, fails or runs out of time. Usable from any thread.
std::string build_library(std::string_view c_source, const Target& target, Duration timeout);

}  // namespace farcall::detail::jit
