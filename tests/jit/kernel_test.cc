// Compiled kernels must give what the interpreter gives.

#include <rapidcheck.h>
#include <rapidcheck/detail/TestListenerAdapter.h>

#include <sstream>

#include "farcall/jit/language/interpreter.h"
#include "farcall/jit/language/lowering.h"
#include "farcall/jit/ops/operator_table.h"
#include "farcall/jit/ops/operators.h"
#include "tests/jit/helpers.h"

namespace farcall::test {
namespace {

using enum DType;

class Kernels : public testing::Test {
 protected:
  // Returns the interpreter's answer, and leaves a kernel in service.
  Value compile(ScriptFunction& f, const List& args) {
    Value interpreted = f.call(args, {}).wait();
    compiler_.take().compile();
    EXPECT_TRUE(f.wait_until_compiled(patience()));
    return interpreted;
  }

  static Value call_compiled(ScriptFunction& f, const List& args) {
    Value result = f.call(args, {}).wait();
    EXPECT_EQ(f.stats().stage, 1);
    return result;
  }

 private:
  SteeredCompiler& compiler_ = SteeredCompiler::install();
};

// Has no zero among integers, so that it can divide. `period` shifts the pattern.
Tensor awkward_tensor(const Dims& sizes, DType dtype, size_t period) {
  const std::vector<double> reals{0.3, -1.7, 0, kNan, 2, kInf, -0.0, 1e-6, -kInf, 3, 60, 0.5, -40};
  const std::vector<double> integers{1, -3, 2, 7, -1, INT32_MAX, 3, INT32_MIN, 40};
  const bool integral = dtype == kInt32 || dtype == kInt64;
  const std::vector<double>& pool = integral ? integers : reals;
  std::vector<double> values(Tensor::empty(sizes, dtype).numel());
  for (size_t i = 0; i < values.size(); ++i) values[i] = pool[(i + i / period) % pool.size()];
  return tensor_of(values, sizes, dtype);
}

// A call of that form of an operator, in a script with the parameters a, b, c and mask.
std::pair<std::string, Dict> spell_call(const Operator& form, const List& inputs) {
  std::string text = "torch." + std::string(form.name) + "(";
  Dict arguments;
  size_t next = 0;
  for (const Operator::Parameter& parameter : form.parameters) {
    if (parameter.option && parameter.option->kind() != Value::Kind::kString) continue;
    const size_t input = parameter.name == "condition" ? 3 : next++;
    const std::string value = parameter.option ? "'" + parameter.option->as_string() + "'"
                                               : std::array{"a", "b", "c", "mask"}[input];
    text += std::string(parameter.name) + "=" + value + ", ";
    arguments.emplace_back(parameter.name, parameter.option.value_or(inputs[input]));
  }
  return {text + ")", arguments};
}

TEST_F(Kernels, EveryOperatorAgreesWithTheInterpreterInEveryDtype) {
  for (const DType dtype : kOperatorDTypes) {
    const List inputs{awkward_tensor({301}, dtype, 1000), awkward_tensor({301}, dtype, 13),
                      awkward_tensor({301}, dtype, 5), awkward_tensor({301}, kBool, 3)};
    std::string calls;
    for (const std::string_view name : operator_names()) {
      for (const Operator* form = find_operator(name); form != nullptr; form = form->next_form) {
        const auto [text, arguments] = spell_call(*form, inputs);
        try {
          run(name, {}, arguments);
          calls += text + ", ";
        } catch (const Error& error) {
          EXPECT_THAT(error.what(), testing::HasSubstr("is not defined for"));
        }
      }
    }
    const auto f = fresh_script("(a, b, c, mask): return " + calls);
    const Value interpreted = compile(*f, inputs);
    const double tolerance = element_bytes(dtype) == 2 ? 1e-2 : dtype == kFloat64 ? 1e-14 : 1e-5;
    EXPECT_GT(interpreted.items().size(), 25);
    EXPECT_TRUE(same_value(interpreted, call_compiled(*f, inputs), tolerance))
        << to_string(dtype) << calls;
  }
}

Value any_argument() {
  const DType dtype = *rc::gen::elementOf(kOperatorDTypes);
  const size_t period = *rc::gen::element(2, 3, 5, 7);
  switch (*rc::gen::element(0, 1, 2, 3, 4, 5, 6)) {
    case 0:
      return *rc::gen::element<Value>(0.1, -3, true, int64_t{1} << 40);
    case 1:
      return awkward_tensor({}, dtype, period);
    case 2:
      return awkward_tensor({3, 1}, dtype, period);
    case 3:
      return awkward_tensor({530}, dtype, period);
    case 4:
      return view_of(awkward_tensor({1590}, dtype, period), {3, 530}, {1, 3});
    default:
      return awkward_tensor({3, 530}, dtype, period);
  }
}

// Only exact operators, so that any difference is a fault. Each %, in turn, is an operand.
std::string any_expression(int variables) {
  std::string text = *rc::gen::element<std::string>(
      "% + %", "% - %", "% * %", "% / %", "% // %", "-%", "abs(%)", "% < %", "% == %", "% & %",
      "~%", "torch.sqrt(%)", "F.relu(%)", "torch.maximum(%, %)", "torch.clamp(%, %, %)",
      "torch.where(% > 0, %, %)", "torch.add(%, %, alpha=%)", "torch.logical_xor(%, %)");
  for (size_t at = 0; (at = text.find('%')) != std::string::npos;) {
    const int pick = *rc::gen::resize(100, rc::gen::inRange(-1, variables));
    text.replace(at, 1,
                 pick >= 0
                     ? "v" + std::to_string(pick)
                     : *rc::gen::element<std::string>("0.1", "(-2)", "True", "math.inf", "70001"));
  }
  return text;
}

TEST_F(Kernels, RandomProgramsGiveExactlyWhatTheInterpreterGives) {
  rc::detail::TestParams few = rc::detail::configuration().testParams;
  few.maxSuccess = 20;  // Each runs the C compiler.
  few.disableShrinking = true;
  const auto property = [&] {
    const List inputs{awkward_tensor({3, 530}, *rc::gen::elementOf(kOperatorDTypes), 11),
                      any_argument(), any_argument(), any_argument()};
    std::string text = "(v0, v1, v2, v3):\n";
    std::string outputs = "v0 * 2";
    // Grown a line at a time, leaving out those whose types do not fit.
    for (int variables = 4; variables < 16;) {
      const std::string name = "v" + std::to_string(variables);
      std::string lines = "  " + name + " = " + any_expression(variables) + "\n";
      if (*rc::gen::element(true, false, false, false)) lines += "  " + name + " += v1\n";
      try {
        const ScriptSource source{
            std::string("def f").append(text).append(lines).append("  return ").append(name)};
        const Program program = lower(source);
        Interpreter(program.graph, source).run(inputs);
      } catch (const Error&) {
        continue;
      }
      text += lines;
      outputs += ", " + name;
      ++variables;
    }
    text += "  return " + outputs;
    RC_LOG() << text;
    const auto f = fresh_script(text);
    const Value interpreted = compile(*f, inputs);
    const auto same = same_value(interpreted, call_compiled(*f, inputs));
    RC_LOG() << same.message();
    RC_ASSERT(static_cast<bool>(same));
  };
  rc::detail::TestListenerAdapter quiet;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata(), few, quiet);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

TEST_F(Kernels, OneKernelServesAllSizesStridesAndNumbers) {
  const auto f = fresh_script("(x, y, k): return x * (1 - k) + y, -y, x");
  compile(*f, {tensor_of({1}), tensor_of({1}), 0.5});

  const Tensor columns = view_of(tensor_of({1, 2, 3, 4}), {2, 2}, {1, 2});
  const Value result = call_compiled(*f, {columns, tensor_of({10, 20}), -1.0});
  EXPECT_TRUE(same_value(
      Tuple{{tensor_of({12, 26, 14, 28}, {2, 2}), tensor_of({-10, -20}), columns}}, result));
  EXPECT_EQ(result.items()[0].as_tensor().strides(), columns.strides());
  EXPECT_EQ(&result.items()[2].as_tensor().impl(), &columns.impl());
  EXPECT_EQ(call_compiled(*f, {tensor_of({}, {0, 1}), tensor_of({1, 2}), 0.0})
                .items()[0]
                .as_tensor()
                .sizes(),
            (Dims{0, 2}));
  EXPECT_EQ(f->stats().variants, 1);
}

TEST_F(Kernels, ErrorsStillShowTheirLine) {
  const auto f = fresh_script("(x, y):\n  z = -x\n  z //= y\n  return z");
  const auto ints = [](const std::vector<double>& values) { return tensor_of(values, kInt64); };
  compile(*f, {ints({4}), ints({2})});

  for (const List& args : {List{ints({1, 2}), ints({1, 2, 3})}, List{ints({1}), ints({1, 2})},
                           List{ints({1}), ints({0})}}) {
    EXPECT_THAT(f->call(args, {}).error(),
                testing::Optional(is_error(ErrorKind::kScript, "z //= y")));
  }
  EXPECT_TRUE(same_value(ints({-2}), call_compiled(*f, {ints({3}), ints({2})})));
}

TEST_F(Kernels, ANumberThatChangesItsTypeIsInterpreted) {
  const auto f = fresh_script("(x, n): return x * 2 ** n");
  compile(*f, {tensor_of({3}, kInt64), 1});
  EXPECT_TRUE(same_value(tensor_of({1.5}), f->call({tensor_of({3}, kInt64), -1}, {}).wait()));
}

TEST_F(Kernels, SubnormalNumbersSurviveLoadingAndRunningOne) {
  const auto f = fresh_script("(x): return x / 2");
  compile(*f, {tensor_of({1})});
  EXPECT_EQ(elements(call_compiled(*f, {tensor_of({0x1p-140})}))[0], 0x1p-141);
}

}  // namespace
}  // namespace farcall::test
