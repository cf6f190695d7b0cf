target_sources(farcall_jit PRIVATE fused_executable.cc progression.cc stage_check.cc variants.cc)
