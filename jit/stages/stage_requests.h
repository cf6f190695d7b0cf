#pragma once

#include "farcall/jit/fusion/fusion.h"
#include "farcall/jit/stages/progression.h"

namespace farcall::detail::jit {

// For each of a kernel's parameters, its value if that is built in.
using Fixed = std::vector<std::optional<int64_t>>;

// How to get stages 1 and 2 of the fusion's kernels. They are checked and timed at the sizes of its
// launches.
std::vector<StageRequest> plan_stages(const Fusion& fusion, std::span<const Fixed> fixed,
                                      Device device);

}  // namespace farcall::detail::jit
