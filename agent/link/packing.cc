#include "farcall/agent/link/packing.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "farcall/core/device_backend.h"
#include "farcall/core/layout.h"
#include "farcall/core/message_limits.h"
#include "farcall/core/storage.h"

namespace farcall::detail {
namespace {

bool on_device(const Tensor& tensor) { return !tensor.device().is_cpu(); }

Tensor as_tensor(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return Tensor::wrap(owner->data(), {std::ssize(*owner)}, {1}, DType::kUInt8, Device::cpu(),
                      [owner] {});
}

// The same view of other memory.
Tensor moved_to(const Tensor& tensor, Device device, std::shared_ptr<Storage> storage,
                int64_t offset_bytes = 0) {
  TensorImpl moved = tensor.impl();
  moved.data = static_cast<char*>(storage->data()) + offset_bytes;
  moved.storage = std::move(storage);
  moved.device = device;
  return Tensor(std::move(moved));
}

// Copies all memory from the lowest element to the highest, so that the host can pick them out.
Tensor copy_to_host(const Tensor& tensor) {
  const auto element = static_cast<int64_t>(element_bytes(tensor.dtype()));
  int64_t begin = 0;
  int64_t end = tensor.numel() == 0 ? 0 : element;
  for (size_t i = 0; i < tensor.rank() && end != 0; ++i) {
    const int64_t reach = (tensor.sizes()[i] - 1) * tensor.strides()[i] * element;
    (reach < 0 ? begin : end) += reach;
  }
  const Stream stream = current_stream(tensor.device());
  auto pinned = device_backend().allocate_pinned(tensor.device(), end - begin);
  if (end != begin) {
    device_backend().copy(stream, pinned->data(), static_cast<char*>(tensor.data()) + begin,
                          end - begin);
  }
  return moved_to(tensor, Device::cpu(), std::move(pinned), -begin);
}

Tensor copy_to_device(const Tensor& tensor, Stream stream) {
  auto memory = device_backend().allocate(stream, tensor.bytes());
  if (tensor.bytes() != 0) {
    const auto pinned = device_backend().allocate_pinned(stream.device, tensor.bytes());
    std::memcpy(pinned->data(), tensor.data(), tensor.bytes());
    pinned->mark_used_on(stream);
    device_backend().copy(stream, memory->data(), pinned->data(), tensor.bytes());
  }
  return moved_to(tensor, stream.device, std::move(memory));
}

Device landing_device(Placement placement, Device current_device) {
  const int count = device_backend().device_count();
  if (count == 0) {
    throw Error(ErrorKind::kInvalidArgument,
                "a CUDA tensor was sent to a worker that has no GPU. Map its device to \"cpu\", or "
                "send a CPU copy.");
  }
  if (placement == kOnCurrentDevice) return current_device;
  if (placement < count) return Device::cuda(placement);
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("the device map sends a tensor to cuda:{}, but its receiver has only {} "
                          "CUDA device{}. Change the map.",
                          placement, count, count == 1 ? "" : "s"));
}

Stream stream_for(Device device, std::vector<Stream>& streams) {
  for (const Stream stream : streams) {
    if (stream.device == device) return stream;
  }
  return streams.emplace_back(device_backend().pool_stream(device));
}

Error no_memory_error(const Parcel& parcel) {
  const std::string size = describe_bytes(parcel.unallocated_bytes.value_or(0));
  const std::string problem =
      parcel.type == ParcelType::kRequest
          ? fmt::format("the call was not run: its callee has no memory for {} of arguments", size)
          : fmt::format("the call has run, but its caller has no memory for a result of {}", size);
  return {ErrorKind::kFailed, problem + ". Free some memory there, or send less at a time."};
}

}  // namespace

bool pack(Parcel& parcel) {
  std::vector<Tensor>& tensors = parcel.message.tensors;
  if (parcel.message.body.size() > kMaxBodyBytes) {
    tensors.push_back(as_tensor(std::exchange(parcel.message.body, {})));
    parcel.body_is_last_tensor = true;
  }
  const bool any_on_device = std::any_of(tensors.begin(), tensors.end(), on_device);
  for (Tensor& tensor : tensors) {
    if (any_on_device) parcel.placements.push_back(static_cast<Placement>(tensor.device().index()));
    if (!on_device(tensor) && !is_dense(tensor.sizes(), tensor.strides())) tensor = densify(tensor);
  }
  return any_on_device;
}

