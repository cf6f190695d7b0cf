#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace farcall {
namespace detail {
namespace jit {
class ScriptFunction;
}

// The numbers of both travel on the wire.
enum class TargetKind : uint8_t { kOperator, kBuiltin, kScript, kPython };
enum class Delivery : uint8_t { kReply, kKeep };

}  // namespace detail

// The function that a call runs. Make one with op(), builtin(), python() or Script. Immutable.
class Target {
 public:
  // For farcall's own use. A script's name is its hash.
  Target(detail::TargetKind kind, std::string name) : kind_(kind), name_(std::move(name)) {}
  explicit Target(std::shared_ptr<detail::jit::ScriptFunction> script);
  detail::TargetKind kind() const { return kind_; }
  const std::string& name() const { return name_; }
  const std::shared_ptr<detail::jit::ScriptFunction>& script() const { return script_; }

 private:
  detail::TargetKind kind_;
  std::string name_;
  std::shared_ptr<detail::jit::ScriptFunction> script_;
};

// A tensor operator, by torch's name for it: "add".
inline Target op(std::string name) { return {detail::TargetKind::kOperator, std::move(name)}; }

// A C++ function that the callee has given to define_builtin().
inline Target builtin(std::string name) { return {detail::TargetKind::kBuiltin, std::move(name)}; }

// A Python callable that the callee can import: "package.module:Class.method".
inline Target python(std::string name) { return {detail::TargetKind::kPython, std::move(name)}; }

}  // namespace farcall
