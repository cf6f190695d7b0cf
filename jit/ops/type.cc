#include "farcall/jit/ops/type.h"

namespace farcall::detail::jit {
namespace {

DType wider(DType a, DType b) {
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (a != b && is_half(a) && is_half(b)) return DType::kFloat32;
  return element_bytes(a) > element_bytes(b) ? a : b;
}

}  // namespace

Type type_of(const Value& value) {
  switch (value.kind()) {
    case Value::Kind::kBool:
      return {Type::Kind::kNumber, DType::kBool};
    case Value::Kind::kInt:
      return {Type::Kind::kNumber, DType::kInt64};
    case Value::Kind::kFloat:
      return {Type::Kind::kNumber, DType::kFloat64};
    case Value::Kind::kTensor: {
      const Tensor& tensor = value.as_tensor();
      if (!tensor.device().is_cpu() || !is_supported(tensor.dtype())) return {};
      return {tensor.rank() == 0 ? Type::Kind::kScalarTensor : Type::Kind::kTensor, tensor.dtype()};
    }
    default:
      return {};
  }
}

// The highest category wins. Within it, only the operands of the highest kind have a say.
DType promote(std::span<const Type> operands) {
  Type best;
  for (Type operand : operands) {
    if (operand == Type{Type::Kind::kNumber, DType::kFloat64}) operand.dtype = DType::kFloat32;
    const int lead = category(operand.dtype) - category(best.dtype);
    if (lead > 0 || (lead == 0 && operand.kind > best.kind)) {
      best = operand;
    } else if (lead == 0 && operand.kind == best.kind) {
      best.dtype = wider(best.dtype, operand.dtype);
    }
  }
  return best.dtype;
}

}  // namespace farcall::detail::jit
