#include "farcall/jit/language/signature.h"

#include <fmt/core.h>

namespace farcall::detail::jit {
namespace {

[[noreturn]] void reject(const Signature& signature, const std::string& reason) {
  std::string names;
  for (const Signature::Parameter& parameter : signature.parameters) {
    names += (names.empty() ? "" : ", ") + parameter.name + (parameter.fallback ? "=..." : "");
  }
  throw Error(ErrorKind::kInvalidArgument, fmt::format("{}({}) {}", signature.name, names, reason));
}

}  // namespace

bool Signature::is_bound(const List& args, const Dict& kwargs) const {
  return kwargs.empty() && args.size() == parameters.size() &&
         (args.empty() || parameters.back().passing != Passing::kByKeyword);
}

List Signature::bind(const List& args, const Dict& kwargs) const {
  std::vector<const Value*> given(parameters.size());
  for (size_t i = 0; i < args.size(); ++i) {
    if (i == parameters.size() || parameters[i].passing == Passing::kByKeyword) {
      reject(*this,
             fmt::format("takes at most {} arguments by position, but got {}", i, args.size()));
    }
    given[i] = &args[i];
  }
  for (const auto& [key, value] : kwargs) {
    const std::string& keyword = key.as_string();
    size_t i = 0;
    while (i < parameters.size() && parameters[i].name != keyword) ++i;
    if (i == parameters.size() || parameters[i].passing == Passing::kByPosition) {
      reject(*this, fmt::format("takes no keyword argument '{}'", keyword));
    }
    if (given[i] != nullptr) reject(*this, fmt::format("got two values for '{}'", keyword));
    given[i] = &value;
  }
  List bound;
  bound.reserve(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (given[i] == nullptr && !parameters[i].fallback) {
      reject(*this, fmt::format("is missing the argument '{}'", parameters[i].name));
    }
    bound.push_back(given[i] != nullptr ? *given[i] : *parameters[i].fallback);
  }
  return bound;
}

Value to_value(const Signature& signature) {
  List fields{signature.name};
  for (const Signature::Parameter& parameter : signature.parameters) {
    fields.emplace_back(List{parameter.name, static_cast<int>(parameter.passing),
                             parameter.fallback.has_value(), parameter.fallback.value_or(Value())});
  }
  return fields;
}

}  // namespace farcall::detail::jit
