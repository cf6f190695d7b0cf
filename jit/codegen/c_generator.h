#pragma once

#include <span>
#include <string>

#include "farcall/jit/fusion/fusion.h"

namespace farcall::detail::jit {

// C that includes no header and exports each kernel as a BlockFunction. Every operand is seen in
// its own dtype, and those that are numbers or have no dimensions are read once. Equal kernels give
// equal text. Throws kInvalidArgument if an operator does not take its operands' types.
std::string generate_c(std::span<const Kernel> kernels);

std::string kernel_symbol(size_t index);

}  // namespace farcall::detail::jit
