#include "farcall/jit/ops/operators.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>

#include "farcall/jit/ops/scalar_math.h"
#include "tests/jit/helpers.h"

namespace farcall::test {
namespace {

using enum DType;
using testing::ElementsAre;
using testing::IsNan;

auto is_refused(const std::string& text) { return throws_error(ErrorKind::kInvalidArgument, text); }

TEST(Operators, EveryListedNameIsFound) {
  const auto names = operator_names();
  EXPECT_TRUE(std::is_sorted(names.begin(), names.end()));
  EXPECT_THAT(names, testing::IsSupersetOf({"add", "gelu", "where"}));
  for (const std::string_view name : names) EXPECT_NE(find_operator(name), nullptr) << name;
  EXPECT_EQ(find_operator("ad"), nullptr);
  EXPECT_EQ(find_operator("zzz"), nullptr);
}

TEST(Operators, FunctionsOfOneRealGiveKnownValues) {
  const std::vector<std::pair<const char*, double>> at_one_half{{"exp", 1.6487212707001282},
                                                                {"log", -0.6931471805599453},
                                                                {"log1p", 0.4054651081081644},
                                                                {"sqrt", 0.7071067811865476},
                                                                {"rsqrt", 1.4142135623730951},
                                                                {"sin", 0.479425538604203},
                                                                {"cos", 0.8775825618903728},
                                                                {"tanh", 0.46211715726000974},
                                                                {"erf", 0.5204998778130465},
                                                                {"sigmoid", 0.6224593312018546},
                                                                {"silu", 0.3112296656009273},
                                                                {"gelu", 0.34573123063700656},
                                                                {"relu", 0.5},
                                                                {"abs", 0.5},
                                                                {"neg", -0.5},
                                                                {"square", 0.25},
                                                                {"reciprocal", 2}};
  for (const auto& [name, expected] : at_one_half) {
    for (const auto& [dtype, tolerance] :
         {std::pair{kFloat64, 1e-15}, {kFloat32, 1e-6}, {kFloat16, 1e-3}, {kBFloat16, 1e-2}}) {
      EXPECT_TRUE(
          same_value(tensor_of({expected}, dtype), run(name, {tensor_of({0.5}, dtype)}), tolerance))
          << name;
    }
  }
}

TEST(Operators, ComparisonsAndLogicFollowTheirTruthTables) {
  const std::vector<std::pair<const char*, std::vector<double>>> tables{
      {"eq", {1, 0, 0, 1}},          {"ne", {0, 1, 1, 0}},         {"lt", {0, 1, 0, 0}},
      {"le", {1, 1, 0, 1}},          {"gt", {0, 0, 1, 0}},         {"ge", {1, 0, 1, 1}},
      {"logical_and", {0, 0, 0, 1}}, {"logical_or", {0, 1, 1, 1}}, {"logical_xor", {0, 1, 1, 0}}};
  for (const DType dtype : kOperatorDTypes) {
    const List operands{tensor_of({0, 0, 1, 1}, dtype), tensor_of({0, 1, 0, 1}, dtype)};
    for (const auto& [name, table] : tables) {
      EXPECT_TRUE(same_value(tensor_of(table, kBool), run(name, operands))) << name;
    }
    EXPECT_THAT(elements(run("logical_not", {operands[1]})), ElementsAre(1, 0, 1, 0));
  }
}

TEST(Operators, TypesArePromotedAsInTorch) {
  const auto vector = [](DType dtype) { return tensor_of({1}, dtype); };
  const auto scalar = [](DType dtype) { return tensor_of({1}, {}, dtype); };
  const std::vector<std::tuple<Value, Value, DType>> cases{
      {vector(kInt64), vector(kFloat16), kFloat16},
      {vector(kFloat16), vector(kBFloat16), kFloat32},
      {vector(kInt32), vector(kInt64), kInt64},
      {vector(kBool), vector(kBool), kBool},
      {vector(kFloat16), scalar(kFloat64), kFloat16},
      {vector(kInt32), scalar(kInt64), kInt32},
      {vector(kInt32), scalar(kFloat64), kFloat64},
      {scalar(kFloat16), scalar(kFloat64), kFloat64},
      {vector(kInt32), 1, kInt32},
      {vector(kInt64), 1.0, kFloat32},
      {vector(kBool), 1, kInt64},
      {scalar(kBFloat16), 1.0, kBFloat16},
      {1, 2.0, kFloat32}};
  for (const auto& [a, b, expected] : cases) {
    EXPECT_EQ(run("add", {a, b}).as_tensor().dtype(), expected);
    EXPECT_EQ(run("mul", {b, a}).as_tensor().dtype(), expected);
  }
  EXPECT_TRUE(same_value(tensor_of({0.5}), run("div", {vector(kInt64), 2})));
  EXPECT_TRUE(same_value(tensor_of({7}, kInt64), run("where", {vector(kBool), 7, 0})));
}

TEST(Operators, ASmallNumberSurvivesBesideAHalfTensor) {
  EXPECT_NEAR(elements(run("mul", {tensor_of({60000}, kFloat16), 1e-8}))[0], 6e-4, 1e-6);
  EXPECT_THAT(elements(run("eq", {tensor_of({0.1}, kFloat16), 0.1})), ElementsAre(1));
}

TEST(Operators, NanPassesThroughSelections) {
  const Tensor x = tensor_of({kNan, 1});
  const Tensor y = tensor_of({1, kNan});
  for (const char* name : {"minimum", "maximum", "clamp"}) {
    EXPECT_THAT(elements(run(name, {x, y})), ElementsAre(IsNan(), IsNan())) << name;
  }
  EXPECT_THAT(elements(run("clamp", {x, y, 0})), ElementsAre(IsNan(), IsNan()));
  EXPECT_THAT(elements(run("clamp", {x, 0, y})), ElementsAre(IsNan(), IsNan()));
  EXPECT_THAT(elements(run("relu", {x})), ElementsAre(IsNan(), 1));
}

TEST(Operators, IntegersWrapAndDivideAsInPython) {
  const Tensor a = Tensor::of<int64_t>({7, -7, 7, INT64_MIN});
  const Tensor b = Tensor::of<int64_t>({2, 2, -2, -1});
  EXPECT_THAT(run("floor_divide", {a, b}).as_tensor().to_vector<int64_t>(),
              ElementsAre(3, -4, -4, INT64_MIN));
  EXPECT_THAT(elements(run("remainder", {a, b})), ElementsAre(1, 1, -1, 0));
  EXPECT_THAT(elements(run("pow", {a, b})), ElementsAre(49, 49, 0, 0));
  EXPECT_THAT(elements(run("add", {Tensor::of<int32_t>({INT32_MAX}), 1})), ElementsAre(INT32_MIN));
  EXPECT_THAT([&] { run("remainder", {a, 0}); }, is_refused("by zero"));
}

TEST(Operators, KeywordsAndOptionsChooseTheForm) {
  const Tensor x = tensor_of({-2, 0, 2});
  EXPECT_THAT(elements(run("add", {x, x}, {{"alpha", 2}})), ElementsAre(-6, 0, 6));
  EXPECT_THAT(elements(run("sub", {}, {{"other", 1}, {"input", x}})), ElementsAre(-3, -1, 1));
  EXPECT_THAT(elements(run("clamp", {x}, {{"max", 1}})), ElementsAre(-2, 0, 1));
  EXPECT_THAT(elements(run("clamp", {x, Value(), 1})), ElementsAre(-2, 0, 1));
  EXPECT_THAT(elements(run("clamp", {x, -1})), ElementsAre(-1, 0, 2));
  EXPECT_THAT(elements(run("clamp", {x, 1, -1})), ElementsAre(-1, -1, -1));
  EXPECT_NEAR(elements(run("gelu", {x}, {{"approximate", "tanh"}}))[2], 1.9545977, 1e-6);
}

TEST(Operators, WrongArgumentsAreExplained) {
  const Tensor x = tensor_of({1, 2});
  const Tensor on_gpu = Tensor::wrap(nullptr, {2}, {1}, kFloat32, Device::cuda(0));
  EXPECT_THAT([&] { run("add", {x}); }, is_refused("Call it as add(input, other)"));
  EXPECT_THAT([&] { run("add", {x, x, 2}); }, is_refused("(tensor, tensor, int)"));
  EXPECT_THAT([&] { run("add", List(20, x)); }, is_refused("20 arguments"));
  EXPECT_THAT([&] { run("exp", {x}, {{"input", x}}); }, is_refused("input=tensor"));
  EXPECT_THAT([&] { run("gelu", {x}, {{"approximate", "fast"}}); }, is_refused("'fast'"));
  EXPECT_THAT([&] { run("add", {x, "two"}); }, is_refused("but got str"));
  EXPECT_THAT([&] { run("add", {x, tensor_of({1, 2, 3})}); }, is_refused("[2] and [3]"));
  EXPECT_THAT([&] { run("add", {x, on_gpu}); }, is_refused("cuda:0"));
  EXPECT_THAT([&] { run("neg", {Tensor::of<int8_t>({1})}); }, is_refused("int8"));
  EXPECT_THAT([&] { run("bitwise_and", {x, x}); }, is_refused("not defined for float32"));
  EXPECT_THAT([&] { run("where", {x, x, x}); }, is_refused("bool condition"));
}

TEST(Operators, TheResultKeepsTheOrderOfDimensionsButNotTheFlavor) {
  detail::TensorImpl transposed = view_of(tensor_of({1, 2, 3, 4, 5, 6}), {3, 2}, {1, 3}).impl();
  transposed.flavor = detail::TensorFlavor::kTorch;
  const Tensor result = run("add", {1, Tensor(transposed)}).as_tensor();
  EXPECT_EQ(result.strides(), (Dims{1, 3}));
  EXPECT_EQ(result.impl().flavor, detail::TensorFlavor::kNative);
}

// A view with any strides, negative and zero too, whose sizes broadcast to `sizes`.
Tensor any_view_within(const Dims& sizes) {
  constexpr int64_t kReach = 6000;
  std::vector<double> values(2 * kReach);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 101);
  Dims own;
  Dims strides;
  for (size_t dim = *rc::gen::inRange<size_t>(0, sizes.size() + 1) / 2; dim < sizes.size(); ++dim) {
    own.push_back(*rc::gen::element(sizes[dim], sizes[dim], int64_t{1}));
    strides.push_back(*rc::gen::element(-3, -1, 0, 1, 1, 2, 3));
  }
  return view_of(tensor_of(values, *rc::gen::element(kFloat32, kFloat16, kInt32)), own, strides,
                 kReach);
}

// The elements, in row-major order, of `tensor` stretched to `sizes`.
std::vector<double> stretched(const Tensor& tensor, const Dims& sizes) {
  Dims strides = Dims::filled(sizes.size() - tensor.rank(), 0);
  for (size_t dim = 0; dim < tensor.rank(); ++dim) {
    strides.push_back(tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim]);
  }
  return elements(view_of(tensor, sizes, strides));
}