void stage_out(Parcel parcel, std::function<void(Parcel, std::optional<Error>)> done) {
  std::vector<Stream> streams;
  for (const Tensor& tensor : parcel.message.tensors) {
    if (!on_device(tensor)) continue;
    const Stream stream = current_stream(tensor.device());
    if (std::find(streams.begin(), streams.end(), stream) == streams.end()) {
      streams.push_back(stream);
    }
  }
  // Both ends of each copy are kept until it has run, even if a later one cannot start.
  std::vector<Tensor> sources = parcel.message.tensors;
  std::optional<Error> error;
  try {
    for (Tensor& tensor : parcel.message.tensors) {
      if (on_device(tensor)) tensor = copy_to_host(tensor);
    }
  } catch (...) {
    error = current_error();
  }
  std::vector<std::shared_ptr<Event>> copied;
  copied.reserve(streams.size());
  for (const Stream stream : streams) copied.push_back(device_backend().record(stream));

  when_passed(std::move(copied), [parcel = std::move(parcel), sources = std::move(sources), error,
                                  done = std::move(done)](const std::exception* failure) mutable {
    if (failure != nullptr) error = Error(ErrorKind::kFailed, failure->what());
    try {
      for (Tensor& tensor : parcel.message.tensors) {
        if (!error) tensor = densify(tensor);
      }
    } catch (...) {
      error = current_error();
    }
    done(std::move(parcel), std::move(error));
  });
}

void snapshot(std::vector<Tensor>& tensors, const std::shared_ptr<void>& until_staged) {
  for (Tensor& tensor : tensors) {
    if (!on_device(tensor)) {
      tensor = copy_with_strides(tensor, dense_strides_like(tensor.sizes(), tensor.strides()));
      continue;
    }
    TensorImpl view = tensor.impl();
    view.storage = {view.storage.get(),
                    [kept = std::pair(view.storage, until_staged)](Storage*) {}};
    tensor = Tensor(std::move(view));
  }
}

void apply_device_map(Parcel& parcel, const DeviceMap& map) {
  if (map.empty() && parcel.placements.empty()) return;
  const size_t count = parcel.message.tensors.size();
  parcel.placements.resize(count, kOnHost);
  for (size_t i = 0; i < count - (parcel.body_is_last_tensor ? 1 : 0); ++i) {
    Placement& placement = parcel.placements[i];
    const auto entry = std::find_if(
        map.begin(), map.end(), [&](const auto& each) { return each.first.index() == placement; });
    if (entry != map.end()) {
      placement = static_cast<Placement>(entry->second.index());
    } else if (placement != kOnHost) {
      placement = kOnCurrentDevice;
    }
  }
  if (std::count(parcel.placements.begin(), parcel.placements.end(), kOnHost) ==
      std::ssize(parcel.placements)) {
    parcel.placements.clear();
  }
}

bool is_slow_to_unpack(const Parcel& parcel) {
  constexpr size_t kMaxQuickBodyBytes = size_t{1} << 20;
  return !parcel.placements.empty() ||
         (parcel.body_is_last_tensor && parcel.message.tensors.back().bytes() > kMaxQuickBodyBytes);
}

std::vector<Stream> unpack(Parcel& parcel, Device current_device) {
  if (parcel.unallocated_bytes) throw no_memory_error(parcel);
  std::vector<Tensor>& tensors = parcel.message.tensors;
  if (parcel.body_is_last_tensor) {
    parcel.message.body.assign(static_cast<char*>(tensors.back().data()), tensors.back().bytes());
    tensors.pop_back();
  }
  std::vector<Stream> streams;
  for (size_t i = 0; i < std::min(tensors.size(), parcel.placements.size()); ++i) {
    // A NumPy array has no form on a device, whatever a map says of the CPU.
    if (parcel.placements[i] == kOnHost || tensors[i].impl().flavor == TensorFlavor::kNumpy)
      continue;
    const Device device = landing_device(parcel.placements[i], current_device);
    tensors[i] = copy_to_device(tensors[i], stream_for(device, streams));
  }
  return streams;
}

}  // namespace farcall::detail
