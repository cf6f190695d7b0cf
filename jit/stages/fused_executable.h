#pragma once

#include "farcall/jit/codegen/library.h"
#include "farcall/jit/fusion/fusion.h"
#include "farcall/jit/stages/executable.h"

namespace farcall::detail::jit {

// Stage 1: a fusion plan, with its kernels loaded.
class FusedExecutable final : public Executable {
 public:
  // `graph` must outlive it. Throws if the library cannot be loaded, or lacks a kernel.
  FusedExecutable(const Graph& graph, FusionPlan plan, std::string_view library);

  std::optional<Value> run(const List& inputs) const override;

 private:
  bool compute_numbers(List& values) const;
  bool launch(size_t index, List& values) const;

  const Graph& graph_;
  const FusionPlan plan_;
  const Library library_;
  std::vector<BlockFunction> kernels_;  // For each launch.
};

}  // namespace farcall::detail::jit
