#pragma once

#include <optional>
#include <vector>

#include "farcall/core/value.h"
#include "farcall/python/objects.h"

// torch and the runtime each have their own current streams. These make them agree wherever a
// value crosses between the two, and do nothing where CUDA is not in use. All need the GIL.
namespace farcall::detail::py {

bool has_device_tensor(const Value& value);

// Until the end of the scope, the runtime uses torch's current streams.
class RuntimeOnTorchStreams {
 public:
  explicit RuntimeOnTorchStreams(bool needed) {
    if (needed) enter();
  }

 private:
  void enter();

  std::optional<StreamGuard> guard_;
};

// Until the end of the scope, torch uses the runtime's current streams.
class TorchOnRuntimeStreams {
 public:
  TorchOnRuntimeStreams();
  ~TorchOnRuntimeStreams();
  TorchOnRuntimeStreams(const TorchOnRuntimeStreams&) = delete;
  TorchOnRuntimeStreams& operator=(const TorchOnRuntimeStreams&) = delete;

 private:
  nb::object previous_;
};

// The CUDA tensors anywhere inside an object that is not being sent.
std::vector<Tensor> find_device_tensors(nb::handle object);

// Keeps torch from reusing the memory of those tensors while its current streams may read it.
void keep_for_torch_streams(nb::handle object);

}  // namespace farcall::detail::py
