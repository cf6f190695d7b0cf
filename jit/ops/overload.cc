#include "farcall/jit/ops/overload.h"

#include <fmt/core.h>

#include "farcall/core/error.h"

namespace farcall::detail::jit {
namespace {

bool selects(const Value* given, const Value& option) {
  if (given == nullptr || given->kind() != option.kind()) return false;
  if (option.kind() == Value::Kind::kString) return given->as_string() == option.as_string();
  return option.is_none() || given->as_bool() == option.as_bool();
}

std::optional<Overload> fit(const Operator& form, std::span<const CallArgument> arguments) {
  Overload overload{&form};
  size_t operands = 0;
  size_t used = 0;
  for (size_t place = 0; place < form.parameters.size(); ++place) {
    const Operator::Parameter& parameter = form.parameters[place];
    size_t i = place;
    if (parameter.keyword_only || i >= arguments.size() || !arguments[i].keyword.empty()) {
      i = 0;
      while (i < arguments.size() && arguments[i].keyword != parameter.name) ++i;
    }
    if (i == arguments.size()) {
      if (parameter.option) continue;
      return std::nullopt;
    }
    ++used;
    const Value* value = arguments[i].value;
    if (parameter.option) {
      if (!selects(value, *parameter.option)) return std::nullopt;
    } else {
      if (value != nullptr && value->is_none()) return std::nullopt;
      overload.operands[operands++] = i;
    }
  }
  if (used != arguments.size()) return std::nullopt;
  return overload;
}

std::string describe(const CallArgument& argument) {
  const std::string prefix = argument.keyword.empty() ? "" : std::string(argument.keyword) + "=";
  if (argument.value == nullptr) return prefix + "...";
  if (argument.value->kind() == Value::Kind::kString) {
    return fmt::format("{}'{}'", prefix, argument.value->as_string());
  }
  return prefix + std::string(to_string(argument.value->kind()));
}

}  // namespace

Overload choose_overload(const Operator& op, std::span<const CallArgument> arguments) {
  for (const Operator* form = &op; form != nullptr; form = form->next_form) {
    if (const auto overload = fit(*form, arguments)) return *overload;
  }
  std::string given;
  for (const CallArgument& argument : arguments) {
    given += (given.empty() ? "" : ", ") + describe(argument);
  }
  std::string forms;
  for (const Operator* form = &op; form != nullptr; form = form->next_form) {
    forms += (forms.empty() ? "" : " or ") + std::string(form->schema);
  }
  throw Error(
      ErrorKind::kInvalidArgument,
      fmt::format("{} cannot take the arguments ({}). Call it as {}.", op.name, given, forms));
}

}  // namespace farcall::detail::jit
