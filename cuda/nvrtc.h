#pragma once

#include <string>
#include <vector>

#include "farcall/core/time.h"

namespace farcall::detail::cuda {

// Machine code for CUDA C++ text, which a driver for `cuda_version` can load. It needs no GPU and
// no driver. Blocks. Throws, with NVRTC's messages, if that is missing, fails or runs out of time.
// Usable from any thread.
std::string compile_with_nvrtc(std::string source, std::vector<std::string> options,
                               int cuda_version, Duration timeout);

}  // namespace farcall::detail::cuda
