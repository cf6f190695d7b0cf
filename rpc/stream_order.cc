#include "farcall/rpc/stream_order.h"

#include <algorithm>
#include <utility>

#include "farcall/core/device_backend.h"

namespace farcall::detail {
namespace {

template <class T>
bool add_once(std::vector<T>& items, T item) {
  if (std::find(items.begin(), items.end(), item) != items.end()) return false;
  items.push_back(item);
  return true;
}

}  // namespace

void StreamOrder::enter() {
  std::unique_lock lock(mutex_);
  const bool is_first = !std::exchange(was_entered_, true);
  for (const Stream stream : guarded_streams()) {
    // Earlier users had no guard on a new device, so any work of theirs is on its default stream.
    if (add_once(devices_, stream.device) && !is_first) streams_.push_back({stream.device});
  }
  for (const Device device : devices_) add_once(streams_, current_stream(device));
  const std::vector<Stream> used = streams_;
  lock.unlock();

  for (const Stream stream : used) {
    const Stream current = current_stream(stream.device);
    if (stream != current) device_backend().record(stream)->block(current);
  }
}

}  // namespace farcall::detail
