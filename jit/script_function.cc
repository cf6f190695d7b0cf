#include "farcall/jit/script_function.h"

#include <map>

#include "farcall/core/codec.h"
#include "farcall/jit/codegen/digest.h"
#include "farcall/jit/fork_safe_mutex.h"
#include "farcall/jit/language/lowering.h"
#include "farcall/jit/stages/variants.h"

namespace farcall::detail::jit {
namespace {

using Registry = std::map<std::string, std::shared_ptr<ScriptFunction>, std::less<>>;

std::mutex& registry_mutex() { return ForkSafeMutex<ScriptFunction>::get(); }

// Call it under that mutex. Never destroyed, since background threads use functions past main().
Registry& registry() {
  static auto* const functions = new Registry;
  return *functions;
}

std::string content_hash(const Program& program) {
  std::string bytes;
  std::vector<Tensor> no_tensors;
  encode_list(List{to_value(program.signature), to_value(program.graph)}, bytes, no_tensors);
  return digest(bytes);
}

void request_stages(const Variant& variant) {
  if (Compiler* compiler = current_compiler()) variant.progression->request(*compiler);
}

}  // namespace

class ScriptFunction::State {
 public:
  explicit State(ScriptSource text) : source(std::move(text)) {}

  Value run(const List& inputs) {
    const Variant* variant = variants.find(inputs);
    if (variant != nullptr) {
      request_stages(*variant);
      const auto [stage, executable] = variant->progression->best();
      if (executable != nullptr) {
        if (auto result = executable->run(inputs)) return counted(stage, std::move(*result));
      }
    }
    Value result = interpreter.run(inputs);
    // Only now, so that a call which makes no sense costs neither a variant nor a compile.
    if (variant == nullptr) {
      if (const Variant* added = variants.add(inputs)) request_stages(*added);
    }
    return counted(0, std::move(result));
  }

  const ScriptSource source;
  const Program program = lower(source);
  const std::string hash = content_hash(program);
  const Interpreter interpreter{program.graph, source};
  Variants variants{program.signature.name, interpreter};
  std::atomic<int> last_stage{0};
  std::array<std::atomic<uint64_t>, kStageCount> calls_by_stage{};

 private:
  Value counted(int stage, Value result) {
    last_stage.store(stage, std::memory_order_relaxed);
    calls_by_stage[stage].fetch_add(1, std::memory_order_relaxed);
    return result;
  }
};

ScriptFunction::ScriptFunction(std::unique_ptr<State> state) : state_(std::move(state)) {}
ScriptFunction::~ScriptFunction() = default;

std::shared_ptr<ScriptFunction> ScriptFunction::define(const ScriptSource& source) {
  const std::shared_ptr<ScriptFunction> function(
      new ScriptFunction(std::make_unique<State>(source)));
  const std::lock_guard lock(registry_mutex());
  return registry().try_emplace(function->hash(), function).first->second;
}

std::shared_ptr<ScriptFunction> ScriptFunction::find(std::string_view hash) {
  const std::lock_guard lock(registry_mutex());
  const auto found = registry().find(hash);
  return found != registry().end() ? found->second : nullptr;
}

const std::string& ScriptFunction::hash() const { return state_->hash; }
const std::string& ScriptFunction::name() const { return state_->program.signature.name; }
const ScriptSource& ScriptFunction::source() const { return state_->source; }

Future ScriptFunction::call(const List& args, const Dict& kwargs) {
  try {
    const Signature& signature = state_->program.signature;
    return Future::ready(signature.is_bound(args, kwargs)
                             ? state_->run(args)
                             : state_->run(signature.bind(args, kwargs)));
  } catch (...) {
    return Future::failed(current_error());
  }
}

ScriptStats ScriptFunction::stats() const {
  ScriptStats stats{.stage = state_->last_stage};
  stats.calls_by_stage.assign(state_->calls_by_stage.begin(), state_->calls_by_stage.end());
  for (const Variant& variant : state_->variants.all()) {
    ++stats.variants;
    stats.compile_jobs += variant.progression->jobs_sent();
    stats.cache_hits += variant.progression->cache_hits();
    stats.failed_jobs += variant.progression->jobs_failed();
  }
  return stats;
}

bool ScriptFunction::wait_until_compiled(Deadline deadline) {
  if (current_compiler() == nullptr) return true;
  const std::span<const Variant> variants = state_->variants.all();
  for (const Variant& variant : variants) request_stages(variant);
  return std::all_of(variants.begin(), variants.end(),
                     [&](const Variant& variant) { return variant.progression->wait(deadline); });
}

}  // namespace farcall::detail::jit
