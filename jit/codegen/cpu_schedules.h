#pragma once

#include "farcall/jit/codegen/platform.h"

namespace farcall::detail::jit {

// As Platform::schedules().
std::vector<Schedule> cpu_schedules(const Kernel& kernel,
                                    std::span<const std::optional<int64_t>> fixed,
                                    const Target& target);

}  // namespace farcall::detail::jit
