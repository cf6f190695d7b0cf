# Read by find_package(farcall). It defines farcall::farcall, which needs no other package.
include("${CMAKE_CURRENT_LIST_DIR}/farcall-targets.cmake")
