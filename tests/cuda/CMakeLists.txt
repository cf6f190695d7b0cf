# One suite for every backend. `simulated` always runs; `cuda` is listed only where there is a GPU.
farcall_add_test(device_tests
  SOURCES backend_contract_test.cc real_backends_test.cc
  USES test_support farcall_cuda farcall_core)

# Linking it gives it the driver's name in this one program. It stays out of bin/, where every other
# program would find it. Its undefined symbols are the program's.
add_library(fake_driver SHARED fake_driver.cc)
target_include_directories(fake_driver PRIVATE ${PROJECT_BINARY_DIR}/include)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

farcall_add_test(fake_driver_tests
  SOURCES backend_contract_test.cc driver_use_test.cc
  USES fake_driver test_support farcall_cuda farcall_core)
set_target_properties(fake_driver_tests PROPERTIES ENABLE_EXPORTS ON)

find_path(CUDA_HEADER_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(CUDA_HEADER_DIR)
  target_sources(device_tests PRIVATE driver_api_test.cc)
  target_include_directories(device_tests SYSTEM PRIVATE ${CUDA_HEADER_DIR})
endif()
