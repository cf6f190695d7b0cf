#include "farcall/jit/shapes/function_shapes.h"

#include <fmt/core.h>

#include "farcall/core/log.h"
#include "farcall/jit/codegen/digest.h"
#include "farcall/jit/fork_safe_mutex.h"
#include "farcall/jit/fusion/snapshot.h"
#include "farcall/jit/language/lexer.h"
#include "farcall/jit/language/program.h"
#include "farcall/jit/shapes/job_profiles.h"

namespace farcall::detail::jit {
namespace {

std::mutex& states_mutex() { return ForkSafeMutex<FunctionShapes>::get(); }

void add_names(const Value& value, const std::string& name, std::vector<std::string>& names) {
  if (value.kind() == Value::Kind::kList || value.kind() == Value::Kind::kTuple) {
    for (size_t i = 0; i < value.items().size(); ++i)
      add_names(value.items()[i], fmt::format("{}[{}]", name, i), names);
  } else if (value.kind() == Value::Kind::kDict) {
    size_t index = 0;
    for (const auto& [key, item] : value.as_dict()) {
      const std::string label =
          key.kind() == Value::Kind::kString ? key.as_string() : std::to_string(index);
      add_names(key, fmt::format("{}.keys()[{}]", name, index++), names);
      add_names(item, fmt::format("{}[{}]", name, label), names);
    }
  } else if (is_leaf(value)) {
    names.push_back(name);
  }
}

// Of the words from `def` on, without strings. Unlike the function's hash, it outlives a change of
// farcall's bytecode, of a captured global, of a docstring and of `dynamic`. Stored profiles rely
// on it.
std::string profile_key(const ScriptSource& source) {
  std::string words;
  for (const Token& token : tokenize(source)) {
    const bool is_word = token.kind == Token::Kind::kName || token.kind == Token::Kind::kNumber ||
                         token.kind == Token::Kind::kSymbol;
    if (is_word && (!words.empty() || token.text == "def")) words.append(token.text).append(" ");
  }
  return digest(words);
}

std::string changes(const ShapeState& before, const ShapeState& inputs, const ShapeState& after) {
  std::string text;
  for (const auto& [name, input] : inputs) {
    const auto old = before.find(name);
    if (old == before.end() || old->second == after.at(name)) continue;
    text += fmt::format("{}{} is {} and not {}, and becomes {}", text.empty() ? "" : "; ", name,
                        to_string(input), to_string(old->second), to_string(after.at(name)));
  }
  return text.empty() ? "none has kernels for these dtypes, layouts and branches yet" : text;
}

}  // namespace

std::vector<std::string> leaf_names(const Program& program, const Frame& frame) {
  std::vector<std::string> names;
  for (size_t i = 0; i < frame.registers.size(); ++i) {
    const bool is_argument = frame.place == 0 && i < program.signature.parameters.size();
    add_names(
        frame.registers[i],
        is_argument ? program.signature.parameters[i].name : fmt::format("@{}.{}", frame.place, i),
        names);
  }
  return names;
}

ShapeState FunctionShapes::learn(const ShapeState& inputs) {
  const ScriptSource& source = *program_.sources[0];
  const bool is_static = source.dynamic == false;
  const std::string key = profile_key(source);
  // Each time, since init_rpc() and other jobs may have brought more.
  const ShapeState recalled = is_static ? ShapeState() : recall_shapes(key);
  std::unique_lock lock(states_mutex());
  merge_into(state_, recalled);
  const ShapeState before = state_;
  if (is_static) {
    for (const auto& [name, input] : inputs) state_[name] = input;
  }
  merge_into(state_, inputs);
  ShapeState after = state_;
  lock.unlock();

  log_debug(fmt::format("script '{}' gets a new variant: {}", program_.signature.name,
                        changes(before, inputs, after)));
  remember_shapes(key, {program_.signature.name, is_static, after});
  return after;
}

}  // namespace farcall::detail::jit
