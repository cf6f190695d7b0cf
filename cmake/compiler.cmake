# Enables C++. If no compiler will do, it sets these for third_party/dependencies.cmake to report:
# compiler_problem (a sentence), compiler_package, and compiler_choice (a command).

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # So that the next run looks again.
  set(compiler_problem "No working C++ compiler was found. ")
  set(compiler_package " g++")
  return()
endif()

enable_language(CXX)
set(oldest_GNU 12)
set(oldest_Clang 16) # Older ones cannot compile libstdc++'s ranges.
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  string(CONCAT compiler_problem "${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}, "
                "but GCC ${oldest_GNU} or Clang ${oldest_Clang} is the oldest that will do. ")
  set(compiler_package " g++-${oldest_GNU}")
  # A build folder remembers its compiler, and pip's outlasts pip.
  set(compiler_choice "\n  export CXX=g++-${oldest_GNU}\n  rm -f ${CMAKE_BINARY_DIR}/CMakeCache.txt")
endif()
