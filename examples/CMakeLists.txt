add_executable(farcall-hello hello.cc)
target_link_libraries(farcall-hello PRIVATE farcall)
