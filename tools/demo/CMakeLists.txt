add_executable(farcall-demo-worker worker.cc)
target_link_libraries(farcall-demo-worker PRIVATE farcall)
