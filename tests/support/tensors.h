#pragma once

#include <cstring>

#include "farcall/core/tensor.h"

namespace farcall::test {

inline Tensor counting_tensor(int64_t count, int32_t first = 0) {
  Tensor tensor = Tensor::empty({count}, DType::kInt32);
  auto* data = tensor.data<int32_t>();
  for (int32_t i = 0; i < count; ++i) data[i] = first + i;
  return tensor;
}

inline bool same_bytes(const Tensor& a, const Tensor& b) {
  return a.bytes() == b.bytes() && std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

}  // namespace farcall::test
