#pragma once

#include <vector>

#include "farcall/core/tensor.h"

// How a tensor's elements lie in memory.
namespace farcall::detail {

// Throws if a size is negative, or the rank or the product is too large.
size_t checked_bytes(const Dims& sizes, DType dtype);

inline size_t total_bytes(const std::vector<Tensor>& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

Dims contiguous_strides(const Dims& sizes);

// Whether the elements fill one block of memory, in any order of dimensions, each once.
bool is_dense(const Dims& sizes, const Dims& strides);

// Dense strides that keep the order of the dimensions in memory.
Dims dense_strides_like(const Dims& sizes, const Dims& strides);

// A CPU tensor itself if it is dense, and otherwise a dense copy in the same order of dimensions.
Tensor densify(const Tensor& tensor);

// A copy of a CPU tensor, with the given dense strides.
Tensor copy_with_strides(const Tensor& tensor, const Dims& strides);

}  // namespace farcall::detail
