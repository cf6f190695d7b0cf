#pragma once

#include <utility>
#include <vector>

#include "farcall/core/device.h"

namespace farcall {

// Pairs of a device here and the one where its tensors land on a peer. Replies use the inverse.
using DeviceMap = std::vector<std::pair<Device, Device>>;

}  // namespace farcall
