#pragma once

// What an operator's formula may call. This file is both C++ and C: the interpreter includes it,
// and its text opens every generated kernel, so the two cannot drift apart.

#ifdef __cplusplus
#include <cmath>
#include <cstdint>

namespace farcall::detail::jit::scalar {

using std::cos, std::erf, std::exp, std::fabs, std::log, std::log1p, std::pow, std::sin, std::sqrt,
    std::tanh;

#else
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;

// The attribute tells the compiler that libmvec has vector forms of the function.
#if defined(HAS_LIBMVEC) && __has_attribute(simd)
#define LIBM __attribute__((const, simd("notinbranch")))
#else
#define LIBM __attribute__((const))
#endif
LIBM float cosf(float), erff(float), expf(float), logf(float), log1pf(float), powf(float, float),
    sinf(float), tanhf(float);
LIBM double cos(double), erf(double), exp(double), log(double), log1p(double), pow(double, double),
    sin(double), tanh(double);

#define FOR_TYPE_OF(x, name) __builtin_choose_expr(sizeof(x) == sizeof(float), name##f, name)
#define cos(x) FOR_TYPE_OF(x, cos)(x)
#define erf(x) FOR_TYPE_OF(x, erf)(x)
#define exp(x) FOR_TYPE_OF(x, exp)(x)
#define fabs(x) (sizeof(x) == sizeof(float) ? (T)__builtin_fabsf(x) : (T)__builtin_fabs(x))
#define log(x) FOR_TYPE_OF(x, log)(x)
#define log1p(x) FOR_TYPE_OF(x, log1p)(x)
#define pow(x, y) FOR_TYPE_OF(x, pow)(x, y)
#define sin(x) FOR_TYPE_OF(x, sin)(x)
#define sqrt(x) (sizeof(x) == sizeof(float) ? (T)__builtin_sqrtf(x) : (T)__builtin_sqrt(x))
#define tanh(x) FOR_TYPE_OF(x, tanh)(x)
#endif

// A call that stays in a loop keeps it from being vectorised.
#define FARCALL_SCALAR static inline __attribute__((always_inline))

FARCALL_SCALAR uint32_t bits_of(float value) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

FARCALL_SCALAR float float_of(uint32_t bits) {
  float value = 0;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// As `?:`, but compilers cannot make a branch of it, which they then fail to vectorise.
FARCALL_SCALAR uint32_t blend(int condition, uint32_t yes, uint32_t no) {
  return no ^ ((yes ^ no) & -(uint32_t)condition);
}

// A half's bits are the low 16 of a uint32_t, so that a vector of them is as long as one of floats.
FARCALL_SCALAR float from_bfloat16(uint32_t half) { return float_of(half << 16); }

FARCALL_SCALAR uint32_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return blend(value != value, 0x7fc0, nearest_even);
}

FARCALL_SCALAR float from_float16(uint32_t half) {
  const int32_t magnitude = (int32_t)(half & 0x7fff);
  const uint32_t subnormal = bits_of((float)magnitude * 0x1p-24F);
  const uint32_t rebiased = (magnitude << 13) + blend(magnitude >= 0x7c00, 224 << 23, 112 << 23);
  return float_of((half & 0x8000) << 16 | blend(magnitude < 0x400, subnormal, rebiased));
}

FARCALL_SCALAR uint32_t to_float16(float value) {
  const int32_t magnitude = (int32_t)(bits_of(value) & 0x7fffffff);
  // Floats just above one half are 2^-24 apart, as subnormal halves are, so the sum rounds for us.
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  const int32_t normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t number =
      blend(magnitude < 113 << 23, subnormal, normal < 0x7c00 ? normal : 0x7c00);
  return (bits_of(value) >> 16 & 0x8000) | blend(magnitude > 0x7f800000, 0x7e00, number);
}

// Python's % and //, which round the quotient down where C rounds it towards zero.
FARCALL_SCALAR double real_remainder(double a, double b) {
  const double rest = __builtin_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

FARCALL_SCALAR double real_quotient(double a, double b) {
  const double rest = __builtin_fmod(a, b);
  const double whole = __builtin_rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  return b == 0 ? a / b : __builtin_copysign(whole, a / b);
}

// The processor traps on a divisor of 0, and on one of -1 under the lowest integer.
FARCALL_SCALAR int64_t integer_remainder(int64_t a, int64_t b, int* fault) {
  *fault |= b == 0;
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

FARCALL_SCALAR int64_t integer_quotient(int64_t a, int64_t b, int* fault) {
  *fault |= b == 0;
  return b == 0 || b == -1 ? a * b : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

FARCALL_SCALAR int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent % 2 != 0 ? base : 1;
  int64_t power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) power *= (exponent & 1) != 0 ? base : 1;
  return power;
}

#ifdef __cplusplus
}  // namespace farcall::detail::jit::scalar
#endif
