#include "farcall/jit/ops/typing.h"

#include <fmt/core.h>

#include "farcall/core/error.h"

namespace farcall::detail::jit {
namespace {

[[noreturn]] void reject(const Operator& op, const std::string& reason) {
  throw Error(ErrorKind::kInvalidArgument, fmt::format("{} {}", op.name, reason));
}

DType common_dtype(const Operator& op, std::span<const Type> operands) {
  if (op.rule != TypeRule::kSelect) {
    const DType promoted = promote(operands);
    return op.rule == TypeRule::kReal && !is_real(promoted) ? DType::kFloat32 : promoted;
  }
  if (operands[0].dtype != DType::kBool) {
    reject(op, fmt::format("needs a bool condition, but got {}. Use a comparison, such as x != 0.",
                           to_string(operands[0].dtype)));
  }
  return promote(operands.subspan(1));
}

}  // namespace

Typing infer_typing(const Operator& op, Usage usage, std::span<const Type> operands) {
  const DType common = common_dtype(op, operands);
  const bool is_predicate = op.rule == TypeRule::kPredicate;
  Typing typing{.formula = op.formula(working_dtype(common)),
                .result = {Type::Kind::kScalarTensor, is_predicate ? DType::kBool : common}};
  if (typing.formula == nullptr) {
    reject(op, fmt::format("is not defined for {}. Convert the operands to another dtype.",
                           to_string(common)));
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    // In x * 1e-8, the number must not vanish just because x is float16.
    const bool stays_wide =
        is_half(common) && !is_predicate && operands[i].kind == Type::Kind::kNumber;
    typing.rounded_to[i] = stays_wide ? DType::kFloat32 : common;
    typing.result.kind = std::max(typing.result.kind, operands[i].kind);
  }
  if (usage == Usage::kInPlace && operands[0].is_tensor()) {
    if (category(common) > category(operands[0].dtype)) {
      reject(op, fmt::format("gives {}, which cannot be stored in place in {}. Write x = x + y "
                             "rather than x += y.",
                             to_string(common), to_string(operands[0].dtype)));
    }
    typing.result.dtype = operands[0].dtype;
  }
  return typing;
}

bool gives_number(Usage usage, std::span<const Type> operands) {
  return usage != Usage::kTorch && std::all_of(operands.begin(), operands.end(), [](Type type) {
           return type.kind == Type::Kind::kNumber;
         });
}

}  // namespace farcall::detail::jit
