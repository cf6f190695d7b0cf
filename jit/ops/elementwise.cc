#include "farcall/jit/ops/elementwise.h"

#include "farcall/jit/ops/call.h"
#include "farcall/jit/ops/refusal.h"
#include "farcall/jit/ops/type.h"

namespace farcall::detail::jit {
namespace {

Type operand_type(const Value& operand) {
  const Type type = type_of(operand);
  if (type.kind != Type::Kind::kOther) return type;
  if (operand.kind() == Value::Kind::kTensor) supported(operand.as_tensor());
  refuse("it takes tensors and numbers, but got {}", kind_name(operand));
}

void require_bool(Type type, std::string_view role) {
  if (type.dtype == DType::kBool) return;
  refuse("it needs a bool {}, but got {}. Use a comparison, such as x != 0.", role,
         to_string(type.dtype));
}

DType common_dtype(TypeRule rule, std::span<const Type> operands) {
  if (rule == TypeRule::kSelect) {
    require_bool(operands[0], "condition");
    return promote(operands.subspan(1));
  }
  if (rule == TypeRule::kFill) {
    require_bool(operands[1], "mask");
    return promote(operands.first(1));
  }
  const DType promoted = promote(operands);
  return rule == TypeRule::kReal && !is_real(promoted) ? DType::kFloat32 : promoted;
}

const Tensor& target_for(const Value& first, DType result) {
  if (first.kind() != Value::Kind::kTensor)
    refuse("it changes a tensor, but got {}", kind_name(first));
  const Tensor& target = first.as_tensor();
  if (category(result) > category(target.dtype())) {
    refuse(
        "the result is {}, which cannot be stored in place in {}. Write x = x + y rather than "
        "x += y.",
        to_string(result), to_string(target.dtype()));
  }
  return target;
}

}  // namespace

Value apply(const Compute& compute, const Application& application) {
  const size_t count = application.count;
  std::array<Type, kMaxOperands> types;
  bool has_tensor = false;
  for (size_t i = 0; i < count; ++i) {
    types[i] = operand_type(*application.operands[i]);
    has_tensor = has_tensor || types[i].is_tensor();
  }
  if (!has_tensor && application.usage == Usage::kPython && !application.in_place) {
    return apply_to_numbers(compute.backend(), application);
  }

  const size_t deciding = count - application.coefficients;
  const DType common = common_dtype(application.form->rule, {types.data(), deciding});
  const Formula* formula = application.form->formula(working_dtype(common));
  if (formula == nullptr) {
    refuse("it is not defined for {}. Convert the operands to another dtype.", to_string(common));
  }
  std::array<Operand, kMaxOperands> operands;
  for (size_t i = 0; i < count; ++i) {
    if (i >= deciding && category(types[i].dtype) > category(common)) {
      refuse("a coefficient for {} tensors cannot be a float. Convert them with float().",
             to_string(common));
    }
    // In x * 1e-8, the number must not vanish just because x is float16. Nor must a sum in
    // float32 overflow in x / total.
    const bool stays_wide =
        is_half(common) && !formula->gives_bool && types[i].kind != Type::Kind::kTensor;
    // A bool is the same in every type, so it needs no rounding on the way.
    const bool direct = stays_wide || types[i].dtype == DType::kBool;
    operands[i] = {application.operands[i], direct ? formula->dtype : common};
  }

  const DType result = formula->gives_bool ? DType::kBool : common;
  if (!application.in_place) {
    using enum Compute::Layout;
    const auto layout = application.form->rule == TypeRule::kFill ? kContiguous : kLikeOperands;
    return compute.map(*formula, {operands.data(), count}, result, layout);
  }
  const Value& first = *application.operands[0];
  compute.update(target_for(first, result), *formula, {operands.data(), count});
  return first;
}

}  // namespace farcall::detail::jit
