farcall_add_part(rpc
  SOURCES
    builtin.cc call.cc compile_service.cc group_shutdown.cc message.cc owned_values.cc
    request_callback.cc rref.cc script.cc worker.cc worker_state.cc
  USES farcall_core farcall::fmt)
