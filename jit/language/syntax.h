#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "farcall/jit/language/source_error.h"

// A script as it is written. Names point into its text.
namespace farcall::detail::jit {

struct Expression {
  enum class Kind : uint8_t {
    kLiteral,    // value
    kName,       // name
    kAttribute,  // parts[0].name
    kOperator,   // The operator `name`, written as a symbol before or between the parts.
    kCall,       // parts[0](parts[1], ...)
    kTuple,      // parts[0], parts[1], ...
  };

  Kind kind;
  Offset offset;
  std::string_view name;
  std::vector<Expression> parts;
  Value value;
  std::string_view keyword;  // Of an argument that is passed by name.
  int height = 1;            // Bounded, so that a tree can be walked by recursion.
};

struct Statement {
  enum class Kind : uint8_t {
    kAssign,  // targets[0] = targets[1] = ... = value. With no target, a bare expression.
    kUpdate,  // x += y, of which `value` is x + y.
    kReturn,
  };

  Kind kind;
  Expression value;
  std::vector<Expression> targets;
};

enum class Passing : uint8_t { kByPosition, kEitherWay, kByKeyword };

struct FunctionSyntax {
  struct Parameter {
    std::string_view name;
    Offset offset;
    Passing passing;
    std::optional<Expression> fallback;
  };

  std::string_view name;
  std::vector<Parameter> parameters;
  std::vector<Statement> body;
};

// Reads one `def`, without its decorators and annotations. Throws kScript.
FunctionSyntax parse_function(const ScriptSource& source);

}  // namespace farcall::detail::jit
