#pragma once

#include <span>

#include "farcall/jit/fusion/kernel.h"

namespace farcall::detail::jit::gpu {

// The default, and then a few alternatives that give other code.
std::vector<Schedule> cuda_schedules(const Kernel& kernel,
                                     std::span<const std::optional<int64_t>> fixed);

}  // namespace farcall::detail::jit::gpu
