farcall_add_part(jit
  SOURCES script_function.cc
  USES farcall_core farcall::fmt farcall::json farcall::sodium)
foreach(folder files ops language fusion codegen gpu shapes replay stages)
  add_subdirectory(${folder})
endforeach()
