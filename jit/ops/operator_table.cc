#include "farcall/jit/ops/operator_table.h"

#include "farcall/jit/ops/scalar_math.h"

namespace farcall::detail::jit {
namespace {

using namespace scalar;

constexpr bool mentions(std::string_view expression, char operand) {
  const auto is_letter = [&](size_t i) {
    return i < expression.size() &&
           (expression[i] == '_' || (expression[i] >= 'a' && expression[i] <= 'z'));
  };
  for (size_t i = 0; i < expression.size(); ++i) {
    if (expression[i] == operand && !is_letter(i - 1) && !is_letter(i + 1)) return true;
  }
  return false;
}

constexpr size_t operands_in(std::string_view expression) {
  return mentions(expression, 'c') ? 3 : mentions(expression, 'b') ? 2 : 1;
}

// Booleans are bytes, which other libraries may have set to anything nonzero.
template <class T>
T normalised(T value) {
  return std::is_same_v<T, uint8_t> ? value != 0 : value;
}

template <class T, size_t kOperands, class Element>
int run_block(int64_t count, void* const* data) {
  int fault = 0;
  using Result = decltype(Element()(T(), T(), T(), fault));
  using Stored = std::conditional_t<std::is_same_v<Result, bool>, uint8_t, T>;
  const T* a = static_cast<const T*>(data[0]);
  const T* b = static_cast<const T*>(data[kOperands > 1 ? 1 : 0]);
  const T* c = static_cast<const T*>(data[kOperands - 1]);
  auto* result = static_cast<Stored*>(data[kOperands]);
#pragma omp simd reduction(| : fault)
  for (int64_t i = 0; i < count; ++i) {
    result[i] =
        normalised<Stored>(Element()(normalised(a[i]), normalised(b[i]), normalised(c[i]), fault));
  }
  return fault;
}

// Each expression is used twice: as text for generated kernels, and as code for the interpreter.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FORMULA(Working, dtype, expression)                                      \
  Formula {                                                                      \
    dtype, #expression,                                                          \
        run_block<Working, operands_in(#expression),                             \
                  decltype([](Working a, Working b, Working c, int& fault) {     \
                    using T [[maybe_unused]] = Working;                          \
                    return (void)a, (void)b, (void)c, (void)fault, (expression); \
                  })>                                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)
#define REAL(e) FORMULA(float, DType::kFloat32, e), FORMULA(double, DType::kFloat64, e)
#define INTEGER(e) FORMULA(int64_t, DType::kInt64, e)
#define BOOLEAN(e) FORMULA(uint8_t, DType::kBool, e)
#define NUMERIC(e) REAL(e), INTEGER(e)
#define BITWISE(e) INTEGER(e), BOOLEAN(e)
#define ANY(e) NUMERIC(e), BOOLEAN(e)

}  // namespace

// `a`, `b` and `c` are the operands in the schema's order; `x != x` is the test for NaN.
// NOLINTBEGIN(misc-redundant-expression)
// clang-format off
std::vector<Operator> operator_entries() {
  using enum TypeRule;
  return {
    {"add(input, other)", kPromoted, {ANY(a + b)}},
    {"add(input, other, *, alpha)", kPromoted, {NUMERIC(a + c * b)}},
    {"sub(input, other)", kPromoted, {NUMERIC(a - b)}},
    {"sub(input, other, *, alpha)", kPromoted, {NUMERIC(a - c * b)}},
    {"mul(input, other)", kPromoted, {NUMERIC(a * b), BOOLEAN(a & b)}},
    {"div(input, other, *, rounding_mode=None)", kReal, {REAL(a / b)}},
    {"floor_divide(input, other)", kPromoted,
     {REAL(real_quotient(a, b)), INTEGER(integer_quotient(a, b, &fault))}},
    {"remainder(input, other)", kPromoted,
     {REAL(real_remainder(a, b)), INTEGER(integer_remainder(a, b, &fault))}},
    {"pow(input, exponent)", kPromoted,
     {REAL(b == 2 ? a * a : b == 3 ? a * a * a : pow(a, b)), INTEGER(integer_power(a, b))}},
    {"neg(input)", kPromoted, {NUMERIC(-a)}},
    {"abs(input)", kPromoted, {REAL(fabs(a)), INTEGER(a < 0 ? -a : a)}},
    {"square(input)", kPromoted, {NUMERIC(a * a)}},
    {"reciprocal(input)", kReal, {REAL(1 / a)}},

    {"eq(input, other)", kPredicate, {ANY(a == b)}},
    {"ne(input, other)", kPredicate, {ANY(a != b)}},
    {"lt(input, other)", kPredicate, {ANY(a < b)}},
    {"le(input, other)", kPredicate, {ANY(a <= b)}},
    {"gt(input, other)", kPredicate, {ANY(a > b)}},
    {"ge(input, other)", kPredicate, {ANY(a >= b)}},

    {"logical_and(input, other)", kPredicate, {ANY((a != 0) && (b != 0))}},
    {"logical_or(input, other)", kPredicate, {ANY((a != 0) || (b != 0))}},
    {"logical_xor(input, other)", kPredicate, {ANY((a != 0) != (b != 0))}},
    {"logical_not(input)", kPredicate, {ANY(a == 0)}},
    {"bitwise_and(input, other)", kPromoted, {BITWISE(a & b)}},
    {"bitwise_or(input, other)", kPromoted, {BITWISE(a | b)}},
    {"bitwise_xor(input, other)", kPromoted, {BITWISE(a ^ b)}},
    {"bitwise_not(input)", kPromoted, {INTEGER(~a), BOOLEAN(a ^ 1)}},

    {"exp(input)", kReal, {REAL(exp(a))}},
    {"log(input)", kReal, {REAL(log(a))}},
    {"log1p(input)", kReal, {REAL(log1p(a))}},
    {"sqrt(input)", kReal, {REAL(sqrt(a))}},
    {"rsqrt(input)", kReal, {REAL(1 / sqrt(a))}},
    {"sin(input)", kReal, {REAL(sin(a))}},
    {"cos(input)", kReal, {REAL(cos(a))}},
    {"tanh(input)", kReal, {REAL(tanh(a))}},
    {"erf(input)", kReal, {REAL(erf(a))}},
    {"sigmoid(input)", kReal, {REAL(1 / (1 + exp(-a)))}},

    {"relu(input, inplace=False)", kPromoted, {NUMERIC(a < 0 ? 0 : a)}},
    {"silu(input, inplace=False)", kPromoted, {REAL(a / (1 + exp(-a)))}},
    {"gelu(input, *, approximate='none')", kPromoted,
     {REAL(a / 2 * (1 + erf(a * (T)0.70710678118654752440)))}},
    {"gelu(input, *, approximate='tanh')", kPromoted,
     {REAL(a / 2 * (1 + tanh((T)0.79788456080286535588 * (a + (T)0.044715 * a * a * a))))}},

    {"minimum(input, other)", kPromoted, {ANY(((a < b) | (a != a)) ? a : b)}},
    {"maximum(input, other)", kPromoted, {ANY(((a > b) | (a != a)) ? a : b)}},
    {"clamp(input, min, max)", kPromoted,
     {NUMERIC(b != b ? b : ((c != c) | ((a < b ? b : a) > c)) ? c : a < b ? b : a)}},
    {"clamp(input, min, max=None)", kPromoted, {ANY(((a < b) | (b != b)) ? b : a)}},
    {"clamp(input, min=None, max)", kPromoted, {ANY(((a > b) | (b != b)) ? b : a)}},
    {"where(condition, input, other)", kSelect, {ANY(a != 0 ? b : c)}},
  };
}
// clang-format on
// NOLINTEND(misc-redundant-expression)

}  // namespace farcall::detail::jit
