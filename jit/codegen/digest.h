#pragma once

#include <string>
#include <string_view>

namespace farcall::detail::jit {

inline constexpr size_t kDigestLength = 32;

// 128 bits of BLAKE2b, in hexadecimal. Usable from any thread.
std::string digest(std::string_view bytes);

}  // namespace farcall::detail::jit
