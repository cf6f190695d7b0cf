#include "farcall/jit/stages/stage_check.h"

#include <fmt/core.h>

#include <cmath>
#include <random>

#include "farcall/jit/ops/convert.h"

namespace farcall::detail::jit {
namespace {

// Long enough for the widest vector loop, and odd, so that the code for the remainder runs too. The
// short ones are for functions that would divide an integer by zero somewhere in a long one.
constexpr std::array<int64_t, 8> kSampleLengths{203, 77, 13, 5, 1, 1, 1, 1};

// Vector and scalar forms of these differ in their last bits. All else must match exactly.
constexpr std::array<std::string_view, 8> kApproximated{"cos(",   "erf(", "exp(", "log(",
                                                        "log1p(", "pow(", "sin(", "tanh("};

// Cancellation or a comparison can make any difference of those last bits, in a few elements.
constexpr int64_t kElementsPerOutlier = 16;

bool is_approximate(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (node.op == nullptr) continue;
    for (const std::string_view call : kApproximated) {
      if (node.op->formulas[0].expression.find(call) != std::string_view::npos) return true;
    }
  }
  return false;
}

// A float64 result may have come through float32 on its way.
double tolerance(DType dtype) { return is_half(dtype) ? 2e-2 : is_real(dtype) ? 1e-4 : 0; }

Tensor random_tensor(const Dims& sizes, DType dtype, std::minstd_rand& random) {
  Tensor tensor = Tensor::empty(sizes, dtype);
  std::vector<double> values(tensor.numel());
  for (double& value : values) {
    value = dtype == DType::kBool ? static_cast<double>(random() % 2)
            : is_integer(dtype)   ? static_cast<double>(1 + random() % 20)
                                  : static_cast<double>(1 + random() % 3000) / 1001;
    if (random() % 4 == 0) value = -value;  // Mostly positive, for the sake of log and sqrt.
  }
  convert(tensor.data(), dtype, values.data(), DType::kFloat64, sizeof(double), tensor.numel());
  return tensor;
}

std::vector<double> as_doubles(const Tensor& tensor) {
  std::vector<double> values(tensor.numel());
  convert(values.data(), DType::kFloat64, tensor.data(), tensor.dtype(),
          element_bytes(tensor.dtype()), tensor.numel());
  return values;
}

struct Comparison {
  bool approximate = false;
  int64_t elements = 0;
  int64_t outliers = 0;

  // Only tensors are compared, since a stage leaves numbers to the interpreter.
  void add(const Value& expected, const Value& actual) {
    if (expected.kind() == Value::Kind::kTuple) {
      for (size_t i = 0; i < expected.items().size(); ++i)
        add(expected.items()[i], actual.items().at(i));
    }
    if (expected.kind() != Value::Kind::kTensor) return;
    const double allowed = approximate ? tolerance(expected.as_tensor().dtype()) : 0;
    const std::vector<double> wanted = as_doubles(expected.as_tensor());
    const std::vector<double> got = as_doubles(actual.as_tensor());
    for (size_t i = 0; i < wanted.size(); ++i, ++elements) {
      const bool same = wanted[i] == got.at(i) || (std::isnan(wanted[i]) && std::isnan(got[i]));
      const bool close = std::abs(wanted[i] - got[i]) / (1 + std::abs(wanted[i])) < allowed;
      if (!same && !close) ++outliers;
    }
  }
};

}  // namespace

StageCheck::StageCheck(const Interpreter& reference, const List& inputs) : reference_(reference) {
  for (const Value& input : inputs) {
    types_.push_back(type_of(input));
    numbers_.push_back(types_.back().kind == Type::Kind::kNumber ? input : Value());
  }
}

List StageCheck::sample(int64_t length, uint32_t seed) const {
  std::minstd_rand random(seed);
  List inputs = numbers_;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!types_[i].is_tensor()) continue;
    const Dims sizes = types_[i].kind == Type::Kind::kTensor ? Dims{length} : Dims{};
    inputs[i] = random_tensor(sizes, types_[i].dtype, random);
  }
  return inputs;
}

void StageCheck::verify(const Executable& candidate) const {
  Comparison comparison{is_approximate(reference_.graph())};
  uint32_t seed = 0;
  for (const int64_t length : kSampleLengths) {
    const List inputs = sample(length, ++seed);
    Value expected;
    try {
      expected = reference_.run(inputs);
    } catch (const Error&) {
      continue;
    }
    const std::optional<Value> actual = candidate.run(inputs);
    if (!actual)
      throw Error(ErrorKind::kFailed, "the kernel refuses inputs that the interpreter takes");
    comparison.add(expected, *actual);
  }
  if (comparison.elements == 0) {
    throw Error(ErrorKind::kFailed,
                "the kernel cannot be checked, as the function fails on every sample");
  }
  if (comparison.outliers >
      (comparison.approximate ? comparison.elements / kElementsPerOutlier : 0)) {
    throw Error(ErrorKind::kFailed,
                fmt::format("the kernel disagrees with the interpreter in {} of {} elements",
                            comparison.outliers, comparison.elements));
  }
}

}  // namespace farcall::detail::jit
