farcall_add_test(jit_test
  SOURCES
    compile_job_test.cc helpers.cc kernel_cache_test.cc kernel_test.cc language_test.cc
    operators_test.cc progression_test.cc script_errors_test.cc stages_test.cc
  USES farcall_jit farcall_language farcall_ops farcall_core)
