#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "farcall/jit/ops/loop.h"

// What is known of each operator. It never changes, so any thread may read it.
namespace farcall::detail::jit {

inline constexpr size_t kMaxOperands = 3;

enum class TypeRule : uint8_t {
  kPromoted,   // The result has the type that the operands meet in.
  kReal,       // The same, but integers and booleans meet in float32.
  kPredicate,  // The operands meet as usual, and the result is bool.
  kSelect,     // The first operand is bool, and the others decide the type.
};

// How one element is computed in one working type.
struct Formula {
  DType dtype;
  // C over the operands `a`, `b` and `c` of type `T`, an int `fault`, and scalar_math.h.
  std::string_view expression;
  BlockFunction function;  // The same expression, compiled for the interpreter.
};

// One form of an operator. Those that share a name are tried in order.
struct Operator {
  struct Parameter {
    std::string_view name;
    bool keyword_only = false;
    // If set, this is no operand but an option, and the form fits only if it is left out or has
    // this value.
    std::optional<Value> option;
  };

  std::string_view schema;  // "add(input, other, *, alpha)". It names the form in hashes and jobs.
  TypeRule rule;
  std::vector<Formula> formulas;

  // These follow from the schema.
  std::string_view name;
  std::vector<Parameter> parameters;
  size_t operand_count = 0;
  const Operator* next_form = nullptr;

  // Null if the operator is not defined for that working type.
  const Formula* formula(DType dtype) const;
};

// The entries as written, without what follows from their schemas.
std::vector<Operator> operator_entries();

// Null if there is none.
const Operator* find_form(std::string_view schema);

}  // namespace farcall::detail::jit
