farcall_add_part(cuda
  SOURCES context.cc cuda_backend.cc driver.cc pinned_pool.cc
  USES farcall_core)
