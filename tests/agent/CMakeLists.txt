farcall_add_test(agent_test
  SOURCES channel_test.cc frame_test.cc load_test.cc network_test.cc wire_test.cc
  USES farcall)
