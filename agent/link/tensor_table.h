#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "farcall/agent/link/parcel.h"

// The part of a frame that describes its tensors.
namespace farcall::detail {

inline constexpr size_t kMaxTableBytes = size_t{64} << 20;

// A parcel's tensors, by the way their bytes travel. An empty one is in the frame.
struct TensorRoutes {
  std::vector<Tensor> in_frame;
  std::vector<Tensor> by_channel;
};

// Throws if their table would be too large.
void check_table_size(const std::vector<Tensor>& tensors);

// Takes the parcel's tensors. Up to `inline_bytes` of them go in the frame.
TensorRoutes write_table(Parcel& parcel, size_t inline_bytes, std::string& table);

// Gives the parcel its placements, and tensors that are still to be filled. Throws if the table is
// malformed.
TensorRoutes read_table(std::string_view table, Parcel& parcel);

}  // namespace farcall::detail
