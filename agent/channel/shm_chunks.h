#pragma once

#include <memory>

#include "farcall/agent/channel/tensor_channel.h"
#include "farcall/agent/shm/segment.h"

namespace farcall::detail {

// A channel over a segment's chunk rings. The receiver copies out while the sender copies in, so a
// transfer takes about as long as one copy, and ends in the receiver's own memory.
std::unique_ptr<TensorChannel> make_shm_chunks(std::shared_ptr<ShmSegment> segment);

}  // namespace farcall::detail
