#include "farcall/jit/ops/convert.h"

#include <algorithm>
#include <cstring>

#include "farcall/jit/ops/scalar_math.h"

namespace farcall::detail::jit {
namespace {

template <class T>
struct Plain {
  using Stored = T;
  static T load(T stored) { return stored; }
  static T store(auto value) { return static_cast<T>(value); }
};

struct Bool {
  using Stored = uint8_t;
  static uint8_t load(uint8_t stored) { return stored != 0; }
  static uint8_t store(auto value) { return value != 0; }
};

struct Float16 {
  using Stored = uint16_t;
  static float load(uint16_t stored) { return scalar::from_float16(stored); }
  static uint16_t store(auto value) { return scalar::to_float16(static_cast<float>(value)); }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t stored) { return scalar::from_bfloat16(stored); }
  static uint16_t store(auto value) { return scalar::to_bfloat16(static_cast<float>(value)); }
};

void with_format(DType dtype, auto use) {
  switch (dtype) {
    case DType::kBool:
      return use(Bool());
    case DType::kInt32:
      return use(Plain<int32_t>());
    case DType::kInt64:
      return use(Plain<int64_t>());
    case DType::kFloat16:
      return use(Float16());
    case DType::kBFloat16:
      return use(BFloat16());
    case DType::kFloat32:
      return use(Plain<float>());
    default:
      return use(Plain<double>());
  }
}

template <class To, class From>
void convert_as(typename To::Stored* __restrict to, const char* from, int64_t step_bytes,
                int64_t count) {
  constexpr int64_t kBytes = sizeof(typename From::Stored);
  const auto element = [from](int64_t offset) {
    typename From::Stored stored;
    std::memcpy(&stored, from + offset, kBytes);
    return To::store(From::load(stored));
  };
  if (step_bytes == 0) {
    std::fill_n(to, count, element(0));
  } else if (step_bytes == kBytes) {  // Apart, so that it is vectorised.
    for (int64_t i = 0; i < count; ++i) to[i] = element(i * kBytes);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = element(i * step_bytes);
  }
}

}  // namespace

void convert(void* to, DType to_dtype, const void* from, DType from_dtype, int64_t step_bytes,
             int64_t count) {
  with_format(to_dtype, [&]<class To>(To) {
    with_format(from_dtype, [&]<class From>(From) {
      convert_as<To, From>(static_cast<typename To::Stored*>(to), static_cast<const char*>(from),
                           step_bytes, count);
    });
  });
}

}  // namespace farcall::detail::jit
