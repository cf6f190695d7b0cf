#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <string>

#include "farcall/jit/language/interpreter.h"
#include "farcall/jit/stages/progression.h"

namespace farcall::detail::jit {

inline constexpr size_t kMaxVariants = 8;

// A function's compiled code for one set of argument types.
struct Variant {
  std::vector<Type> types;
  std::shared_ptr<Progression> progression;
};

// The variants of one function. They are only ever added, so reading takes no lock. Usable from any
// thread, and in a forked child.
class Variants {
 public:
  // The interpreter must outlive it, and the compiles that it has asked for.
  Variants(std::string name, const Interpreter& interpreter)
      : name_(std::move(name)), interpreter_(interpreter) {}

  std::span<const Variant> all() const {
    return {variants_.data(), count_.load(std::memory_order_acquire)};
  }

  // Null if none is for such inputs.
  const Variant* find(const List& inputs) const;

  // The variant for inputs that the interpreter has just answered. Null, with a warning the first
  // time, if there is no room for it.
  const Variant* add(const List& inputs);

 private:
  const std::string name_;
  const Interpreter& interpreter_;
  std::array<Variant, kMaxVariants> variants_;  // Written under one mutex that all functions share.
  std::atomic<size_t> count_{0};
  std::atomic<bool> overflowed_{false};
};

}  // namespace farcall::detail::jit
