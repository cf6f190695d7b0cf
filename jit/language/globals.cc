#include "farcall/jit/language/globals.h"

#include <array>
#include <limits>
#include <numbers>

#include "farcall/jit/ops/operators.h"

namespace farcall::detail::jit {
namespace {

template <class T, size_t kSize>
using Table = std::array<std::pair<std::string_view, T>, kSize>;

constexpr Table<std::string_view, 7> kUsualNames{{
    {"torch", "torch"},
    {"F", "torch.nn.functional"},
    {"rpc", "farcall"},
    {"farcall", "farcall"},
    {"math", "math"},
    {"abs", "builtins.abs"},
    {"float", "builtins.float"},
}};

constexpr Table<double, 4> kConstants{{
    {"pi", std::numbers::pi},
    {"e", std::numbers::e},
    {"inf", std::numeric_limits<double>::infinity()},
    {"nan", std::numeric_limits<double>::quiet_NaN()},
}};

constexpr Table<Usage, 7> kOperatorModules{{
    {"torch", Usage::kTorch},
    {"torch.nn.functional", Usage::kTorch},
    {"torch._C._nn", Usage::kTorch},  // Where F.gelu says it is from.
    {"torch.special", Usage::kTorch},
    {"farcall.ops", Usage::kTorch},
    {"math", Usage::kPython},
    {"builtins", Usage::kPython},
}};

template <class T, size_t kSize>
const T* look_up(const Table<T, kSize>& table, std::string_view key) {
  for (const auto& entry : table) {
    if (entry.first == key) return &entry.second;
  }
  return nullptr;
}

// "a.b" and "c" for "a.b.c"; "" and "c" for "c".
std::pair<std::string_view, std::string_view> split_last(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

}  // namespace

std::optional<Value> resolve_global(const Dict& globals, std::string_view spelling) {
  for (const auto& [key, value] : globals) {
    if (key.kind() != Value::Kind::kString || key.as_string() != spelling) continue;
    if (value.kind() > Value::Kind::kString) return std::nullopt;
    return value;
  }
  const auto [owner, member] = split_last(spelling);
  if (owner.empty()) {
    const std::string_view* usual = look_up(kUsualNames, member);
    return usual != nullptr ? std::optional<Value>(*usual) : std::nullopt;
  }
  const std::optional<Value> module = resolve_global(globals, owner);
  if (!module || module->kind() != Value::Kind::kString) return std::nullopt;
  if (module->as_string() == "math" || module->as_string() == "torch") {
    if (const double* constant = look_up(kConstants, member)) return *constant;
  }
  return module->as_string() + "." + std::string(member);
}

Callee find_callee(std::string_view full_name) {
  const auto [module, name] = split_last(full_name);
  const Usage* usage = look_up(kOperatorModules, module);
  const Operator* op = find_operator(name);
  if (usage == nullptr || op == nullptr) return {};
  // math.pow and math.remainder differ from the operators of those names.
  if (module == "math" && op->rule != TypeRule::kReal) return {};
  return {op, *usage};
}

}  // namespace farcall::detail::jit
