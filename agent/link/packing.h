#pragma once

#include <functional>
#include <optional>

#include "farcall/agent/link/parcel.h"
#include "farcall/core/device_map.h"

// Between a message as programs have it and a parcel. Device tensors are staged in pinned memory,
// and neither direction waits for the device.
namespace farcall::detail {

// Notes where the tensors are, makes those on the host dense, and turns a large body into a tensor.
// Returns whether any tensor is on a device. Throws if there is no memory for that.
bool pack(Parcel& parcel);

// Copies a packed parcel's device tensors to the host, on the current streams. `done` runs later,
// on a thread that must not block. If this throws, it never does.
void stage_out(Parcel parcel, std::function<void(Parcel, std::optional<Error>)> done);

// Lets go of the tensors' memory without waiting for a peer to read it. Those on the host are
// copied, and those on a device keep `until_staged` alive.
void snapshot(std::vector<Tensor>& tensors, const std::shared_ptr<void>& until_staged);

// Turns where the tensors are into where they land.
void apply_device_map(Parcel& parcel, const DeviceMap& map);

// Whether unpack() has anything to do.
inline bool needs_unpacking(const Parcel& parcel) {
  return parcel.body_is_last_tensor || !parcel.placements.empty() || parcel.unallocated_bytes;
}

// Whether that could hold up a link's other calls.
bool is_slow_to_unpack(const Parcel& parcel);

// Restores the body, and copies tensors to their devices, on the pool streams that it returns.
// Throws if there is no such device, or it is full, or the host had no memory for the tensors.
std::vector<Stream> unpack(Parcel& parcel, Device current_device);

}  // namespace farcall::detail
