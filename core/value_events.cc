#include "farcall/core/value_events.h"

#include "farcall/core/storage.h"

namespace farcall::detail {

ValueEvents::ValueEvents(const Value& value) {
  collect_device_tensors(value, tensors_);
  for (const Tensor& tensor : tensors_) {
    const Device device = tensor.device();
    const auto on_device = [&](const DeviceEvent& other) { return other.device == device; };
    if (std::any_of(events_.begin(), events_.end(), on_device)) continue;
    events_.push_back({device, device_backend().record(current_stream(device))});
  }
}

void ValueEvents::block_current_streams() const {
  for (const auto& [device, event] : events_) event->block(current_stream(device));
  for (const Tensor& tensor : tensors_) {
    tensor.impl().storage->mark_used_on(current_stream(tensor.device()));
  }
}

std::vector<Stream> ValueEvents::pool_streams() const {
  std::vector<Stream> streams;
  streams.reserve(events_.size());
  for (const DeviceEvent& each : events_)
    streams.push_back(device_backend().pool_stream(each.device));
  return streams;
}

}  // namespace farcall::detail
