farcall_add_test(rpc_test SOURCES loans_test.cc shuffled_network.cc USES farcall)
