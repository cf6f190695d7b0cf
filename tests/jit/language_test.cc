#include <set>

#include "tests/jit/helpers.h"

namespace farcall::test {
namespace {

using testing::ElementsAre;

Value call(const std::string& rest, const List& args = {}, const Dict& kwargs = {}) {
  return fresh_script(rest)->call(args, kwargs).wait();
}

std::string hash_of(const std::string& text, const Dict& globals = {}) {
  return ScriptFunction::define({.text = text, .globals = globals})->hash();
}

TEST(Language, NumbersBehaveAsInPython) {
  const std::vector<std::pair<std::string, Value>> cases{{"1 + 2 * 3", 7},
                                                         {"-2 ** 2", -4},
                                                         {"2 ** 3 ** 2", 512},
                                                         {"2 ** -1", 0.5},
                                                         {"10 - 3 - 2", 5},
                                                         {"7 / 2", 3.5},
                                                         {"-7 // 2", -4},
                                                         {"-7 % 3", 2},
                                                         {"7.5 // 2", 3.0},
                                                         {"-7.5 % 2", 0.5},
                                                         {"True + True", 2},
                                                         {"True & False", false},
                                                         {"~True", -2},
                                                         {"1 | 6 & 3 ^ 8", 11},
                                                         {"1 + 1 == 2", true},
                                                         {"(1 < 2) == True", true},
                                                         {"+-+1", -1},
                                                         {"abs(-3)", 3},
                                                         {"1_000 + 0x1E + 0b11 + 0o7", 1040},
                                                         {".5 + 1. + 25E-2", 1.75},
                                                         {"math.sqrt(16)", 4.0},
                                                         {"math.cos(math.pi)", -1.0},
                                                         {"float('-inf')", -kInf},
                                                         {"None", {}}};
  for (const auto& [text, expected] : cases) {
    EXPECT_TRUE(same_value(expected, call("(): return " + text))) << text;
  }
  EXPECT_TRUE(same_value(0.25, call("(a, b): return (1 - a) ** b", {-1, -2})));
}

TEST(Language, EverySpellingOfAnOperatorGivesTheSameResult) {
  const Dict globals{{"th", "torch"}, {"times", "torch.mul"}, {"nn", "torch.nn"}};
  for (const std::string text :
       {"x * 2", "torch.mul(x, 2)", "x.mul(2)", "x.mul(other=2)", "rpc.ops.mul(2, x)",
        "th.mul(other=2, input=x,)", "times(x, 2)", "F.relu(x + x)",
        "nn.functional.relu(x, inplace=False) * 2", "(x * 2).where(x > 0, 0)",
        "(x * 2).where(condition=x > 0, other=0)", "(x * 2).clamp(None, 9)"}) {
    EXPECT_TRUE(same_value(
        tensor_of({2, 4}),
        fresh_script("(x): return " + text, globals)->call({tensor_of({1, 2})}, {}).wait()))
        << text;
  }
}

TEST(Language, TuplesAreMadeUnpackedAndReturned) {
  const Value result = call(R"((a, b):
    a, b = b, a
    pair = same = (a + 1, (b,))
    c, (d,) = pair
    return c, d, same, ()
  )",
                            {1, 2});
  EXPECT_TRUE(same_value(Tuple{{3, 1, Tuple{{3, Tuple{{1}}}}, Tuple{}}}, result));
  EXPECT_TRUE(call("(x): pass", {1}).is_none());
}

TEST(Language, AnUpdateKeepsTheDtypeAndLeavesArgumentsAlone) {
  const Tensor x = tensor_of({1, 2}, DType::kFloat16);
  const Value result = call("(x, y):\n  total = 0\n  total += x\n  total *= y\n  return total",
                            {x, tensor_of({3, 4})});
  EXPECT_TRUE(same_value(tensor_of({3, 8}, DType::kFloat16), result));
  EXPECT_THAT(elements(x), ElementsAre(1, 2));
}

TEST(Language, ArgumentsAreBoundAsInPython) {
  const auto f = fresh_script("(a, /, b=-SCALE, *, c=3): return a, b, c", {{"SCALE", 2}});
  EXPECT_TRUE(same_value(Tuple{{1, -2, 3}}, f->call({1}, {}).wait()));
  EXPECT_TRUE(same_value(Tuple{{1, 5, 6}}, f->call({1}, {{"c", 6}, {"b", 5}}).wait()));

  const auto refuses = [](const std::string& text) {
    return testing::Optional(is_error(ErrorKind::kInvalidArgument, text));
  };
  EXPECT_THAT(f->call({}, {}).error(), refuses("missing the argument 'a'"));
  EXPECT_THAT(f->call({1, 2, 3}, {}).error(), refuses("at most 2"));
  EXPECT_THAT(f->call({}, {{"a", 1}}).error(), refuses("no keyword argument 'a'"));
  EXPECT_THAT(f->call({1, 2}, {{"b", 1}}).error(), refuses("two values for 'b'"));
}

TEST(Language, HowAFunctionIsWrittenDoesNotChangeItsHash) {
  const std::string plain = hash_of("def scale(x, k=2):\n    y = x * k\n    return y + 1\n");
  for (const std::string text :
       {"def scale(x,k=2):return x*k+1",
        "\xef\xbb\xbf"
        "def scale(x, k=2):\r\n\ty = x * k\r\n\r\n\treturn y + \\\r\n 1\r\n",
        "def scale(x, k=2):\n  数 = x * k; unused = x - k;  # 掛ける 'é\n# left\n  return (数\n+ "
        "1)",
        R"(
        @rpc.script(
            dynamic=None)
        @other
        def scale(
            x: "Tensor",  # (
            k: dict[str, tuple[int, ...]] | None = 2,
        ) -> torch.Tensor:
            r"""It says "\""" and 'def'.

Even this far left.
            """
            y: Tensor
            y: Tensor = x * k
            return y + (3 - 2))"}) {
    EXPECT_EQ(hash_of(text), plain) << text;
  }
}

TEST(Language, WhatAFunctionComputesChangesItsHash) {
  const std::string text = "def shift(x): return x + cfg.eps";
  const std::set<std::string> hashes{
      hash_of(text, {{"cfg.eps", 1}}),       hash_of(text, {{"cfg.eps", 1.0}}),
      hash_of(text, {{"cfg.eps", 2}}),       hash_of("def shift(x): return x - 1"),
      hash_of("def shift(y): return y + 1"), hash_of("def shift(x=0): return x + 1"),
      hash_of("def moved(x): return x + 1")};
  EXPECT_EQ(hashes.size(), 7);
  EXPECT_EQ(hash_of(text, {{"cfg.eps", 1}, {"UNUSED", 5}}), hash_of("def shift(x): return x + 1"));
}

TEST(Language, EqualFunctionsAreOneObjectFoundByItsHash) {
  const auto first = ScriptFunction::define({"def twin(x): return -x", "first.py"});
  EXPECT_EQ(ScriptFunction::define({"def twin(x):\n  return -x", "second.py"}), first);
  EXPECT_EQ(ScriptFunction::find(first->hash()), first);
  EXPECT_EQ(ScriptFunction::find("0"), nullptr);
  EXPECT_EQ(first->name(), "twin");
  EXPECT_EQ(first->source().file, "first.py");
}

}  // namespace
}  // namespace farcall::test
