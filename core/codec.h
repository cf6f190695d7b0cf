#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "farcall/core/value.h"

// Values as MessagePack. Tensors stay outside the bytes, in a table that the bytes refer to.
namespace farcall::detail {

inline constexpr size_t kMaxNesting = 200;

// Appends to `bytes` and `tensors`; a tensor that occurs twice is listed once. Throws if the value
// nests too deeply, or holds a foreign object that cannot travel.
void encode_value(const Value& value, std::string& bytes, std::vector<Tensor>& tensors);

// As encode_value(Value(items), ...), with no copy.
void encode_list(std::span<const Value> items, std::string& bytes, std::vector<Tensor>& tensors);

// Each throws unless `bytes` is exactly one well-formed value, and allocates in proportion to its
// size.
Value decode_value(std::string_view bytes, const std::vector<Tensor>& tensors);
List decode_list(std::string_view bytes, const std::vector<Tensor>& tensors);

}  // namespace farcall::detail
