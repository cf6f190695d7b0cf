farcall_add_part(jit SOURCES script_function.cc USES farcall_core farcall::fmt farcall::sodium)
foreach(folder ops language fusion codegen stages)
  add_subdirectory(${folder})
endforeach()
