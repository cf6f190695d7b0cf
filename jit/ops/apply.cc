#include "farcall/jit/ops/apply.h"

#include <fmt/core.h>

#include "farcall/core/error.h"

namespace farcall::detail::jit {
namespace {

using Operands = std::span<const Value* const>;

[[noreturn]] void reject(const Operator& op, const std::string& reason) {
  throw Error(ErrorKind::kInvalidArgument, fmt::format("{} {}", op.name, reason));
}

std::string why_unfit(const Value& operand) {
  if (operand.kind() != Value::Kind::kTensor) {
    return fmt::format("takes tensors and numbers, but got {}", to_string(operand.kind()));
  }
  const Tensor& tensor = operand.as_tensor();
  if (!tensor.device().is_cpu()) {
    return fmt::format(
        "runs only on the CPU, but got a tensor on {}. Pass a CPU copy, or call a Python function.",
        to_string(tensor.device()));
  }
  return fmt::format(
      "does not support {}. Convert the tensor to float32, float64, float16, bfloat16, int32, "
      "int64 or bool.",
      to_string(tensor.dtype()));
}

// Python's arithmetic: bools count as ints, except under & | ^, and 2 ** -1 is a float.
DType number_dtype(const Operator& op, Operands operands, std::span<const Type> types) {
  const DType promoted = promote(types);
  if (is_real(promoted) || op.rule == TypeRule::kReal) return DType::kFloat64;
  if (op.name == "pow" && types[1].dtype == DType::kInt64 && operands[1]->as_int() < 0) {
    return DType::kFloat64;
  }
  return op.name.starts_with("bitwise_") && types.size() == 2 ? promoted : DType::kInt64;
}

template <class T, class Stored = T>
Value evaluate(const Operator& op, const Formula& formula, Operands operands) {
  std::array<Stored, kMaxOperands + 1> slots{};
  std::array<void*, kMaxOperands + 1> data{};
  for (size_t i = 0; i < operands.size(); ++i) {
    const Value& number = *operands[i];
    slots[i] = number.kind() == Value::Kind::kBool  ? static_cast<Stored>(number.as_bool())
               : number.kind() == Value::Kind::kInt ? static_cast<Stored>(number.as_int())
                                                    : static_cast<Stored>(number.as_float());
    data[i] = &slots[i];
  }
  uint8_t truth = 0;
  const bool is_predicate = op.rule == TypeRule::kPredicate;
  data[operands.size()] = is_predicate ? static_cast<void*>(&truth) : &slots.back();
  if (formula.function(1, data.data()) != 0) reject(op, "divided an integer by zero");
  return is_predicate ? Value(truth != 0) : Value(static_cast<T>(slots.back()));
}

Value apply_to_numbers(const Operator& op, Operands operands, std::span<const Type> types) {
  const DType dtype = number_dtype(op, operands, types);
  const Formula* formula = op.formula(dtype);
  if (formula == nullptr) reject(op, "is not defined for floats");
  if (dtype == DType::kFloat64) return evaluate<double>(op, *formula, operands);
  if (dtype == DType::kInt64) return evaluate<int64_t>(op, *formula, operands);
  return evaluate<bool, uint8_t>(op, *formula, operands);
}

Dims result_sizes(const Operator& op, Usage usage, Operands operands) {
  Dims sizes;
  for (const Value* operand : operands) {
    if (operand->kind() != Value::Kind::kTensor) continue;
    const Dims& other = operand->as_tensor().sizes();
    if (!broadcast_into(sizes, other)) {
      reject(op, fmt::format("cannot broadcast the sizes {} and {}. Counted from the last, each "
                             "pair must be equal or hold a 1.",
                             to_string(sizes), to_string(other)));
    }
  }
  if (usage == Usage::kInPlace && operands[0]->kind() == Value::Kind::kTensor &&
      operands[0]->as_tensor().sizes() != sizes) {
    reject(op, fmt::format("gives the sizes {}, which cannot be stored in place in {}. Write "
                           "x = x + y rather than x += y.",
                           to_string(sizes), to_string(operands[0]->as_tensor().sizes())));
  }
  return sizes;
}

}  // namespace

Value apply(const Operator& form, Usage usage, Operands operands) {
  const size_t count = operands.size();
  std::array<Type, kMaxOperands> all_types;
  for (size_t i = 0; i < count; ++i) {
    all_types[i] = type_of(*operands[i]);
    if (all_types[i].kind == Type::Kind::kOther) reject(form, why_unfit(*operands[i]));
  }
  const std::span<const Type> types(all_types.data(), count);
  if (gives_number(usage, types)) return apply_to_numbers(form, operands, types);

  const Typing typing = infer_typing(form, usage, types);
  const DType working = typing.formula->dtype;
  std::array<LoopOperand, kMaxOperands + 1> loop;
  for (size_t i = 0; i < count; ++i) loop[i] = {operands[i], working, typing.rounded_to[i]};
  Value result = allocate_output(result_sizes(form, usage, operands), typing.result.dtype,
                                 {loop.data(), count});
  loop[count] = {&result, form.rule == TypeRule::kPredicate ? DType::kBool : working};
  if (!run_loop(typing.formula->function, {loop.data(), count + 1}, count)) {
    reject(form, "divided an integer by zero");
  }
  return result;
}

}  // namespace farcall::detail::jit
