#pragma once

#include <memory>
#include <vector>

#include "farcall/core/device_backend.h"
#include "farcall/core/value.h"

namespace farcall::detail {

// What a consumer of a value must wait for: an event on each device that holds one of its tensors.
// Immutable. For a value with no such tensor it is empty, and touches no device.
class ValueEvents {
 public:
  ValueEvents() = default;

  // Records on the current streams.
  explicit ValueEvents(const Value& value);

  const std::vector<Tensor>& tensors() const { return tensors_; }

  // Makes the current streams wait, and keeps the tensors' memory for the work they are given.
  void block_current_streams() const;

  // A pool stream for each device.
  std::vector<Stream> pool_streams() const;

 private:
  struct DeviceEvent {
    Device device;
    std::shared_ptr<Event> event;
  };

  std::vector<Tensor> tensors_;
  std::vector<DeviceEvent> events_;
};

}  // namespace farcall::detail
