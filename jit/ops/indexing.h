#pragma once

#include <span>

#include "farcall/jit/ops/backend.h"

// x[...] on tensors, as torch does it. Both functions throw kInvalidArgument if the subscripts do
// not fit. Usable from any thread.
namespace farcall::detail::jit {

// One of the comma-separated parts between the brackets. Its numbers may be traced.
struct Subscript {
  enum class Kind : uint8_t {
    kValue,  // `value` is an int, None, an integer tensor or a list of ints.
    kSlice,  // `value` is the start. Each of the three is an int or None.
    kEllipsis,
  };

  Kind kind = Kind::kValue;
  Value value;
  Value stop;
  Value step;
};

// A view, unless a subscript is a tensor or a list.
Tensor read_subscript(Backend& backend, const Tensor& tensor,
                      std::span<const Subscript> subscripts);

// `source` is a tensor or a number. Here a lone subscript may also be a bool tensor, if the source
// has one element.
void write_subscript(Backend& backend, const Tensor& tensor, std::span<const Subscript> subscripts,
                     const Value& source);

}  // namespace farcall::detail::jit
