#include <features.h>

// Before 2.35, libmvec lacks erf, log1p, tanh and more.
#ifdef __GLIBC__
#if __GLIBC_PREREQ(2, 35)
#define HAS_LIBMVEC
#endif
#endif

#include "farcall/jit/ops/cpu/conversion_loops.h"
#include "farcall/jit/ops/cpu/reduction_loops.h"
#include "farcall/jit/ops/elementwise_table.h"

namespace farcall::detail::jit {

constinit const Loops kAvx2Loops{kElementwiseTable, std::size(kElementwiseTable), convert_elements,
                                 reduction_loops};

}  // namespace farcall::detail::jit
