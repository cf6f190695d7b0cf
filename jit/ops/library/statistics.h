#pragma once

#include "farcall/jit/ops/compute.h"
#include "farcall/jit/ops/type.h"

// Steps that several operators share, over reals. The results are of the working type, and keep the
// axes with sizes of 1.
namespace farcall::detail::jit {

inline Tensor sum_of(const Compute& compute, const Tensor& x, Axes axes) {
  return compute.reduce(Reduction::kSum, x, axes, working_dtype(x.dtype()));
}

inline Tensor max_of(const Compute& compute, const Tensor& x, Axes axes) {
  return compute.reduce(Reduction::kMax, x, axes, working_dtype(x.dtype()));
}

inline Tensor mean_of(const Compute& compute, const Tensor& x, Axes axes) {
  const Tensor sum = sum_of(compute, x, axes);
  return compute.map("div", sum.dtype(), {sum, product(x.sizes(), axes)});
}

inline Tensor sum_of_squares_about(const Compute& compute, const Tensor& x, const Tensor& centre,
                                   Axes axes) {
  return sum_of(compute, compute.map("_squared_difference", centre.dtype(), {x, centre}), axes);
}

// log(sum(exp(x - shift))).
inline Tensor log_of_shifted_sum(const Compute& compute, const Tensor& x, const Tensor& shift,
                                 Axes axes) {
  const Tensor sum =
      sum_of(compute, compute.map("_exp_difference", shift.dtype(), {x, shift}), axes);
  return compute.map("log", shift.dtype(), {sum});
}

}  // namespace farcall::detail::jit