RC_GTEST_PROP(Operators, AnyStridesAndBroadcastsGiveWhatPackedCopiesWould, ()) {
  Dims sizes;
  const size_t rank = *rc::gen::element(0, 1, 2, 3, 4, 7);
  const size_t long_dim = *rc::gen::inRange<size_t>(0, 2 * rank + 1);
  for (size_t dim = 0; dim < rank; ++dim) {
    sizes.push_back(dim == long_dim && rank < 5 ? 1100 : *rc::gen::element(0, 1, 2, 2, 2, 3, 3, 3));
  }
  const Tensor a = any_view_within(sizes);
  const Tensor b = any_view_within(sizes);

  const Tensor difference = run("sub", {a, b}).as_tensor();

  std::vector<double> expected = stretched(a, difference.sizes());
  const std::vector<double> subtracted = stretched(b, difference.sizes());
  for (size_t i = 0; i < expected.size(); ++i) expected[i] -= subtracted[i];
  RC_ASSERT(difference.rank() == std::max(a.rank(), b.rank()));
  RC_ASSERT(elements(difference) == expected);
}

TEST(Halves, EveryValueSurvivesAndEveryTieGoesToTheEvenNeighbour) {
  using namespace scalar;
  struct Format {
    float (*widen)(uint32_t);
    uint32_t (*narrow)(float);
    uint16_t infinity;
  };
  for (const auto& [widen, narrow, infinity] :
       {Format{[](uint32_t h) { return from_float16(h); }, [](float f) { return to_float16(f); },
               0x7c00},
        Format{[](uint32_t h) { return from_bfloat16(h); }, [](float f) { return to_bfloat16(f); },
               0x7f80}}) {
    for (uint16_t low = 0; low + 1 < infinity; ++low) {
      const float tie = widen(low) + (widen(low + 1) - widen(low)) / 2;
      ASSERT_EQ(narrow(-widen(low)), low | 0x8000);
      ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), low);
      ASSERT_EQ(narrow(tie), low + low % 2);
      ASSERT_EQ(narrow(std::nextafter(tie, INFINITY)), low + 1);
    }
    EXPECT_EQ(widen(narrow(3.4e38F)), INFINITY);
    EXPECT_THAT(widen(narrow(NAN)), IsNan());
  }
  EXPECT_EQ(from_float16(1), 0x1p-24F);
  EXPECT_EQ(from_float16(0x7bff), 65504);
}

}  // namespace
}  // namespace farcall::test
