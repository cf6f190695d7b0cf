#include "farcall/jit/ops/operators.h"

#include <fmt/core.h>

#include "farcall/core/error.h"
#include "farcall/jit/ops/apply.h"
#include "farcall/jit/ops/overload.h"

namespace farcall::detail::jit {

Value run_operator(const Operator& op, const List& args, const Dict& kwargs) {
  std::array<CallArgument, 8> arguments;
  size_t count = 0;
  if (args.size() + kwargs.size() > arguments.size()) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("{} cannot take {} arguments. Call it as {}.", op.name,
                            args.size() + kwargs.size(), op.schema));
  }
  for (const Value& value : args) arguments[count++] = {{}, &value};
  for (const auto& [keyword, value] : kwargs) arguments[count++] = {keyword.as_string(), &value};

  const Overload overload = choose_overload(op, {arguments.data(), count});
  std::array<const Value*, kMaxOperands> operands{};
  for (size_t i = 0; i < overload.form->operand_count; ++i) {
    operands[i] = arguments[overload.operands[i]].value;
  }
  return apply(*overload.form, Usage::kTorch, {operands.data(), overload.form->operand_count});
}

}  // namespace farcall::detail::jit
