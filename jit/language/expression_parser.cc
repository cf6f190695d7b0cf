#include "farcall/jit/language/expression_parser.h"

#include <array>
#include <charconv>

namespace farcall::detail::jit {
namespace {

using Kind = Expression::Kind;

constexpr int kMaxNesting = 200;
constexpr int kMaxHeight = 500;
constexpr std::string_view kTooDeep = "this expression is too deep. Assign parts of it to names.";

enum Precedence { kComparison, kOr, kXor, kAnd, kSum, kProduct, kPrefix, kPower };

struct Infix {
  std::string_view symbol;
  std::string_view name;
  Precedence precedence;
};

constexpr std::array<Infix, 16> kInfixes{{
    {"==", "eq", kComparison},
    {"!=", "ne", kComparison},
    {"<", "lt", kComparison},
    {"<=", "le", kComparison},
    {">", "gt", kComparison},
    {">=", "ge", kComparison},
    {"|", "bitwise_or", kOr},
    {"^", "bitwise_xor", kXor},
    {"&", "bitwise_and", kAnd},
    {"+", "add", kSum},
    {"-", "sub", kSum},
    {"*", "mul", kProduct},
    {"/", "div", kProduct},
    {"//", "floor_divide", kProduct},
    {"%", "remainder", kProduct},
    {"**", "pow", kPower},
}};

const Infix* find_infix(std::string_view symbol) {
  for (const Infix& infix : kInfixes) {
    if (infix.symbol == symbol) return &infix;
  }
  return nullptr;
}

template <class T, class... Base>
std::optional<Value> read_whole(std::string_view digits, Base... base) {
  T number{};
  const char* end = digits.data() + digits.size();
  const std::from_chars_result result = std::from_chars(digits.data(), end, number, base...);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return number;
}

std::optional<Value> number_value(std::string_view text) {
  std::string digits(text);
  std::erase(digits, '_');
  if (digits.size() > 2 && digits[0] == '0') {
    for (const auto& [letter, base] : {std::pair{'x', 16}, {'o', 8}, {'b', 2}}) {
      if ((digits[1] | ' ') == letter) return read_whole<int64_t>(digits.substr(2), base);
    }
  }
  if (digits.find_first_of(".eE") != std::string::npos) return read_whole<double>(digits);
  return read_whole<int64_t>(digits);
}

// Escapes are left as written: a string only ever selects an operator's option.
std::string_view string_contents(std::string_view text) {
  text.remove_prefix(text.find_first_of("'\""));
  const size_t quotes = text.size() >= 6 && text[1] == text[0] ? 3 : 1;
  return text.substr(quotes, text.size() - 2 * quotes);
}

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenReader& tokens) : tokens_(tokens) {}

  Expression list() {
    Expression first = binary(kComparison);
    if (!tokens_.at(",")) return first;
    Expression tuple{Kind::kTuple, first.offset};
    attach(tuple, std::move(first));
    while (tokens_.accept(",") && !at_end_of_list()) attach(tuple, binary(kComparison));
    return tuple;
  }

  // Takes operators that bind at least as tightly as `lowest`.
  Expression binary(int lowest) {
    if (++nesting_ > kMaxNesting) tokens_.fail(tokens_.peek().offset, kTooDeep);
    Expression left = prefixed();
    bool compared = false;
    while (const Infix* infix = find_infix(tokens_.peek().text)) {
      if (infix->precedence < lowest) break;
      Expression both{Kind::kOperator, tokens_.take().offset, infix->name};
      if (infix->precedence == kComparison && std::exchange(compared, true)) {
        tokens_.fail(both.offset, "comparisons cannot be chained. Write (a < b) & (b < c).");
      }
      attach(both, std::move(left));
      attach(both, binary(infix->precedence == kPower ? kPrefix : infix->precedence + 1));
      left = std::move(both);
    }
    --nesting_;
    return left;
  }

 private:
  bool at_end_of_list() const {
    return tokens_.at(Token::Kind::kNewline) || tokens_.at(")") || tokens_.at("=") ||
           tokens_.at(";");
  }

  void attach(Expression& whole, Expression part) const {
    whole.height = std::max(whole.height, part.height + 1);
    if (whole.height > kMaxHeight) tokens_.fail(whole.offset, kTooDeep);
    whole.parts.push_back(std::move(part));
  }

  Expression prefixed() {
    if (tokens_.accept("+")) return binary(kPrefix);
    if (!tokens_.at("-") && !tokens_.at("~")) return suffixed();
    const Token& symbol = tokens_.take();
    Expression whole{Kind::kOperator, symbol.offset, symbol.text == "-" ? "neg" : "bitwise_not"};
    attach(whole, binary(kPrefix));
    return whole;
  }

  Expression suffixed() {
    Expression inner = atom();
    while (tokens_.at(".") || tokens_.at("(")) {
      const bool is_call = tokens_.take().text == "(";
      Expression outer =
          is_call ? Expression{Kind::kCall, inner.offset}
                  : Expression{Kind::kAttribute, tokens_.peek().offset, tokens_.expect_name()};
      attach(outer, std::move(inner));
      if (is_call) read_arguments(outer);
      inner = std::move(outer);
    }
    return inner;
  }

  void read_arguments(Expression& call) {
    while (!tokens_.accept(")")) {
      const Offset offset = tokens_.peek().offset;
      if (tokens_.at("*") || tokens_.at("**")) {
        tokens_.fail(offset, "scripts cannot unpack arguments. Write each one out.");
      }
      std::string_view keyword;
      if (tokens_.peek(1).text == "=") {
        keyword = tokens_.expect_name();
        tokens_.take();
      } else if (!call.parts.back().keyword.empty()) {
        tokens_.fail(offset, "positional arguments must come before keyword arguments");
      }
      attach(call, binary(kComparison));
      call.parts.back().keyword = keyword;
      if (!tokens_.at(")") && !tokens_.accept(",")) tokens_.fail_expecting("',' or ')'");
    }
  }

  Expression atom() {
    const Token& token = tokens_.peek();
    const auto literal = [&](Value value) {
      return Expression{.kind = Kind::kLiteral, .offset = token.offset, .value = std::move(value)};
    };
    if (tokens_.accept("None")) return literal({});
    if (tokens_.accept("True")) return literal(true);
    if (tokens_.accept("False")) return literal(false);
    if (tokens_.accept(Token::Kind::kNumber)) {
      if (auto number = number_value(token.text)) return literal(std::move(*number));
      tokens_.fail(token.offset, "this number is not a valid int64 or float64");
    }
    if (tokens_.at(Token::Kind::kString)) {
      std::string text;
      while (tokens_.at(Token::Kind::kString)) text += string_contents(tokens_.take().text);
      return literal(std::move(text));
    }
    if (tokens_.accept("(")) {
      Expression inner = tokens_.at(")") ? Expression{Kind::kTuple, token.offset} : list();
      tokens_.expect(")");
      return inner;
    }
    if (!tokens_.at(Token::Kind::kName)) tokens_.fail_expecting("a value");
    return {Kind::kName, token.offset, tokens_.expect_name()};
  }

  TokenReader& tokens_;
  int nesting_ = 0;
};

}  // namespace

Expression parse_expression(TokenReader& tokens) {
  return ExpressionParser(tokens).binary(kComparison);
}

Expression parse_expression_list(TokenReader& tokens) { return ExpressionParser(tokens).list(); }

std::string_view infix_operator(std::string_view symbol) {
  const Infix* infix = find_infix(symbol);
  return infix != nullptr ? infix->name : std::string_view();
}

}  // namespace farcall::detail::jit
