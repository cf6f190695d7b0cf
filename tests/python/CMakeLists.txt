add_library(test_builtins MODULE builtins.cc)
target_link_libraries(test_builtins PRIVATE farcall)

add_executable(test_peer peer.cc)
target_link_libraries(test_peer PRIVATE farcall)

add_library(no_memfd MODULE no_memfd.cc)
