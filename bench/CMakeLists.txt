# The floors use the system's TensorPipe as it is, and nothing of farcall.
add_executable(farcall-bench-floors
  native/floors.cc native/memory_floors.cc native/tcp_floor.cc native/tensorpipe_floor.cc)
target_link_libraries(farcall-bench-floors PRIVATE farcall::tensorpipe Threads::Threads)

add_executable(farcall-bench-calls native/calls.cc)
target_link_libraries(farcall-bench-calls PRIVATE farcall)

add_executable(farcall-bench-parts native/futures.cc native/guards.cc)
target_link_libraries(farcall-bench-parts PRIVATE farcall farcall::benchmark)
