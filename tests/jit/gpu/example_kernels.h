#pragma once

#include <string>

#include "farcall/jit/codegen/platform.h"

namespace farcall::test {

// A kernel, and a launch of it on host memory.
struct Example {
  detail::jit::Kernel kernel;
  std::vector<int64_t> parameters{0, 1};
  std::vector<Tensor> buffers;   // Each with a margin on both sides, which no kernel may change.
  std::vector<int64_t> offsets;  // Of the pointers within them, in bytes.
  int64_t rows = 1;

  // One for each of the GPU's schedules.
  std::vector<detail::jit::Routine> routines(bool with_sizes_fixed) const;
};

struct Shape {
  int64_t rows;
  int64_t columns;
  int misalignment = 0;  // In elements.
};

// The same kernel at every shape.
struct ExampleKind {
  std::string name;
  Example (*make)(Shape shape);

  friend std::ostream& operator<<(std::ostream& out, const ExampleKind& kind);
};

const std::vector<ExampleKind>& example_kinds();
Example example(std::string_view name, Shape shape);

}  // namespace farcall::test
