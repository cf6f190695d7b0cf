#pragma once

#include <span>
#include <string>

#include "farcall/core/storage.h"
#include "farcall/cuda/context.h"

namespace farcall::detail::cuda {

struct Grid {
  unsigned blocks = 1;
  unsigned block_width = 1;
  unsigned block_height = 1;
  unsigned shared_bytes = 0;
};

// Kernels on one device. They are unloaded once this object is gone and their launches have
// finished. Usable from any thread. Each method throws if the driver refuses.
class LoadedCode {
 public:
  // `code` comes from NVRTC, and must be trusted.
  LoadedCode(Device device, const std::string& code);

  // Its launches may ask for up to `shared_bytes`.
  FunctionHandle function(const std::string& name, int shared_bytes) const;

  // Enqueues a function whose one parameter is a struct with the bytes of `argument`.
  void launch(FunctionHandle function, Stream stream, const Grid& grid,
              std::span<int64_t> argument) const;

 private:
  const Context& context_;
  mutable Storage module_;  // Its data is the module's handle.
};

}  // namespace farcall::detail::cuda
