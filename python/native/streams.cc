#include "farcall/python/streams.h"

#include "farcall/python/torch.h"

namespace farcall::detail::py {

bool has_device_tensor(const Value& value) {
  std::vector<Tensor> found;
  collect_device_tensors(value, found);
  return !found.empty();
}

void RuntimeOnTorchStreams::enter() {
  static ImportedFunction current_handles("farcall._cuda", "current_handles");
  if (!torch_uses_cuda()) return;
  std::vector<Stream> streams;
  for (const nb::handle handle : current_handles()) {
    const Device device = Device::cuda(static_cast<int>(streams.size()));
    streams.push_back({device, PyLong_AsVoidPtr(handle.ptr())});
  }
  guard_.emplace(streams);
}

TorchOnRuntimeStreams::TorchOnRuntimeStreams() {
  static ImportedFunction adopt_handles("farcall._cuda", "adopt_handles");
  if (guarded_streams().empty()) return;
  const nb::dict handles;
  for (const Stream& stream : guarded_streams()) {
    handles[nb::int_(stream.device.index())] = checked(PyLong_FromVoidPtr(stream.handle));
  }
  previous_ = adopt_handles(handles);
}

TorchOnRuntimeStreams::~TorchOnRuntimeStreams() {
  static ImportedFunction swap_streams("farcall._cuda", "swap_streams");
  if (!previous_) return;
  try {
    swap_streams(previous_);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("restoring torch's current streams");
  }
}

std::vector<Tensor> find_device_tensors(nb::handle object) {
  static ImportedFunction dense_stand_ins("farcall._cuda", "dense_stand_ins");
  std::vector<Tensor> found;
  if (!torch_uses_cuda()) return found;
  for (const nb::handle each : dense_stand_ins(object)) {
    if (std::optional<Tensor> tensor = from_torch(each)) found.push_back(std::move(*tensor));
  }
  return found;
}

void keep_for_torch_streams(nb::handle object) {
  static ImportedFunction record_streams("farcall._cuda", "record_streams");
  record_streams(object);
}

}  // namespace farcall::detail::py
