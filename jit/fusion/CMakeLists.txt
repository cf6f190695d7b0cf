target_sources(farcall_jit PRIVATE fusion.cc)
