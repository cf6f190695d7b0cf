#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "tests/jit/helpers.h"

namespace farcall::test {
namespace {

auto is_script_error(const std::string& text) { return throws_error(ErrorKind::kScript, text); }

std::string repeated(const std::string& text, int count) {
  std::string all;
  while (count-- > 0) all += text;
  return all;
}

TEST(ScriptErrors, ShowTheFileTheLineAndACaret) {
  EXPECT_THAT(
      [] { fresh_script("(x):\r\n\té = x\r\n\treturn é @ x\r\n"); },
      is_script_error("model.py:12: scripts do not support '@'. Multiply the matrices in the "
                      "caller, and pass the product.\n"
                      "  \treturn é @ x\n"
                      "  \t         ^"));
}

TEST(ScriptErrors, InputsThatDoNotFitShowTheOperator) {
  const auto f = fresh_script("(x, y):\n  z = x * 2\n  z += y\n  return z");
  const auto fails = [&](const List& args, const std::string& text) {
    EXPECT_THAT([&] { f->call(args, {}).wait(); },
                testing::AllOf(is_script_error(text), is_script_error("  z += y\n      ^")));
  };
  fails({tensor_of({1, 2}), tensor_of({1, 2, 3})}, "model.py:12: add cannot broadcast");
  fails({tensor_of({1}), tensor_of({1, 2, 3})}, "cannot be stored in place in [1]");
  fails({tensor_of({1}, DType::kInt64), 0.5}, "cannot be stored in place in int64");
  fails({1, "text"}, "but got str");
  fails({1, Tensor::wrap(nullptr, {2}, {1}, DType::kFloat32, Device::cuda(1))}, "cuda:1");
  EXPECT_EQ(f->stats().variants, 0);
}

TEST(ScriptErrors, EachUnsupportedConstructSaysTheWayOut) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"if x > 0: return x", "torch.where"},
      {"return x if x else 0", "torch.where"},
      {"for i in range(3): pass", "loop in the caller"},
      {"return not x", "&, | and ~"},
      {"return 0 < x < 1", "(a < b) & (b < c)"},
      {"return x[0]", "slice in the caller"},
      {"return lambda: x", "plain Python"},
      {"return x.shape", "attribute 'shape'"},
      {"return x.sum()", "'sum' is not an operator"},
      {"return numpy.exp(x)", "'numpy.exp' is not an operator"},
      {"return x(1)", "only operators can be called"},
      {"return x * WEIGHTS", "'WEIGHTS' is neither"},
      {"return torch.exp(x, x)", "Call it as exp(input)"},
      {"return F.relu(x, True)", "relu(input, inplace=False)"},
      {"return torch.add(*x)", "Write each one out"},
      {"return torch.add(input=x, x)", "must come before"},
      {"return (x, x) + 1", "not tuples"},
      {"return float(x)", "multiply by 1.0"},
      {"return 1 // 0", "by zero"},
      {"return 9223372036854775808", "not a valid"},
      {"return 1j", "not a valid"},
      {"x += 1", "x = x + y"},
      {"y = z = -x; y += 1", "another name"},
      {"y = -x; both = y, x; y += 1", "another name"},
      {"total += x", "has assigned"},
      {"x.data = 1", "only to names"},
      {"a, b = x", "one by one"},
      {"a, b = x, x, x", "3 values into 2 names"},
      {"return (x", "never closed"},
      {"return x)", "never opened"},
      {"'''open", "never closed"},
      {"return x $ 1", "no meaning"},
      {"y = x\n      return y", "indented"},
      {"y = x\n  return y", "not aligned"},
      {"return x\nprint(1)", "one function"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { fresh_script("(x):\n    " + each.first); }, is_script_error(each.second))
        << each.first;
  }
  EXPECT_THAT([] { fresh_script("(*args): pass"); }, is_script_error("Name each parameter"));
  EXPECT_THAT([] { fresh_script("(x, x): pass"); }, is_script_error("two parameters"));
  EXPECT_THAT([] { fresh_script("(x, y=x): pass"); }, is_script_error("'x' is neither"));
  EXPECT_THAT([] { ScriptFunction::define({""}); }, is_script_error("expected 'def'"));
}

TEST(ScriptErrors, HugeScriptsAreRefusedBeforeTheyExhaustTheStack) {
  const auto refused = [](const std::string& body, const std::string& text) {
    EXPECT_THAT([&] { fresh_script("(x): " + body); }, is_script_error(text));
  };
  refused(repeated("(", 50000) + "x" + repeated(")", 50000), "too deep");
  refused(repeated("-", 50000) + "x", "too deep");
  refused("x" + repeated("+x", 50000), "too deep");
  refused("x" + repeated(".abs()", 50000), "too deep");
  refused(repeated("x = x, x; ", 100), "over 1000 items");
  refused(repeated("x = -x; ", 20000), "too long");
  refused(repeated(" ", 2 << 20), "1 MiB");
}

RC_GTEST_PROP(ScriptErrors, DamagedTextGivesAFunctionOrAScriptError, ()) {
  const std::string intact =
      "@rpc.script\ndef f(x: Tensor, /, k=2.5e0, *, n=0x1) -> 'T':\n  '''doc'''\n"
      "  a, b = x * k, F.gelu(x, approximate='tanh')  # c\n  a **= n\n"
      "  return (a // b).clamp(min=-1) \\\n    + ~n, torch.where(x >= 0, b, math.pi)\n";
  const std::string alphabet = intact + std::string("\0\r\t\xff[]{};\"", 10);
  const auto below = [](size_t limit) {
    return *rc::gen::resize(100, rc::gen::inRange<size_t>(0, limit));
  };
  for (int attempt = 0; attempt < 20; ++attempt) {
    std::string text = intact;
    for (size_t edits = 1 + below(3); edits > 0; --edits) {
      text.replace(below(text.size()), below(4), alphabet.substr(below(alphabet.size()), below(4)));
    }
    if (below(8) == 0) text.resize(below(text.size()));
    try {
      RC_ASSERT(ScriptFunction::define({text})->hash().size() == 32U);
    } catch (const Error& error) {
      RC_ASSERT(error.kind() == ErrorKind::kScript);
      RC_ASSERT(std::string_view(error.what()).ends_with('^'));
    }
  }
}

}  // namespace
}  // namespace farcall::test
