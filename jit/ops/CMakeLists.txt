add_library(farcall_ops OBJECT
  apply.cc convert.cc loop.cc operator_index.cc operator_table.cc operators.cc overload.cc type.cc
  typing.cc)
target_link_libraries(farcall_ops PUBLIC farcall_core farcall::fmt)

# The loops over elements are vectorised, and must round and wrap as generated kernels do.
set_source_files_properties(convert.cc operator_table.cc PROPERTIES COMPILE_OPTIONS
  "-ftree-vectorize;-fopenmp-simd;-ffp-contract=off;-fwrapv;-fno-math-errno;-fno-trapping-math")
