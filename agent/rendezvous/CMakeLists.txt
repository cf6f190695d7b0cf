add_library(farcall_rendezvous OBJECT
  address.cc file_store.cc init_method.cc interfaces.cc join_record.cc rendezvous.cc roll_call.cc
  secret.cc store_access.cc store_server.cc store_table.cc tcp_store.cc
  launcher.cc)
target_link_libraries(farcall_rendezvous PUBLIC farcall_core farcall::sodium)
