#include "farcall/jit/language/lowering.h"

#include <fmt/core.h>

#include <charconv>
#include <map>

#include "farcall/jit/language/globals.h"
#include "farcall/jit/ops/apply.h"
#include "farcall/jit/ops/operators.h"
#include "farcall/jit/ops/overload.h"

namespace farcall::detail::jit {
namespace {

using Kind = Expression::Kind;

// Counts nested items too, since `t = t, t` doubles a tuple with each line.
constexpr size_t kMaxTupleItems = 1000;
constexpr size_t kMaxNodes = 10000;

class Lowering {
 public:
  explicit Lowering(const ScriptSource& source) : source_(source) {}

  Program run(const FunctionSyntax& function) {
    Signature signature{std::string(function.name)};
    graph_.input_count = function.parameters.size();
    graph_.nodes.resize(graph_.input_count);
    // Defaults come first, because they cannot see the parameters.
    for (const auto& parameter : function.parameters) {
      signature.parameters.push_back({std::string(parameter.name), parameter.passing});
      if (parameter.fallback)
        signature.parameters.back().fallback = default_of(*parameter.fallback);
    }
    for (const auto& parameter : function.parameters) {
      if (!variables_.emplace(parameter.name, variables_.size()).second) {
        fail(parameter.offset, "two parameters have this name");
      }
    }
    graph_.result = body(function.body);
    return {std::move(signature), without_dead_nodes(graph_)};
  }

 private:
  [[noreturn]] void fail(Offset offset, std::string_view message) const {
    throw source_error(source_, offset, message);
  }

  const Node& node(NodeId id) const { return graph_.nodes[id]; }
  bool is_constant(NodeId id) const { return node(id).kind == Node::Kind::kConstant; }
  NodeId constant(Value value) {
    return graph_.add({.kind = Node::Kind::kConstant, .constant = std::move(value)});
  }

  Value default_of(const Expression& expression) {
    const NodeId id = value_of(expression);
    if (!is_constant(id)) fail(expression.offset, "a default must be a number, a bool or None");
    return node(id).constant;
  }

  NodeId body(const std::vector<Statement>& statements) {
    for (const Statement& statement : statements) {
      if (statement.kind == Statement::Kind::kReturn) return value_of(statement.value);
      if (statement.kind == Statement::Kind::kUpdate) {
        update(statement.value);
        continue;
      }
      const NodeId value = value_of(statement.value);
      for (const Expression& target : statement.targets) assign(target, value);
    }
    return constant({});
  }

  void assign(const Expression& target, NodeId value) {
    if (target.kind == Kind::kName) {
      variables_[target.name] = value;
      return;
    }
    if (target.kind != Kind::kTuple) {
      fail(target.offset, "scripts can assign only to names. Return the value instead.");
    }
    if (node(value).kind != Node::Kind::kTuple) {
      fail(target.offset,
           "only a tuple made in the script can be unpacked. Pass its items one by one.");
    }
    const std::vector<NodeId>& items = node(value).operands;
    if (items.size() != target.parts.size()) {
      fail(target.offset,
           fmt::format("cannot unpack {} values into {} names", items.size(), target.parts.size()));
    }
    for (size_t i = 0; i < items.size(); ++i) assign(target.parts[i], items[i]);
  }

  // In Python, x += y changes the tensor itself. A new tensor can stand in for that only where
  // nothing else can see the old one.
  void update(const Expression& operation) {
    const Expression& target = operation.parts[0];
    if (target.kind != Kind::kName || !variables_.contains(target.name)) {
      fail(target.offset, "only a name that the script has assigned can be updated");
    }
    const NodeId old = variables_[target.name];
    bool shared = node(old).kind == Node::Kind::kInput;
    for (const auto& [name, value] : variables_) {
      shared = shared || (name != target.name && !is_constant(old) && holds(value, old));
    }
    if (shared) {
      fail(operation.offset,
           fmt::format("scripts cannot change '{0}' in place, as it is an argument or has another "
                       "name too. Write {0} = {0} + y rather than {0} += y.",
                       target.name));
    }
    variables_[target.name] = operate({find_operator(operation.name), Usage::kInPlace},
                                      operation.offset, arguments_of(operation.parts));
  }

  bool holds(NodeId whole, NodeId part) const {
    if (node(whole).kind != Node::Kind::kTuple) return whole == part;
    return std::any_of(node(whole).operands.begin(), node(whole).operands.end(),
                       [&](NodeId item) { return holds(item, part); });
  }

  size_t nested_items(NodeId id) const {
    if (node(id).kind != Node::Kind::kTuple) return 0;
    size_t count = 0;
    for (const NodeId item : node(id).operands) count += 1 + nested_items(item);
    return count;
  }

  NodeId value_of(const Expression& expression) {
    if (graph_.nodes.size() > kMaxNodes)
      fail(expression.offset, "this script is too long. Split it up.");
    switch (expression.kind) {
      case Kind::kLiteral:
        return constant(expression.value);
      case Kind::kOperator:
        return operate({find_operator(expression.name), Usage::kPython}, expression.offset,
                       arguments_of(expression.parts));
      case Kind::kCall:
        return call(expression);
      case Kind::kTuple:
        return tuple(expression);
      default:
        return named(expression);
    }
  }

