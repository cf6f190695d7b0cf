#pragma once

#include <bit>
#include <cstdint>

#include "farcall/agent/link/parcel.h"

namespace farcall::detail {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

// A frame is a parcel on a wire: this, the tensor table, the body, and the bytes of the tensors
// that the table says are in the frame.
struct FrameHeader {
  uint64_t id;
  int64_t nanoseconds_left;  // Negative for no deadline. Hosts share no clock.
  int64_t sent_at;           // On the sender's, for a frame with a deadline and for a pong.
  uint64_t sequence;
  uint32_t loan;
  uint32_t table_bytes;
  uint32_t body_bytes;
  ParcelType type;
  uint8_t housekeeping;
  uint8_t body_is_last_tensor;
  uint8_t unused;
};
static_assert(std::has_unique_object_representations_v<FrameHeader>);

}  // namespace farcall::detail
