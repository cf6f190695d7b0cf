#include "farcall/jit/ops/convert.h"

#include <cstring>

#include "farcall/jit/ops/cpu/loops.h"
#include "farcall/jit/ops/type.h"

namespace farcall::detail::jit {
namespace {

template <size_t kBytes>
void spread(char* to, int64_t step_bytes, const char* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * step_bytes, from + i * kBytes, kBytes);
}

template <class T>
T load_as(const void* from, DType dtype) {
  T number;
  convert(&number, dtype_of<T>(), from, dtype, 0, 1);
  return number;
}

}  // namespace

void convert(void* to, DType to_dtype, const void* from, DType from_dtype, int64_t step_bytes,
             int64_t count) {
  cpu_loops().convert(to, to_dtype, from, from_dtype, step_bytes, count);
}

void convert_and_spread(void* to, DType to_dtype, int64_t step_bytes, const void* from,
                        DType from_dtype, int64_t count) {
  const int64_t from_bytes = element_bytes(from_dtype);
  const int64_t bytes = element_bytes(to_dtype);
  if (step_bytes == bytes) return convert(to, to_dtype, from, from_dtype, from_bytes, count);

  constexpr int64_t kLength = 256;
  alignas(64) char packed[kLength * sizeof(double)];
  const auto move = bytes == 1   ? spread<1>
                    : bytes == 2 ? spread<2>
                    : bytes == 4 ? spread<4>
                                 : spread<8>;
  for (int64_t start = 0; start < count; start += kLength) {
    const int64_t length = std::min(kLength, count - start);
    convert(packed, to_dtype, static_cast<const char*>(from) + start * from_bytes, from_dtype,
            from_bytes, length);
    move(static_cast<char*>(to) + start * step_bytes, step_bytes, packed, length);
  }
}

void store_number(void* to, DType dtype, const Value& number) {
  const auto store = [&]<class T>(T plain) { convert(to, dtype, &plain, dtype_of<T>(), 0, 1); };
  if (number.kind() == Value::Kind::kBool) return store(number.as_bool());
  if (number.kind() == Value::Kind::kInt) return store(number.as_int());
  store(number.as_float());
}

Value load_number(const void* from, DType dtype) {
  if (is_real(dtype)) return load_as<double>(from, dtype);
  const auto integer = load_as<int64_t>(from, dtype);
  return dtype == DType::kBool ? Value(integer != 0) : Value(integer);
}

double to_double(const Value& number) {
  return number.kind() == Value::Kind::kBool ? number.as_bool() : number.as_float();
}

}  // namespace farcall::detail::jit
