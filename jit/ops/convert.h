#pragma once

#include "farcall/core/dtype.h"

namespace farcall::detail::jit {

// Packs `count` elements, which lie `step_bytes` apart, into `to` as another type. Both types must
// be ones that operators support, and a real is never turned into an integer.
void convert(void* to, DType to_dtype, const void* from, DType from_dtype, int64_t step_bytes,
             int64_t count);

}  // namespace farcall::detail::jit
