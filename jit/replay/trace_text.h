#pragma once

#include <string>

#include "farcall/jit/fusion/fusion.h"

// For people to read. b3[64, 1]+8 is buffer 3, walked with those strides from element 8.
namespace farcall::detail::jit {

std::string to_string(const Trace& trace);
std::string to_string(const Fusion& fusion);

}  // namespace farcall::detail::jit
