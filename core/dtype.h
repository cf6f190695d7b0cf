#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace farcall {

// The numbers travel on the wire: add new types at the end.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
};

namespace detail {

struct DTypeInfo {
  std::string_view name;
  uint8_t bytes;
  uint8_t dlpack_code;
};

// Indexed by DType.
inline constexpr std::array<DTypeInfo, 16> kDTypes{{
    {"bool", 1, 6},
    {"uint8", 1, 1},
    {"int8", 1, 0},
    {"uint16", 2, 1},
    {"int16", 2, 0},
    {"uint32", 4, 1},
    {"int32", 4, 0},
    {"uint64", 8, 1},
    {"int64", 8, 0},
    {"float16", 2, 2},
    {"bfloat16", 2, 4},
    {"float32", 4, 2},
    {"float64", 8, 2},
    {"complex32", 4, 5},
    {"complex64", 8, 5},
    {"complex128", 16, 5},
}};

template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "not a tensor element type");
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  } else {
    // The integer types stand in pairs, unsigned first, by rising width.
    return static_cast<DType>(1 + 2 * __builtin_ctz(sizeof(T)) + (std::is_signed_v<T> ? 1 : 0));
  }
}

}  // namespace detail

constexpr size_t element_bytes(DType dtype) {
  return detail::kDTypes[static_cast<size_t>(dtype)].bytes;
}

constexpr std::string_view to_string(DType dtype) {
  return detail::kDTypes[static_cast<size_t>(dtype)].name;
}

}  // namespace farcall
