#pragma once

#include <span>
#include <string>

#include "farcall/jit/fusion/kernel.h"

namespace farcall::detail::jit::gpu {

// CUDA C++ that includes no header. Each routine becomes a function for its plain plan, and another
// for its packed plan if it has one. Their one parameter is a struct of 64-bit words:
//
//   where to report a fault, the first row, the row after the last,
//   the pointers, and the parameters that are not fixed.
std::string generate_cuda(std::span<const Routine> routines);

std::string function_name(size_t routine, bool is_packed);

}  // namespace farcall::detail::jit::gpu
