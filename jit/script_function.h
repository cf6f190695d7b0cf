#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "farcall/core/future.h"

namespace farcall::detail::jit {

struct ScriptSource {
  std::string text;  // One `def`, which may be decorated and indented.
  std::string file;  // With first_line, only for messages.
  int first_line = 1;

  // Maps a name as the text spells it ("EPS", "cfg.scale") to a number, a bool or None, or to the
  // full name of the module or function it is bound to ("torch.nn.functional", "torch.tanh").
  // Unless listed, `torch`, `F`, `rpc`, `farcall`, `math`, `abs` and `float` have their usual
  // meaning.
  Dict globals;
};

struct ScriptStats {
  int variants = 0;
  int stage = 0;                         // Of the last call that succeeded.
  std::vector<uint64_t> calls_by_stage;  // Three entries.
  int compile_jobs = 0;
  int cache_hits = 0;
  int failed_jobs = 0;
};

// A function in the script language, which answers from the interpreter until a compiled kernel is
// ready. It lives as long as the process. Usable from any thread, and in a forked child.
class ScriptFunction {
 public:
  // Equal functions are one object, which keeps the source that came first. Throws kScript, showing
  // the line, for anything outside the language.
  static std::shared_ptr<ScriptFunction> define(const ScriptSource& source);

  // Null if this process has defined no function with that hash.
  static std::shared_ptr<ScriptFunction> find(std::string_view hash);

  ~ScriptFunction();

  // Hexadecimal, and the same in every process. It covers the name, the parameters and what is
  // computed, captured numbers included, but not the place, comments or spacing.
  const std::string& hash() const;
  const std::string& name() const;
  const ScriptSource& source() const;

  // Runs on this thread, and never waits for a compile. Every failure is a failed future.
  Future call(const List& args, const Dict& kwargs);

  ScriptStats stats() const;

  // Waits until every stage of the variants seen so far is in service or has failed. False if the
  // deadline comes first. With no compiler set, there is nothing to wait for.
  bool wait_until_compiled(Deadline deadline);

 private:
  class State;
  explicit ScriptFunction(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

}  // namespace farcall::detail::jit
