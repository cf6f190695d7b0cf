#pragma once

#include "farcall/core/tensor.h"

// Tensors in device memory. All of it works on the current streams, and is usable from any thread.
namespace farcall::detail::jit::gpu {

// Uninitialised. The strides are dense.
Tensor allocate_on_gpu(const Dims& sizes, const Dims& strides, DType dtype, Device device);

// A copy of a dense tensor, with its strides, where at least one of the two devices is a GPU. It
// waits for the source's stream if `to` is the host, and otherwise for nothing.
Tensor copy_to_device(const Tensor& tensor, Device to);

}  // namespace farcall::detail::jit::gpu
