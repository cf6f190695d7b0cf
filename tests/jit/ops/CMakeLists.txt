farcall_add_test(ops_test SOURCES cpu_test.cc operators_test.cc USES jit_test_tensors farcall_ops farcall_core)
