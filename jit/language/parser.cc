// Reads a function's header and statements.

#include "farcall/jit/language/expression_parser.h"
#include "farcall/jit/language/syntax.h"

namespace farcall::detail::jit {
namespace {

class Parser {
 public:
  explicit Parser(const ScriptSource& source) : tokens_(source) {}

  FunctionSyntax function() {
    while (tokens_.accept("@")) {
      while (!tokens_.accept(Token::Kind::kNewline)) tokens_.take();
    }
    tokens_.expect("def");
    FunctionSyntax syntax{tokens_.expect_name()};
    syntax.parameters = parameters();
    if (tokens_.accept("->")) skip_annotation();
    syntax.body = block();
    if (!tokens_.at(Token::Kind::kEnd)) {
      tokens_.fail(tokens_.peek().offset, "a script is one function. Remove what follows it.");
    }
    return syntax;
  }

 private:
  // Annotations mean nothing here, so they may be any Python at all.
  void skip_annotation() {
    for (int depth = 0; !tokens_.at(Token::Kind::kNewline); tokens_.take()) {
      const bool closes = tokens_.at(")") || tokens_.at("]") || tokens_.at("}");
      const bool separates =
          tokens_.at(",") || tokens_.at("=") || tokens_.at(":") || tokens_.at(";");
      if (depth == 0 && (closes || separates)) return;
      if (tokens_.at("(") || tokens_.at("[") || tokens_.at("{")) ++depth;
      if (closes) --depth;
    }
  }

  std::vector<FunctionSyntax::Parameter> parameters() {
    std::vector<FunctionSyntax::Parameter> all;
    Passing passing = Passing::kEitherWay;
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      const Offset offset = tokens_.peek().offset;
      if (tokens_.at("**") || (tokens_.at("*") && tokens_.peek(1).text != ",")) {
        tokens_.fail(offset, "scripts do not support *args and **kwargs. Name each parameter.");
      }
      if (tokens_.accept("*")) {
        passing = Passing::kByKeyword;
      } else if (passing == Passing::kEitherWay && tokens_.accept("/")) {
        for (auto& parameter : all) parameter.passing = Passing::kByPosition;
      } else {
        all.push_back({tokens_.expect_name(), offset, passing});
        if (tokens_.accept(":")) skip_annotation();
        if (tokens_.accept("=")) all.back().fallback = parse_expression(tokens_);
      }
      if (!tokens_.at(")") && !tokens_.accept(",")) tokens_.fail_expecting("',' or ')'");
    }
    return all;
  }

  std::vector<Statement> block() {
    std::vector<Statement> body;
    tokens_.expect(":");
    if (!tokens_.accept(Token::Kind::kNewline)) {
      line(body);
      return body;
    }
    if (!tokens_.accept(Token::Kind::kIndent)) tokens_.fail_expecting("an indented body");
    while (!tokens_.accept(Token::Kind::kDedent)) line(body);
    return body;
  }

  void line(std::vector<Statement>& body) {
    do {
      if (!tokens_.accept("pass") && !tokens_.accept("...")) body.push_back(statement());
    } while (tokens_.accept(";") && !tokens_.at(Token::Kind::kNewline));
    if (!tokens_.accept(Token::Kind::kNewline)) tokens_.fail_expecting("the end of the line");
  }

  Statement statement() {
    const Expression none{Expression::Kind::kLiteral, tokens_.peek().offset};
    if (tokens_.accept("return")) {
      const bool bare = tokens_.at(Token::Kind::kNewline) || tokens_.at(";");
      return {Statement::Kind::kReturn, bare ? none : parse_expression_list(tokens_)};
    }
    Statement assignment{Statement::Kind::kAssign, parse_expression_list(tokens_)};
    if (const std::string_view name = update_operator(); !name.empty()) {
      Expression update{Expression::Kind::kOperator, tokens_.take().offset, name};
      update.parts = {std::move(assignment.value), parse_expression_list(tokens_)};
      return {Statement::Kind::kUpdate, std::move(update)};
    }
    if (tokens_.accept(":")) {
      skip_annotation();
      if (!tokens_.at("=")) assignment.value = none;  // A declaration, which reads nothing.
    }
    while (tokens_.accept("=")) {
      assignment.targets.push_back(std::exchange(assignment.value, parse_expression_list(tokens_)));
    }
    return assignment;
  }

  // "add" if the next token is "+=", and so on. Comparisons have been taken by now.
  std::string_view update_operator() const {
    const std::string_view symbol = tokens_.peek().text;
    return symbol.ends_with('=') ? infix_operator(symbol.substr(0, symbol.size() - 1)) : "";
  }

  TokenReader tokens_;
};

}  // namespace

FunctionSyntax parse_function(const ScriptSource& source) { return Parser(source).function(); }

}  // namespace farcall::detail::jit
