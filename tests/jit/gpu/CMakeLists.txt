farcall_add_test(gpu_test
  SOURCES emulated_gpu.cc example_kernels.cc real_nvrtc_test.cc routines_test.cc scripts_test.cc
  USES fake_driver fake_nvrtc fake_cublas test_support jit_test_tensors farcall_jit farcall_language
    farcall_ops farcall_cuda farcall_core)
set_target_properties(gpu_test PROPERTIES ENABLE_EXPORTS ON)

# From torch's packages, or a toolkit.
file(GLOB pip_folders ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/*/lib)
find_file(REAL_NVRTC NAMES libnvrtc.so.13 libnvrtc.so.12
  HINTS ${pip_folders} ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES lib64)
set_source_files_properties(real_nvrtc_test.cc PROPERTIES
  COMPILE_DEFINITIONS "REAL_NVRTC=\"$<$<BOOL:${REAL_NVRTC}>:${REAL_NVRTC}>\"")
