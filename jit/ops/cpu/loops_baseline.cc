#include "farcall/jit/ops/cpu/conversion_loops.h"
#include "farcall/jit/ops/cpu/reduction_loops.h"
#include "farcall/jit/ops/elementwise_table.h"

namespace farcall::detail::jit {

constinit const Loops kBaselineLoops{kElementwiseTable, std::size(kElementwiseTable),
                                     convert_elements, reduction_loops};

const Loops& cpu_loops() {
#ifdef __x86_64__
  // No processor has these two without F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Loops;
#endif
  return kBaselineLoops;
}

}  // namespace farcall::detail::jit
