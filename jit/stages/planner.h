#pragma once

#include "farcall/jit/shapes/function_shapes.h"
#include "farcall/jit/stages/dynamism.h"
#include "farcall/jit/stages/plan.h"

namespace farcall::detail::jit {

// Makes the plans of one script, and the variants that they need. Usable from any thread.
class Planner {
 public:
  // The program must outlive it.
  explicit Planner(const Program& program);

  // Null if the script fails from here on, before it needs any data.
  std::shared_ptr<const Plan> plan(const Frame& frame, const Snapshot& snapshot);

  const Variants& variants() const { return variants_; }

 private:
  Variants::Match add_variant(const Specimen& specimen, const Snapshot& snapshot, Trace trace,
                              Device device);

  const Program& program_;
  FunctionShapes shapes_;
  Variants variants_;
};

}  // namespace farcall::detail::jit
