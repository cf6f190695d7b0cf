farcall_add_part(runtime
  SOURCES group_settings.cc local_compiler.cc process_compiler.cc runtime.cc
  USES farcall_core farcall::fmt)
