#include "tests/jit/tensors.h"

#include <cmath>

#include "farcall/jit/ops/convert.h"

namespace farcall::test {

using detail::jit::convert;

Tensor tensor_of(const std::vector<double>& values, DType dtype) {
  return tensor_of(values, {static_cast<int64_t>(values.size())}, dtype);
}

Tensor tensor_of(const std::vector<double>& values, const Dims& sizes, DType dtype) {
  Tensor tensor = Tensor::empty(sizes, dtype);
  EXPECT_EQ(tensor.numel(), values.size());
  convert(tensor.data(), dtype, values.data(), DType::kFloat64, sizeof(double), tensor.numel());
  return tensor;
}

Tensor view_of(const Tensor& base, const Dims& sizes, const Dims& strides, int64_t offset) {
  return Tensor::wrap(static_cast<char*>(base.data()) + offset * element_bytes(base.dtype()), sizes,
                      strides, base.dtype(), Device::cpu(), [base] {});
}

std::vector<double> elements(const Value& tensor) {
  const Tensor packed = tensor.as_tensor().contiguous();
  std::vector<double> values(packed.numel());
  convert(values.data(), DType::kFloat64, packed.data(), packed.dtype(),
          element_bytes(packed.dtype()), packed.numel());
  return values;
}

testing::AssertionResult same_value(const Value& expected, const Value& actual, double tolerance) {
  const auto differ = [](const auto& a, const auto& b) {
    return testing::AssertionFailure() << "expected " << a << ", but got " << b;
  };
  if (expected.kind() != actual.kind())
    return differ(to_string(expected.kind()), to_string(actual.kind()));
  if (expected.kind() == Value::Kind::kTuple) {
    const List& items = expected.items();
    if (items.size() != actual.items().size()) return differ(items.size(), actual.items().size());
    for (size_t i = 0; i < items.size(); ++i) {
      if (auto same = same_value(items[i], actual.items()[i], tolerance); !same)
        return same << " in item " << i;
    }
  } else if (expected.kind() == Value::Kind::kTensor) {
    const auto shape = [](const Tensor& t) {
      return std::string(to_string(t.dtype())) + to_string(t.sizes());
    };
    if (shape(expected.as_tensor()) != shape(actual.as_tensor())) {
      return differ(shape(expected.as_tensor()), shape(actual.as_tensor()));
    }
    const std::vector<double> a = elements(expected);
    const std::vector<double> b = elements(actual);
    for (size_t i = 0; i < a.size(); ++i) {
      if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
      if (std::abs(a[i] - b[i]) / (1 + std::abs(a[i])) < tolerance) continue;
      return differ(a[i], b[i]) << " at element " << i;
    }
  } else if (expected.kind() == Value::Kind::kBool) {
    if (expected.as_bool() != actual.as_bool()) return differ(expected.as_bool(), actual.as_bool());
  } else if (!expected.is_none() && expected.as_float() != actual.as_float()) {
    return differ(expected.as_float(), actual.as_float());
  }
  return testing::AssertionSuccess();
}

}  // namespace farcall::test
