#pragma once

#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "farcall/core/value.h"

namespace farcall::test {

inline constexpr std::array kOperatorDTypes{DType::kBool,    DType::kInt32,    DType::kInt64,
                                            DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                            DType::kFloat64};
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// With no sizes, it has one dimension.
Tensor tensor_of(const std::vector<double>& values, DType dtype = DType::kFloat32);
Tensor tensor_of(const std::vector<double>& values, const Dims& sizes,
                 DType dtype = DType::kFloat32);

// Shares the memory of `base`, from `offset` elements on.
Tensor view_of(const Tensor& base, const Dims& sizes, const Dims& strides, int64_t offset = 0);

// In row-major order.
std::vector<double> elements(const Value& tensor);

// The same kinds, dtypes and sizes, and elements within that relative tolerance. NaN equals NaN.
testing::AssertionResult same_value(const Value& expected, const Value& actual,
                                    double tolerance = 0);

}  // namespace farcall::test
