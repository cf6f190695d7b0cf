#include "farcall/jit/fusion/number_program.h"

#include <algorithm>

#include "farcall/core/error.h"

namespace farcall::detail::jit {

Value NumberProgram::add(Step step) {
  std::shared_ptr<const ForeignObject> number =
      std::make_shared<TracedNumber>(step.example, steps_.size());
  steps_.push_back(std::move(step));
  return number;
}

Value NumberProgram::add_input(size_t leaf, const Value& example) {
  return add({Step::Kind::kInput, example, leaf});
}

Value NumberProgram::derive(const NumberFunction& function, std::span<const Value> operands) {
  List examples;
  bool is_known = true;
  for (const Value& operand : operands) {
    const TracedNumber* traced = TracedNumber::of(operand);
    examples.push_back(traced != nullptr ? traced->example() : operand);
    is_known = is_known && (traced == nullptr || steps_[traced->id()].is_known);
  }
  Step step{.kind = Step::Kind::kDerive, .example = function(examples), .function = function};
  if (is_known) return step.example;
  for (const Value& operand : operands) {
    const TracedNumber* traced = TracedNumber::of(operand);
    step.operands.push_back(traced != nullptr ? traced->id() : steps_.size());
    if (traced == nullptr) steps_.push_back({Step::Kind::kConstant, operand});
  }
  return add(std::move(step));
}

Value NumberProgram::require(const TracedNumber& number) {
  if (!std::exchange(steps_[number.id()].is_known, true)) {
    steps_.push_back({Step::Kind::kRequire, number.example(), number.id()});
  }
  return number.example();
}

bool NumberProgram::run(std::span<const Value* const> leaves, List& numbers) const {
  numbers.clear();
  numbers.reserve(steps_.size());
  List operands;
  for (const Step& step : steps_) {
    if (step.kind == Step::Kind::kRequire &&
        number_bits(numbers[step.from]) != number_bits(step.example)) {
      return false;
    }
    if (step.kind != Step::Kind::kDerive) {
      numbers.push_back(step.kind == Step::Kind::kInput ? *leaves[step.from] : step.example);
      continue;
    }
    operands.clear();
    for (const NumberId operand : step.operands) operands.push_back(numbers[operand]);
    try {
      numbers.push_back(step.function(operands));
    } catch (const Error&) {
      return false;
    }
    if (numbers.back().kind() != step.example.kind()) return false;  // As 2 ** n may.
  }
  return true;
}

}  // namespace farcall::detail::jit
