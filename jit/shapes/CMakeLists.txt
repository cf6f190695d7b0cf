target_sources(farcall_jit PRIVATE
  function_shapes.cc job_profiles.cc profile.cc profile_folder.cc shape_state.cc)