  NodeId tuple(const Expression& expression) {
    Node made{Node::Kind::kTuple};
    for (const Expression& item : expression.parts) made.operands.push_back(value_of(item));
    const NodeId id = graph_.add(std::move(made));
    if (nested_items(id) > kMaxTupleItems)
      fail(expression.offset, "this tuple has over 1000 items");
    return id;
  }

  // "a.b.c", if the expression is that and `a` is no variable.
  std::optional<std::string> global_spelling(const Expression& expression) const {
    if (expression.kind == Kind::kName && !variables_.contains(expression.name)) {
      return std::string(expression.name);
    }
    if (expression.kind != Kind::kAttribute) return std::nullopt;
    const auto owner = global_spelling(expression.parts[0]);
    return owner ? *owner + "." + std::string(expression.name) : owner;
  }

  NodeId named(const Expression& expression) {
    if (const auto spelling = global_spelling(expression)) {
      auto value = resolve_global(source_.globals, *spelling);
      if (value && value->kind() != Value::Kind::kString) return constant(std::move(*value));
      fail(expression.offset,
           fmt::format("'{}' is neither a variable nor a global number. Pass it as an argument.",
                       *spelling));
    }
    if (expression.kind == Kind::kName) return variables_[expression.name];
    fail(expression.offset,
         fmt::format("scripts cannot read the attribute '{}'. Pass it as an argument.",
                     expression.name));
  }

  struct Arguments {
    std::vector<NodeId> values;
    std::vector<std::string_view> keywords;
  };

  Arguments arguments_of(std::span<const Expression> expressions) {
    Arguments arguments;
    for (const Expression& expression : expressions) {
      arguments.values.push_back(value_of(expression));
      arguments.keywords.push_back(expression.keyword);
    }
    return arguments;
  }

  NodeId call(const Expression& expression) {
    const Expression& function = expression.parts[0];
    const auto given = std::span(expression.parts).subspan(1);
    const auto spelling = global_spelling(function);
    if (!spelling && function.kind == Kind::kAttribute) return call_method(function, given);
    if (!spelling) fail(function.offset, "only operators can be called, such as torch.exp(x)");

    const Value target = resolve_global(source_.globals, *spelling).value_or(Value());
    const std::string full_name = target.kind() == Value::Kind::kString ? target.as_string() : "";
    if (full_name == "builtins.float") return float_literal(function, given);
    const Callee callee = find_callee(full_name);
    if (callee.op == nullptr) fail_unknown(function.offset, *spelling);
    return operate(callee, function.offset, arguments_of(given));
  }

  NodeId call_method(const Expression& method, std::span<const Expression> given) {
    const NodeId receiver = value_of(method.parts[0]);
    const Operator* op = find_operator(method.name);
    if (op == nullptr) fail_unknown(method.offset, method.name);
    Arguments arguments = arguments_of(given);
    // The receiver is the parameter `input`, which in where() comes second.
    const bool second = op->parameters[0].name != "input";
    const bool after_positional = second && !given.empty() && given[0].keyword.empty();
    const size_t place = after_positional ? 1 : 0;
    arguments.values.insert(arguments.values.begin() + place, receiver);
    arguments.keywords.insert(arguments.keywords.begin() + place,
                              second && !after_positional ? "input" : "");
    return operate({op}, method.offset, arguments);
  }

  // As in float("-inf").
  NodeId float_literal(const Expression& function, std::span<const Expression> given) {
    if (given.size() == 1 && given[0].value.kind() == Value::Kind::kString) {
      const std::string& text = given[0].value.as_string();
      double number = 0;
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
      if (error == std::errc() && end == text.data() + text.size()) return constant(number);
    }
    fail(function.offset,
         "float() takes only text here, such as 'inf'. To convert, multiply by 1.0.");
  }

  [[noreturn]] void fail_unknown(Offset offset, std::string_view name) const {
    std::string known;
    for (const std::string_view each : operator_names()) known += " " + std::string(each);
    fail(offset, fmt::format("'{}' is not an operator that scripts support. Call it outside the "
                             "script, or use these:{}",
                             name, known));
  }

  NodeId operate(Callee callee, Offset offset, const Arguments& given) {
    std::vector<CallArgument> arguments;
    for (size_t i = 0; i < given.values.size(); ++i) {
      const NodeId id = given.values[i];
      if (node(id).kind == Node::Kind::kTuple)
        fail(offset, "operators take tensors and numbers, not tuples");
      arguments.push_back({given.keywords[i], is_constant(id) ? &node(id).constant : nullptr});
    }
    try {
      const Overload overload = choose_overload(*callee.op, arguments);
      Node made{.kind = Node::Kind::kOperator,
                .op = overload.form,
                .usage = callee.usage,
                .offset = offset};
      std::vector<const Value*> constants;
      for (const size_t i : std::span(overload.operands).first(made.op->operand_count)) {
        made.operands.push_back(given.values[i]);
        if (arguments[i].value != nullptr) constants.push_back(arguments[i].value);
      }
      const bool folds = made.usage != Usage::kTorch && constants.size() == made.operands.size();
      return folds ? constant(apply(*made.op, made.usage, constants)) : graph_.add(std::move(made));
    } catch (const Error& error) {
      fail(offset, error.what());
    }
  }

  const ScriptSource& source_;
  Graph graph_;
  std::map<std::string_view, NodeId> variables_;
};

}  // namespace

Program lower(const ScriptSource& source) { return Lowering(source).run(parse_function(source)); }

}  // namespace farcall::detail::jit
